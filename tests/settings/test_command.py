import json
import tomllib

import pytest
from click.testing import CliRunner

from keepwarm import ConfigError, Settings
from keepwarm.cli import app
from keepwarm.runtime.config import load_settings
from keepwarm.runtime.folders import config_path

TEXT = """# ours
prompt_cache = "auto"  # for now
secret = "hunter2"
ledger = "postgresql://app:hunter2@db/x"

[budgets]  # agreed in May
day_usd = 2.5
"""


def run(*args):
    result = CliRunner().invoke(app, ["config", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "settings.toml"
    path.write_text(TEXT)
    monkeypatch.setenv("KEEPWARM_CONFIG", str(path))
    return path


def test_show_masks_secrets(file):
    assert run() == run("show")
    assert "hunter2" not in run() + run("--json")
    assert tomllib.loads(run()) == json.loads(run("show", "--json"))
    assert json.loads(run("--json", "show"))["budgets"] == {"day_usd": 2.5}


def test_path_and_validate(file, tmp_path):
    assert run("path") == f"{file}\n"
    assert json.loads(run("validate", "--json"))["valid"]
    other = tmp_path / "other.toml"
    other.write_text("nope = 1")
    for args in ("--config", other, "validate"), ("validate", "--config", other):
        with pytest.raises(ConfigError, match=r"other\.toml: nope"):
            run(*args)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_set_changes_nothing_else(file, newline, encoding):
    file.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    file.chmod(0o640)
    run("set", "prompt_cache", "off")
    run("set", "budgets.day_tokens", "1000")
    expected = TEXT.replace('"auto"', '"off"') + "day_tokens = 1000\n"
    assert file.read_bytes() == expected.replace("\n", newline).encode(encoding)
    assert file.stat().st_mode & 0o777 == 0o640


def test_set_creates_a_private_file_and_nested_tables():
    run("set", "providers.office.base_url", "http://127.0.0.1:9")
    run("set", 'models."gpt-4.1".prices.input', "0.1")
    run("set", "providers.office.rules.lifetimes", '[{name="1h", seconds=3600, write=2}]')
    run("set", "scope", "42")
    rules = {"lifetimes": [{"name": "1h", "seconds": 3600, "write": 2}]}
    assert load_settings() == Settings(**tomllib.loads(run()))
    assert load_settings() == Settings(
        scope="42",
        providers={"office": {"base_url": "http://127.0.0.1:9", "rules": rules}},
        models={"gpt-4.1": {"prices": {"input": 0.1}}},
    )
    assert config_path().stat().st_mode & 0o777 == 0o600
    assert list(config_path().parent.iterdir()) == [config_path()]


@pytest.mark.parametrize(
    "before",
    [
        "budgets = { day_usd = 1 }\n",
        "budgets.day_usd = 1",
        "[budgets]\nday_usd = 1",
        "[providers.xai]\n[budgets]\nday_usd = 1\n[providers.groq]\n",
    ],
)
def test_set_works_on_any_layout(file, before):
    file.write_text(before)
    run("set", "budgets.day_tokens", "2")
    run("set", "providers.xai.scope", "s")
    run("set", "scope", "top")
    settings = load_settings()
    assert settings.budgets.given() == {"day_usd": 1, "day_tokens": 2}
    assert (settings.scope, settings.providers["xai"].scope) == ("top", "s")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prompt_cache", "on"),
        ("nope", "1"),
        ("budgets.day_usd", "-5"),
        ("a b", "1"),
        ("secret.x", "1"),
    ],
)
def test_a_refused_set_writes_nothing(file, monkeypatch, key, value):
    monkeypatch.setenv("KEEPWARM_PROMPT_CACHE", "off")  # must not hide the bad value
    with pytest.raises(ConfigError, match=key):
        run("set", key, value)
    assert file.read_text() == TEXT


def test_set_follows_a_link(file, tmp_path):
    link = tmp_path / "link.toml"
    link.symlink_to(file)
    run("set", "scope", "x", "--config", link)
    assert link.is_symlink()
    assert load_settings(file).scope == "x"


@pytest.mark.parametrize(
    "before",
    [
        "[providers.openai]\nscope = 'a'\n[budgets]\nday_usd = 1\n[providers.xai]\nscope = 'b'\n",
        "providers.openai.scope = 'a'\nscope = 'z'\n",
        "providers.openai.scope = 'a'\nproviders.xai.scope = 'b'\nscope = 'z'\n",
        "providers = { openai = { scope = 'a' } }\n",
    ],
)
def test_set_adds_a_table_to_any_layout(file, before):
    file.write_text(before)
    run("set", "providers.groq.prompt_cache", "off")
    expected = tomllib.loads(before)
    expected["providers"]["groq"] = {"prompt_cache": "off"}
    assert tomllib.loads(file.read_text()) == expected


def test_odd_input_gets_a_message(file):
    with pytest.raises(ConfigError, match="not UTF-8"):
        run("set", "scope", "caf\udce9")
    with pytest.raises(ConfigError, match="cannot be read"):
        run("validate", "--config", "~no-such-user/keepwarm.toml")
    file.write_text("a = " + "[" * 3000)
    with pytest.raises(ConfigError, match="not valid TOML"):
        run("validate")
