import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwarm import Settings
from keepwarm.providers.catalog import Catalog, rules_for
from keepwarm.providers.names import identify
from keepwarm.providers.profiles import PROFILES
from keepwarm.providers.rules import Control, Routing

CHAT, RESPONSES = "openai-chat", "openai-responses"
DIALECTS = ["anthropic", "converse", CHAT, RESPONSES, "gemini"]
ARN = "arn:aws:bedrock:us-east-1:123456789012:"
OPAQUE = ARN + "application-inference-profile/o1abc"
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model/m/converse"


def rules_at(url, dialect, model, **settings):
    catalog = Catalog(Settings(**settings))
    return catalog.rules(catalog.endpoint(url, dialect), dialect, catalog.model(model))


@pytest.mark.parametrize(
    "spelling",
    [
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "anthropic/claude-haiku-4.5",
        "claude-haiku-4-5@20251001",
        "Claude-4.5-Haiku-latest",
        "claude-haiku-4-5[1m]",
        ARN + "inference-profile/global.anthropic.claude-haiku-4-5-20251001-v1:0",
    ],
)
def test_spellings_of_one_model(spelling):
    assert identify(spelling).key == identify("claude-haiku-4-5").key
    assert rules_for(spelling) == rules_for("claude-haiku-4-5")


@pytest.mark.parametrize(
    ("minimum", "models"),
    [
        (512, "fable-5 mythos-5-1 opus-5 opus-5-5 sonnet-5-5 sonnet-5-6 haiku-5-5"),
        (1024, "opus-4-8 opus-4-1 opus-4-20250514 sonnet-5 sonnet-4-6 sonnet-4-0 3-7-sonnet"),
        (2048, "opus-4-7 3-5-haiku-20241022"),
        (4096, "opus-4-6 opus-4-5 haiku-4-5"),
    ],
)
def test_claude_minimums(minimum, models):
    assert {rules_for(f"claude-{model}").minimum for model in models.split()} == {minimum}


@pytest.mark.parametrize(
    ("new", "newest"),
    [
        ("claude-sonnet-7", "claude-sonnet-5-6"),
        ("claude-ballad-6", "claude-opus-5-6"),
        ("grok-5", "grok-4.7"),
        ("gpt-7-sol", "gpt-6.3-astra"),
        ("models/gemini-5-xenon", "gemini-4-neon"),
    ],
)
def test_a_new_model_takes_its_familys_newest_rules(new, newest):
    assert rules_for(new) == rules_for(newest)


@pytest.mark.parametrize(
    ("profile", "dialect", "model", "expected"),
    [
        (
            "anthropic",
            "anthropic",
            "claude-sonnet-5",
            {"merges_tool_runs": True, "system_messages": False, "binds_thinking": False},
        ),
        (
            "anthropic",
            "anthropic",
            "claude-fable-5-1",
            {"system_messages": True, "binds_thinking": True},
        ),
        ("anthropic", CHAT, "claude-opus-5", {"control": Control.NONE}),
        (
            "openrouter",
            CHAT,
            "anthropic/claude-opus-5",
            {"control": Control.MARKERS, "session_header": "x-session-id"},
        ),
        (
            "bedrock",
            "converse",
            "anthropic.claude-opus-4-7",
            {"minimum": 4096, "merges_tool_runs": False},
        ),
        (
            "bedrock",
            "converse",
            "anthropic.claude-3-sonnet-20240229-v1:0",
            {"control": Control.NONE},
        ),
        (
            "bedrock",
            "converse",
            "us.amazon.nova-2-lite-v1:0",
            {"control": Control.MARKERS, "marks_tools": False},
        ),
        ("bedrock", "converse", "meta.llama3-70b-instruct-v1:0", {"control": Control.AUTOMATIC}),
        (
            "openai",
            CHAT,
            "gpt-5-2025-08-07",
            {
                "control": Control.AUTOMATIC,
                "routing": Routing.PREFIX_KEY,
                "asks_stream_usage": True,
            },
        ),
        ("openai", CHAT, "o3", {"routing": Routing.PREFIX_KEY}),
        (
            "openai",
            RESPONSES,
            "gpt-5.6",
            {"control": Control.BREAKPOINTS, "routing": Routing.NONE, "caches_instructions": True},
        ),
        ("azure", RESPONSES, "gpt-6.2-sol", {"caches_instructions": False}),
        ("azure", CHAT, "gpt-35-turbo", {"control": Control.NONE}),
        (
            "deepseek-claude",
            "anthropic",
            "claude-opus-5",
            {"control": Control.AUTOMATIC, "step": 128},
        ),
        (
            "qwen",
            CHAT,
            "qwen3.8-max",
            {"control": Control.OPTIONAL_MARKERS, "automatic_read": 0.2},
        ),
        ("anthropic", "anthropic", "claude-mythos-preview", {"minimum": 2048}),
        ("openai", CHAT, "gpt-5.5", {"step": 2048}),
        ("minimax", "anthropic", "MiniMax-M2.7", {"control": Control.OPTIONAL_MARKERS}),
        ("minimax", "anthropic", "MiniMax-M3", {"control": Control.AUTOMATIC}),
        ("kimi", "anthropic", "kimi-k3", {"control": Control.REQUEST_MARKER}),
        (
            "xai",
            CHAT,
            "grok-4.7",
            {"routing": Routing.SESSION_HEADER, "session_header": "x-grok-conv-id"},
        ),
        ("xai", RESPONSES, "grok-4.7", {"routing": Routing.SESSION_KEY}),
        ("llama.cpp", "anthropic", "claude-opus-5", {"control": Control.AUTOMATIC}),
        (
            "openai-compatible",
            CHAT,
            "gpt-5.6",
            {
                "control": Control.AUTOMATIC,
                "routing": Routing.PREFIX_KEY,
                "asks_stream_usage": False,
            },
        ),
    ],
)
def test_rules_depend_on_provider_and_dialect(profile, dialect, model, expected):
    rules = rules_for(model, profile=profile, dialect=dialect)
    assert {name: getattr(rules, name) for name in expected} == expected


