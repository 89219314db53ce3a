"""Recognises which provider issued a credential, from how it looks."""

import json
import re
from base64 import urlsafe_b64decode

from msgspec import Struct


class KeyShape(Struct, frozen=True, kw_only=True):
    maker: str
    variable: str  # by which its SDKs take another base URL
    beginnings: tuple[str, ...]  # regular expressions
    issuers: tuple[str, ...] = ()  # of its JSON Web Tokens
    sign_in_paths: tuple[str, ...] = ()  # where a client that has no token yet gets one
    sources: tuple[str, ...]
    checked: str = "2026-12-31"

    def fits(self, credential: str) -> bool:
        has_beginning = any(re.match(pattern, credential) for pattern in self.beginnings)
        return has_beginning or _issuer(credential) in self.issuers


KEY_SHAPES = {
    "anthropic": KeyShape(
        maker="Anthropic",
        variable="ANTHROPIC_BASE_URL",
        beginnings=("sk-ant-",),  # API keys, admin keys and a subscription's tokens
        sign_in_paths=("/v1/oauth/token",),
        sources=("anthropic 2.25.0", "Claude Code 2.1.358"),
    ),
    "openai": KeyShape(
        maker="OpenAI",
        variable="OPENAI_BASE_URL",
        # Many gateways copy "sk-" and the length too. An older key has "OpenAI" in base64 inside.
        beginnings=("sk-(proj|svcacct|admin|None)-", r"sk-[\w-]*T3BlbkFJ", "ek_"),
        issuers=("https://auth.openai.com",),
        sources=("openai 3.76.1", "Codex 0.177.4", "the patterns of public secret scanners"),
    ),
    "gemini": KeyShape(
        maker="Google",
        variable="GOOGLE_GEMINI_BASE_URL",
        # Standard keys, authorization keys, OAuth tokens and ephemeral tokens.
        beginnings=("AIza", r"AQ\.", r"ya29\.", "auth_tokens/"),
        sources=("google-genai 3.12.0", "https://github.com/snailyp/gemini-balance/pull/406"),
    ),
}


def _issuer(token: str) -> str | None:
    """Not verified: it only has to show where the token's owner would send it."""
    try:
        _, claims, _ = token.split(".")
        return str(json.loads(urlsafe_b64decode(claims + "=="))["iss"]).rstrip("/")
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
