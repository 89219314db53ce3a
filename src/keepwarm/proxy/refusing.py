"""The error replies that the proxy makes itself, in the format that the caller's SDK expects."""

from aiohttp import web
from msgspec import json

from keepwarm.formats import DIALECTS
from keepwarm.providers.rules import DialectName


class Refused(Exception):
    """Its message reaches the client and the log, so it quotes no header, query or prompt."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.code, self.message = status, code, message

    def response(self, dialect: DialectName) -> web.Response:
        headers, body = DIALECTS[dialect].refusal(
            self.status, self.code, f"keepwarm: {self.message}"
        )
        headers |= {"content-type": "application/json", "x-keepwarm-error": self.code}
        return web.Response(status=self.status, headers=headers, body=json.encode(body))
