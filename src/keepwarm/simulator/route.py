"""What a URL and its headers say: the dialect, the provider and the account."""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Struct

from keepwarm.providers.rules import DialectName

# A provider is named by a label of the host or, on loopback, by the first segment of the path.
PROVIDERS = {
    "openrouter": "openrouter",
    "deepseek": "deepseek",
    "dashscope": "qwen",
    "aliyuncs": "qwen",
    "qwen": "qwen",
    "minimax": "minimax",
    "moonshot": "kimi",
    "kimi": "kimi",
    "xiaomimimo": "mimo",
    "mimo": "mimo",
    "bigmodel": "glm",
    "z": "glm",
    "glm": "glm",
    "x": "xai",
    "xai": "xai",
    "groq": "groq",
    "mistral": "mistral",
    "azure": "azure",
}
MAKERS = {
    **{name: name for name in ("gemini", "deepseek", "qwen", "minimax", "kimi", "mimo", "glm")},
    "grok": "xai",
    "mistral": "mistral",
}
BEDROCK = re.compile(
    r"/model/(.+)/(converse|converse-stream|invoke|invoke-with-response-stream|count-tokens)$"
)
GOOGLE = re.compile(
    r"/models/([^/]+):(rawPredict|streamRawPredict|generateContent|streamGenerateContent"
    r"|countTokens)$"
)
DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")
ENDINGS: tuple[tuple[str, DialectName, bool], ...] = (
    ("/messages", "anthropic", False),
    ("/messages/count_tokens", "anthropic", True),
    ("/chat/completions", "openai-chat", False),
    ("/responses", "openai-responses", False),
    ("/responses/input_tokens", "openai-responses", True),
)
CREDENTIAL_HEADERS = ("x-api-key", "api-key", "x-goog-api-key", "authorization")
AWS_KEY_ID = re.compile(r"Credential=([^/]+)")


class Route(Struct, frozen=True):
    dialect: DialectName
    profile: str | None = None  # None: the model's own maker
    model: str | None = None  # None: the body says
    streams: bool | None = None  # None: the body says
    counts: bool = False
    aws: bool = False  # event streams and errors are in AWS's own format
    sse: bool = True  # Gemini streams a JSON array unless asked for events


@lru_cache(maxsize=256)
def route_for(url: str) -> Route | None:
    parts = urlsplit(url)
    path = unquote(parts.path).rstrip("/")
    if found := BEDROCK.search(path):
        model, action = found.groups()
        dialect: DialectName = "anthropic" if action.startswith("invoke") else "converse"
        return Route(dialect, "bedrock", model, "stream" in action, "count" in action, aws=True)
    if found := GOOGLE.search(path):
        model, action = found.groups()
        if model == "count-tokens":
            return Route("anthropic", "vertex", counts=True)
        if action.endswith("Predict"):
            return Route("anthropic", "vertex", model)
        profile = "vertex" if "/publishers/" in path else "gemini"
        streams, counts = action.startswith("stream"), action.startswith("count")
        return Route("gemini", profile, model, streams, counts, sse="alt=sse" in parts.query)
    names = [*(parts.hostname or "").split("."), path.lstrip("/").partition("/")[0]]
    named = next((PROVIDERS[name] for name in names if name in PROVIDERS), None)
    if found := DEPLOYMENT.search(path):
        named = "azure"
    for ending, dialect, counts in ENDINGS:
        if path.endswith(ending):
            if (named, dialect) == ("deepseek", "anthropic"):
                named = "deepseek-anthropic"
            return Route(dialect, named, found[1] if found else None, counts=counts)
    return None


def account(url: str, headers: Mapping[str, str]) -> str:
    """The credential; of an AWS signature, only the part that is the same on every call."""
    for name in CREDENTIAL_HEADERS:
        if value := headers.get(name):
            signed = AWS_KEY_ID.search(value)
            return signed[1] if signed else value.removeprefix("Bearer ")
    return parse_qs(urlsplit(url).query).get("key", [""])[0]


def maker_of(model: str, dialect: DialectName) -> str:
    """The provider to act as, when the URL names none."""
    name = model.lower()
    if "claude" in name:
        return "anthropic" if dialect == "anthropic" else "openrouter"
    if re.match(r"(ft:)?(gpt-(?!oss)|chatgpt|o\d)", name):
        return "openai"
    if name.startswith("deepseek") and dialect == "anthropic":
        return "deepseek-anthropic"
    default = "anthropic" if dialect == "anthropic" else "openai-compatible"
    return next((maker for start, maker in MAKERS.items() if name.startswith(start)), default)
