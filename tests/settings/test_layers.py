"""Defaults, file, variables, code: each changes only what it names."""

import copy
import os
import pickle
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from keepwarm import ConfigError, Settings
from keepwarm.runtime import runtime_for
from keepwarm.runtime.config import load_settings, settings_in_force
from keepwarm.settings import Budgets, overlay

OPERATORS = """
stabilize = true
ledger = "off"
[budgets]
day_usd = 5
session_tokens = 1000
[proxy]
token = "dummy"
drain_seconds = 3
[providers.office]
base_url = "http://127.0.0.1:9/v1"
rules = {minimum = 8, lifetimes = [{name = "2d", seconds = 172800, write = 3}]}
[models.m.prices]
input = 1
cache_write = {5m = 2}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    file = tmp_path / "operator.toml"
    file.write_text(OPERATORS)
    monkeypatch.setenv("KEEPWARM_CONFIG", str(file))
    return file


def test_code_changes_only_what_it_names(file, monkeypatch):
    monkeypatch.setenv("KEEPWARM_SCOPE", "shop")
    found = runtime_for(Settings(prompt_cache_ttl="1h", ledger=None)).settings
    assert found == replace(load_settings(), prompt_cache_ttl="1h")
    assert (found.scope, found.ledger, found.budgets.day_usd) == ("shop", "off", 5)


@pytest.mark.parametrize(
    "carry",
    [
        lambda same: same,
        copy.copy,
        copy.deepcopy,
        lambda settings: pickle.loads(pickle.dumps(settings)),
        lambda settings: replace(settings, capture=True),
    ],
)
def test_a_default_that_is_named_overrides_the_file(file, carry):
    found = settings_in_force(carry(Settings(stabilize=False, proxy={"drain_seconds": 600})))
    assert (found.stabilize, found.proxy.drain_seconds, found.proxy.token) == (False, 600, "dummy")
    assert settings_in_force(carry(Settings())).stabilize is True


def test_what_replace_changes_is_named(file):
    assert settings_in_force(replace(Settings(), keep_alive=True)).keep_alive


def test_entries_are_joined_key_by_key_and_checked_together(file):
    found = settings_in_force(
        Settings(
            providers={"office": {"scope": "a", "prompt_cache_ttl": "2d", "rules": {"step": 4}}},
            models={"m": {"prices": {"output": 3, "cache_write": {"2d": 4}}}},
        )
    )
    office, prices = found.providers["office"], found.models["m"].prices
    assert (office.base_url, office.scope) == ("http://127.0.0.1:9/v1", "a")
    assert (office.rules.minimum, office.rules.step, office.prompt_cache_ttl) == (8, 4, "2d")
    assert (prices.input, prices.output, prices.cache_write) == (1, 3, {"5m": 2, "2d": 4})
    with pytest.raises(ConfigError, match=r"providers\.ofice: needs a base_url"):
        settings_in_force(Settings(providers={"ofice": {"scope": "a"}}))


def test_the_tighter_budget_holds_across_all_three(file, monkeypatch):
    monkeypatch.setenv("KEEPWARM_BUDGETS__DAY_USD", "50")
    monkeypatch.setenv("KEEPWARM_BUDGETS__SESSION_TOKENS", "900")
    code = Settings(budgets={"day_usd": None, "session_tokens": 950, "tenant_usd": 0})
    assert settings_in_force(code).budgets == Budgets(day_usd=5, session_tokens=900, tenant_usd=0)


LIMITS = st.dictionaries(st.sampled_from(Budgets.__struct_fields__), st.integers(0, 5))


@given(st.lists(LIMITS, max_size=4))
def test_each_budget_is_the_least_that_any_layer_sets(layers):
    settings = Settings()
    for layer in layers:
        settings = overlay(settings, Settings(budgets=layer))
    names = {name for layer in layers for name in layer}
    least = {name: min(layer[name] for layer in layers if name in layer) for name in names}
    assert settings.budgets.given() == least


def test_the_default_cap_on_pings_can_be_raised_but_not_one_that_was_set(monkeypatch):
    more = Settings(keep_alive_daily_usd=50)
    assert runtime_for(more, runtime_for()).settings.keep_alive_daily_usd == 50
    capped = runtime_for(Settings(keep_alive_daily_usd=10))
    assert runtime_for(more, capped).settings.keep_alive_daily_usd == 10
    monkeypatch.setenv("KEEPWARM_KEEP_ALIVE_DAILY_USD", "0.5")
    assert runtime_for(more).settings.keep_alive_daily_usd == Decimal("0.5")


def test_later_settings_lie_over_the_earlier(file):
    first = runtime_for(Settings(scope="a", budgets={"day_usd": 2}))
    second = runtime_for(Settings(stabilize=False, budgets={"day_usd": 3}), first).settings
    assert (second.scope, second.stabilize, second.budgets.day_usd) == ("a", False, 2)
    assert runtime_for(None, first) is first


def test_a_named_file_gets_no_other_under_it(file, tmp_path):
    (other := tmp_path / "other.toml").write_text('scope = "other"')
    loaded = replace(load_settings(other), capture=True)
    assert runtime_for(loaded).settings == Settings(scope="other", capture=True)


def test_an_edit_to_the_file_reaches_the_next_wrap(file):
    assert runtime_for().settings.budgets.day_usd == 5
    file.write_text(OPERATORS.replace("day_usd = 5", "day_usd = 4"))
    assert runtime_for().settings.budgets.day_usd == 4


def test_a_file_cannot_set_what_is_no_setting(file):
    file.write_text("_origin = {complete = true}")
    with pytest.raises(ConfigError, match="_origin: unknown key"):
        load_settings()


@pytest.mark.parametrize(
    "name",
    [
        "VERSION",
        "IMAGE_TAG",
        "HOST",
        "URL",
        "ENABLED",
        "DEBUG",
        "LOG_LEVEL",
        "API_KEY",
        "MODEL",
        "PROVIDER",
        "PROXY_URL",
        "PROXY_PORT",
        "SERVICE_HOST",
        "APP__NAME",
    ],
)
def test_someone_elses_variable_is_ignored(name, monkeypatch):
    monkeypatch.setenv(f"KEEPWARM_{name}", "1")
    assert load_settings() == Settings()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("BUDGET__DAY_USD", "BUDGETS__DAY_USD"),
        ("BUDGETS_DAY_USD", "BUDGETS__DAY_USD"),
        ("BUDGETS___DAY_USD", "BUDGETS__DAY_USD"),
        ("BUDGETS__DAILY_USD", "BUDGETS__DAY_USD"),
        ("BUDGET", "BUDGETS__DAY_USD"),
        ("TENANT_USD", "BUDGETS__TENANT_USD"),
        ("STABILISE", "STABILIZE"),
        ("KEEPALIVE", "KEEP_ALIVE"),
        ("PROMPT__CACHE", "PROMPT_CACHE"),
        ("LEGDER", "LEDGER"),
        ("CONFG", "CONFIG"),
        ("PROXY_TOKEN", "PROXY__TOKEN"),
        ("PROVIDER__XAI__SCOPE", "PROVIDERS__XAI__SCOPE"),
        ("PROVIDERS_MY_OFFICE_BASE_URL", "PROVIDERS__MY_OFFICE__BASE_URL"),
        ("MODEL__M__PRICES__INPUT", "MODELS__M__PRICES__INPUT"),
    ],
)
def test_a_near_miss_is_told_its_spelling(name, meant, monkeypatch):
    monkeypatch.setenv(f"KEEPWARM_{name}", "1")
    with pytest.raises(ConfigError, match=rf"^KEEPWARM_{name}: .* KEEPWARM_{meant}\?$"):
        load_settings()
    os.environ[f"KEEPWARM_{name}"] = ""
    assert load_settings() == Settings()
