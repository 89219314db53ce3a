"""Gives a logged request the URL, model and output limit with which the simulator can bill it."""

from typing import Any
from urllib.parse import quote

from keepwarm.providers.names import identify
from keepwarm.providers.profiles import HOMES
from keepwarm.providers.rules import DialectName, Rules
from keepwarm.simulator.route import CATALOG, route_for, rules_of
from keepwarm.simulator.translate import MAX_TOKENS


def usual_dialect(model: str) -> DialectName:
    dialects: dict[str | None, DialectName] = {"claude": "anthropic", "gpt": "openai-responses"}
    return dialects.get(identify(model).family, "openai-chat")


def home_url(dialect: DialectName, model: str) -> str:
    """Where a request for this model in this dialect usually goes."""
    family, name = identify(model).family or "", quote(model, safe="")
    if dialect == "converse":
        return f"https://bedrock-runtime.us-east-1.amazonaws.com/model/{name}/converse"
    if dialect == "gemini":
        return f"https://generativelanguage.googleapis.com/v1beta/models/{name}:generateContent"
    profile = HOMES.get(family, "anthropic" if dialect == "anthropic" else "openai")
    if family == "claude" and dialect != "anthropic":
        profile = "openrouter"
    base = CATALOG.base_url(profile) or CATALOG.base_url("openai") or ""
    ending = {"anthropic": "messages", "openai-responses": "responses"}.get(dialect)
    return f"{base.removesuffix('/v1')}/v1/{ending or 'chat/completions'}"


def rules_at(url: str, model: str) -> Rules:
    """Only for the URL of a model call."""
    route = route_for(url)
    assert route is not None
    return rules_of(route, model)[1]


def with_model(request: dict[str, Any], dialect: DialectName, model: str) -> dict[str, Any]:
    """Some dialects name the model in the URL alone."""
    return request if dialect in ("converse", "gemini") else request | {"model": model}


def with_limit(request: dict[str, Any], dialect: DialectName) -> dict[str, Any]:
    """Logs often leave out the output limit, which one dialect requires."""
    return {"max_tokens": MAX_TOKENS} | request if dialect == "anthropic" else request


def has_markers(body: bytes) -> bool:
    return b'"cache_control"' in body or b'"cachePoint"' in body
