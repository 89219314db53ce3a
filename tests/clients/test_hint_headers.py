"""Hint headers are for keepwarm, also on the ways out that it does not meter."""

import subprocess

import pytest
import requests

from tests.clients.sdks import KINDS, either_way, for_kinds
from tests.support import preloaded

HEADERS = {"X-Keepwarm-Tenant": "acme", "x-mine": "1"}

# In a new process, since the first `wrap` or `instrument` guards WebSockets for good.
CONNECT = """
import asyncio, sys, keepwarm, openai, websockets.exceptions
way, url = sys.argv[1:]
if way == "instrument":
    keepwarm.instrument()

def connect(kind):
    client = kind(
        api_key="dummy",
        base_url=url,
        websocket_base_url=url.replace("http", "ws"),
        default_headers={"X-Keepwarm-Tenant": "acme", "x-mine": "1"},
    )
    client = keepwarm.wrap(client) if way == "wrap" else client
    return client.realtime.connect(model="m", extra_headers={"x-keepwarm-session": "s"}).enter()

for attempt in lambda: connect(openai.OpenAI), lambda: asyncio.run(connect(openai.AsyncOpenAI)):
    try:
        attempt()
    except websockets.exceptions.InvalidStatus:
        pass
"""


def own_headers(upstream):
    ours = ("x-mine", "x-keepwarm")
    return [[name for name in seen.headers if name.startswith(ours)] for seen in upstream.seen]


@pytest.mark.parametrize("how", ["wrap", "instrument"])
def test_websockets_send_no_hints(how, upstream):
    upstream.refuse = lambda seen: 403
    subprocess.run([preloaded.python(), "-c", CONNECT, how, upstream.url], check=True, timeout=120)
    assert own_headers(upstream) == [["x-mine"]] * 2


@either_way
@for_kinds(["Anthropic", "OpenAI", "genai", "genai-aiohttp"])
async def test_a_calls_header_wins_over_a_default_in_another_case(kind, connect, upstream, records):
    option = "headers" if kind.profile == "gemini" else "default_headers"
    client = connect(kind, **{option: HEADERS})
    await kind.ask(client)
    await kind.ask(client, headers={"x-keepwarm-tenant": "other"})
    assert [record.tenant for record in records] == ["acme", "other"]
    assert own_headers(upstream) == [["x-mine"]] * 2


@either_way
async def test_genai_sends_no_hints_through_google_auths_session(connect, upstream, monkeypatch):
    api = "google.genai._api_client.BaseApiClient"
    monkeypatch.setattr(f"{api}._use_google_auth_sync", lambda _: True)
    kind = KINDS["genai-vertex"]
    client = connect(kind, headers=HEADERS)
    with requests.Session() as session:  # or the SDK would look for the machine's certificate
        session._is_mtls = False
        client._api_client._authorized_session = session
        await kind.ask(client)
    assert own_headers(upstream) == [["x-mine"]]