def test_long_lifetimes_only_where_they_are_sold():
    def names(model, **where):
        return [lifetime.name for lifetime in rules_for(model, **where).lifetimes]

    assert names("gpt-6-sol", dialect=RESPONSES) == ["30m", "12h"]
    assert names("gpt-6-sol", dialect=CHAT) == ["30m"]
    assert names("claude-3-7-sonnet", profile="bedrock") == ["5m"]
    assert names("claude-sonnet-4-5", profile="bedrock") == ["5m", "1h"]


@pytest.mark.parametrize(
    "model",
    ["deepseek-ai/DeepSeek-V4-Pro", "Qwen/Qwen3-4B", "zai/GLM-5.2", "mimo-v2.5", "MiniMax-M3"],
)
def test_some_families_never_get_a_key(model):
    keys = Routing.PREFIX_KEY, Routing.SESSION_KEY
    for profile in PROFILES:
        assert rules_for(model, profile=profile, dialect=CHAT).routing not in keys
    assert rules_for("house-model", profile=identify(model).family).routing not in keys


def test_an_unknown_host_gets_markers_for_claude_alone():
    url = "http://x.test/v1/messages"
    claude = rules_at(url, "anthropic", "claude-opus-5")
    assert (claude.control, claude.merges_tool_runs) == (Control.MARKERS, False)
    for model in "glm-5", "house-model":
        rules = rules_at(url, "anthropic", model)
        assert (rules.control, rules.routing) == (Control.AUTOMATIC, Routing.NONE)


def test_an_opaque_arn_gets_no_markers_and_one_warning(caplog):
    catalog = Catalog(Settings())
    for dialect in "converse", "anthropic", "converse":
        rules = catalog.rules(catalog.endpoint(BEDROCK, dialect), dialect, OPAQUE)
        assert rules.control is Control.AUTOMATIC
    assert len(caplog.records) == 1


def test_aliases(caplog):
    models = {OPAQUE: {"model": "claude-opus-5"}}
    catalog = Catalog(Settings(models=models))
    assert catalog.model(OPAQUE) == "claude-opus-5"
    assert catalog.model(ARN + "foundation-model/amazon.nova-pro-v1:0") == "amazon.nova-pro-v1:0"
    assert rules_at(BEDROCK, "converse", OPAQUE, models=models).control is Control.MARKERS
    assert not caplog.records


def test_the_most_specific_override_wins_and_stays_where_it_was_put():
    settings = {
        "providers": {"bedrock": {"rules": {"minimum": 1, "lookback": 1, "step": 9}}},
        "models": {
            "claude-opus-5": {"rules": {"minimum": 2, "lookback": 2}},
            "mine": {"model": "claude-opus-5", "rules": {"minimum": 3}},
        },
    }
    mine = rules_at(BEDROCK, "converse", "mine", **settings)
    assert (mine.control, mine.minimum, mine.lookback, mine.step) == (Control.MARKERS, 3, 2, 9)
    assert rules_at(BEDROCK, "converse", "claude-opus-5", **settings).minimum == 2


PARTS = st.sampled_from([*"-./:@", "claude", "gpt", "arn:", "ft:", "opus", "5", "v1", "minimax"])


@given(
    st.lists(PARTS | st.text(max_size=3)).map("".join),
    st.sampled_from(list(PROFILES)),
    st.sampled_from(DIALECTS),
)
def test_any_name_gets_coherent_rules(model, profile, dialect):
    rules = rules_for(model, profile=profile, dialect=dialect)
    seconds = [lifetime.seconds for lifetime in rules.lifetimes]
    assert seconds == sorted(set(seconds)) != []
    assert (rules.routing is Routing.SESSION_HEADER) == bool(rules.session_header)
    assert (rules.control is Control.OPTIONAL_MARKERS) == (rules.automatic_read is not None)
