import json
import subprocess
import sys
from decimal import Decimal
from importlib.metadata import version

import pytest

from keepwarm.cli import app
from keepwarm.runtime.config import load_settings
from keepwarm.runtime.folders import data_dir
from tests.ledger.records import record, run_python, store


def test_version(command):
    assert command("--version") == (0, f"keepwarm {version('keepwarm')}\n", "")


def test_config_can_stand_before_or_after_the_command(command, tmp_path):
    store(tmp_path / "mine.db", record())
    file = tmp_path / "settings.toml"
    file.write_text(f"ledger = 'sqlite:///{tmp_path / 'mine.db'}'")
    for args in (["--config", file, "report"], ["report", "--config", file]):
        assert json.loads(command(*args, "--json")[1])["calls"] == 1
    assert json.loads(command("report", "--json")[1])["calls"] == 0


def test_a_missing_settings_file_gets_one_message(command, tmp_path):
    code, out, errors = command("report", "--config", tmp_path / "absent.toml")
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert "absent.toml" in errors


def test_starting_loads_no_commands_machinery():
    heavy = '{"sqlalchemy", "genai_prices", "aiohttp", "keepwarm.engine.core"}'
    assert run_python(f"import sys, keepwarm.cli; print({heavy} & set(sys.modules))") == "set()\n"


@pytest.mark.parametrize(("words", "loaded"), [("", []), ("report", ["report"])])
def test_a_command_loads_no_other_and_help_loads_none(words, loaded):
    program = f"""
import sys
from keepwarm.cli import app
app([*{words!r}.split(), "--help"], standalone_mode=False)
print([name for name in app.commands if "keepwarm.cli." + name in sys.modules])
"""
    assert run_python(program).splitlines()[-1] == str(loaded)


def test_an_interrupted_command_exits_as_a_shell_expects(command, monkeypatch):
    def interrupt(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr("keepwarm.cli.demo_agent.run", interrupt)
    assert command("demo") == (130, "", "")


@pytest.mark.parametrize("setting", ["PROMPT_CACHE=off", "PROMPT_CACHE=shadow", "ROLLOUT=0.01"])
def test_the_demo_saves_on_the_same_prompts_and_ignores_the_users_settings(
    command, monkeypatch, setting
):
    monkeypatch.setenv(*f"KEEPWARM_{setting}".split("="))
    data = json.loads(command("demo", "--json")[1])
    before, after = data["before"], data["after"]
    assert data["simulated"]
    assert (before["cache_read"], before["total_input"]) == (0, after["total_input"])
    assert Decimal(before["input_cost"]) == before["total_input"] * Decimal("0.000003")
    assert Decimal(after["cost"]) < Decimal(before["cost"]) / 2
    assert not data_dir().exists()


def test_the_demo_says_that_it_is_simulated_and_ends_with_the_first_step(command):
    lines = command("demo")[1].splitlines()
    assert "simulated" in lines[0]
    assert any("keepwarm.wrap(" in line for line in lines)
    assert command(*lines[-1].split()[1:])[0] == 0
    assert load_settings().prompt_cache == "shadow"


def test_help_lists_every_command_under_a_step_and_each_takes_config(command):
    listed = command("--help")[1]
    assert listed.index("\n  config ") < listed.index("\n  run ") < listed.index("\n  report ")
    assert "in shadow" not in listed  # `run` and `serve` edit requests by default
    for name, each in app.commands.items():
        assert f"\n  {name} " in listed
        for words in [name], *([name, sub] for sub in getattr(each, "commands", ())):
            code, text, _ = command(*words, "--help")
            assert (code, text.count("--config FILE")) == (0, 1)


def test_an_interrupted_report_does_not_wait_for_its_query():
    program = """
import faulthandler, signal, threading
from keepwarm.cli import main, report
faulthandler.dump_traceback_later(30, exit=True)
report.summarize = lambda *_, **__: threading.Event().wait()
import keepwarm.tools.recommending as advice
advice.recommend = lambda *_, **__: signal.default_int_handler(signal.SIGINT, None)
main()
"""
    finished = subprocess.run([sys.executable, "-c", program, "report"], capture_output=True)
    assert (finished.returncode, finished.stderr) == (130, b"")
