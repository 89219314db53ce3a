"""What a URL and its headers say: the dialect, the provider and the account."""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.providers.catalog import Catalog, rules_for
from keepwarm.providers.names import identify
from keepwarm.providers.profiles import HOMES, NAMED
from keepwarm.providers.rules import Control, DialectName, Rules
from keepwarm.settings import Settings

CATALOG = Catalog(Settings())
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
        regional = "/locations/" in path and "/locations/global/" not in path
        vertex = "vertex-regional" if regional else "vertex"
        if model == "count-tokens":
            return Route("anthropic", vertex, counts=True)
        if action.endswith("Predict"):
            return Route("anthropic", vertex, model)
        profile = vertex if "/publishers/" in path else "gemini"
        streams, counts = action.startswith("stream"), action.startswith("count")
        return Route("gemini", profile, model, streams, counts, sse="alt=sse" in parts.query)
    for ending, dialect, counts in ENDINGS:
        if not path.endswith(ending):
            continue
        if found := DEPLOYMENT.search(path):
            return Route(dialect, "azure", found[1], counts=counts)
        return Route(dialect, _named_provider(url, path, dialect), counts=counts)
    return None


def _named_provider(url: str, path: str, dialect: DialectName) -> str | None:
    """By its real host or, as on loopback, by the first segment of the path."""
    endpoint = CATALOG.endpoint(url, dialect)
    if not endpoint.guessed:
        return endpoint.profile
    profile = NAMED.get(path.lstrip("/").partition("/")[0])
    return profile.name if profile else None


def account(url: str, headers: Mapping[str, str]) -> str:
    """The credential; of an AWS signature, only the part that is the same on every call."""
    for name in CREDENTIAL_HEADERS:
        if value := headers.get(name):
            signed = AWS_KEY_ID.search(value)
            return signed[1] if signed else value.removeprefix("Bearer ")
    return parse_qs(urlsplit(url).query).get("key", [""])[0]


@lru_cache(maxsize=256)
def rules_of(route: Route, model: str) -> tuple[str, Rules]:
    """The provider to act as, and its rules for this model."""
    family = identify(model).family
    if route.profile:
        profile = route.profile
    elif family == "claude" and route.dialect != "anthropic":
        profile = "openrouter"
    else:
        default = "anthropic" if route.dialect == "anthropic" else "openai-compatible"
        profile = HOMES.get(family or "", default)
    rules = rules_for(model, profile=profile, dialect=route.dialect)
    is_claude = family == "claude" and family in NAMED[profile].families
    if is_claude and rules.control is Control.AUTOMATIC:
        # Whether or not a gateway is known to pass markers on, Claude caches nothing without one.
        rules = replace(rules, control=Control.MARKERS)
    return profile, rules
