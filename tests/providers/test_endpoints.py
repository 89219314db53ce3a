from datetime import date

import pytest

from keepwarm import Settings
from keepwarm.providers.catalog import Catalog
from keepwarm.providers.profiles import NAMED, PROFILES

CHAT = "openai-chat"
VERTEX = "/v1/projects/p/locations/{}/publishers/anthropic/models/claude-opus-5:rawPredict"


def endpoint(url, dialect=CHAT, **settings):
    return Catalog(Settings(**settings)).endpoint(url, dialect)


@pytest.mark.parametrize(
    ("url", "dialect", "profile", "guessed"),
    [
        ("https://API.anthropic.com:443/v1/messages", "anthropic", "anthropic", False),
        ("https://bedrock-mantle.us-east-1.api.aws/v1/responses", CHAT, "bedrock", False),
        (
            "https://aiplatform.googleapis.com" + VERTEX.format("global"),
            "anthropic",
            "vertex",
            False,
        ),
        (
            "https://eu-aiplatform.googleapis.com" + VERTEX.format("eu"),
            "anthropic",
            "vertex-regional",
            False,
        ),
        ("https://r.openai.azure.com/openai/v1/responses", CHAT, "azure", False),
        (
            "https://api.deepseek.com/anthropic/v1/messages",
            "anthropic",
            "deepseek-anthropic",
            False,
        ),
        ("https://dashscope.aliyuncs.com/compatible-mode/v1", CHAT, "qwen", False),
        ("http://[::1]:11434/v1/messages", "anthropic", "ollama", False),
        ("https://api.openai.com.evil.test/v1", CHAT, "openai-compatible", True),
        ("https://notopenrouter.ai/v1", CHAT, "openai-compatible", True),
        ("http://x.test/v1/messages", "anthropic", "anthropic", True),
        ("http://x.test/model/m/invoke-with-response-stream", "anthropic", "bedrock", True),
        ("http://x.test/model/m/converse", "converse", "bedrock", True),
        ("http://x.test" + VERTEX.format("global"), "anthropic", "vertex", True),
        ("http://x.test/v1/models/m:generateContent", "gemini", "gemini", True),
    ],
)
def test_profile_follows_the_host_and_else_the_path(url, dialect, profile, guessed):
    found = endpoint(url, dialect)
    assert (found.profile, found.guessed) == (profile, guessed)
    assert found.edits == (profile != "openai-compatible")


def test_the_longest_base_url_wins_on_a_path_boundary():
    providers = {
        "whole": {"base_url": "https://api.openai.com"},
        "team": {"base_url": "https://api.openai.com:443/team/", "profile": "deepseek-claude"},
    }
    team = endpoint("https://api.openai.com/team/v1", providers=providers)
    other = endpoint("https://api.openai.com/team2/v1", providers=providers)
    assert (team.name, team.profile) == ("team", "deepseek-anthropic")
    assert (other.name, other.profile) == ("whole", "openai")
    assert team.origin != other.origin
    assert endpoint("https://api.openai.com:8443/team", providers=providers).entry is None


def test_origin_has_no_credentials_and_parts_vertex_accounts():
    found = endpoint("https://user:pw@x.test:8/v1/models/m:generateContent?key=k", "gemini")
    assert (found.name, found.origin) == ("x.test:8", "https://x.test:8")
    found = endpoint("https://aiplatform.googleapis.com" + VERTEX.format("eu"), "anthropic")
    assert found.origin == "https://aiplatform.googleapis.com/projects/p/locations/eu"
    assert found.name == "vertex"


@pytest.mark.parametrize(
    ("everywhere", "own", "profile", "edits"),
    [
        ("auto", None, "openai-compatible", False),
        ("auto", "auto", "openai-compatible", True),
        ("off", "auto", "openai-compatible", False),
        ("auto", None, "openai", True),
        ("auto", "off", "openai", False),
    ],
)
def test_when_edits_are_allowed(everywhere, own, profile, edits):
    providers = {"a": {"base_url": "http://a.test", "profile": profile, "prompt_cache": own}}
    assert endpoint("http://a.test/v1", prompt_cache=everywhere, providers=providers).edits is edits
    assert not endpoint("http://b.test/v1", providers=providers).edits


def test_a_provider_overrides_ttl_and_scope():
    settings = {"prompt_cache_ttl": "5m", "scope": "all"}
    settings["providers"] = {"moonshot": {"prompt_cache_ttl": "1h", "scope": "own"}}
    own, other = (endpoint(f"https://api.{host}.ai", **settings) for host in ("moonshot", "x"))
    assert (own.ttl, own.scope, other.ttl, other.scope) == ("1h", "own", "5m", "all")


def test_named_upstreams():
    settings = Settings(providers={"office": {"base_url": "http://a.test/v1/"}})
    catalog = Catalog(settings)
    assert catalog.base_url("anthropic") == "https://api.anthropic.com"
    assert catalog.base_url("openai") == "https://api.openai.com/v1"
    assert catalog.base_url("office") == "http://a.test/v1"
    assert catalog.base_url("azure") is catalog.base_url("nope") is None
    assert {"office", "anthropic"} <= set(catalog.names())


@pytest.mark.parametrize("profile", PROFILES.values(), ids=list(PROFILES))
def test_a_profile_is_sourced_dated_and_found_at_its_own_address(profile):
    assert profile.sources
    assert date.fromisoformat(profile.checked).year >= 2026
    assert all(NAMED[name] is profile for name in (profile.name, *profile.aliases))
    if profile.base_url and profile.name != "vllm":  # port 8000 could be anything
        assert endpoint(profile.base_url, profile.dialect).profile == profile.name
