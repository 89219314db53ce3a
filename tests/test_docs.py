"""The manual's examples run, against the simulator, its links hold and it leaves nothing out."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from keepwarm import cli
from keepwarm.runtime.config import load_settings
from keepwarm.settings import Budgets, ProviderSettings, ProxySettings, Settings
from keepwarm.simulator import Simulator

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = ("frameworks.md", "check.md")  # by the tests of those pages' subjects
# What the shorter examples take as given.
GIVEN = """
import json, os, threading, time, types, urllib.request
import anthropic, keepwarm

RULES = "Follow the shop's policy. " * 300
request = {"model": "claude-sonnet-4-6", "max_tokens": 99, "system": RULES,
           "messages": [{"role": "user", "content": "Hello"}]}
url, body = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", json.dumps(request).encode()
client = keepwarm.wrap(anthropic.Anthropic(base_url=os.environ["ANTHROPIC_BASE_URL"]))
headers, deliver = {"x-api-key": "dummy"}, len

def send(url, headers, body):
    reply = urllib.request.urlopen(urllib.request.Request(url, body, headers))
    return types.SimpleNamespace(status=reply.status, headers=reply.headers, raw_chunks=reply)
"""


def blocks(page, language):
    found = re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text(encoding="utf-8"))
    return [textwrap.dedent(block) for block in found]


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.mark.parametrize(
    "page", [page for page in pages_with("python") if page.id not in RUN_ELSEWHERE]
)
def test_python_examples_run(page, tmp_path):
    with Simulator().serve() as url:
        finished = subprocess.run(
            [sys.executable, "-c", "\n".join([GIVEN, *blocks(page, "python")])],
            env=os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize("page", pages_with("toml"))
def test_settings_examples_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (file := tmp_path / "keepwarm.toml").write_text(block, encoding="utf-8")
        assert load_settings(file) != load_settings(None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_options_exist(page):
    text = page.read_text(encoding="utf-8")
    lines = re.findall(r"`(keepwarm [^`]+)`", text)
    lines += re.findall(
        r"(?m)(?:^|[ /])(keepwarm [^|#&\n]+)", re.sub("#.*", "", "".join(blocks(page, "sh")))
    )
    for line in lines:
        command, words = get_command(cli.app), shlex.split(line.split(" -- ")[0])[1:]
        while words and not words[0].startswith("-") and hasattr(command, "commands"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts}
        assert {word for word in words if word.startswith("--")} <= known | {"--help"}, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"(?m)^#+ (.+)", target.read_text(encoding="utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
            ], link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_trial_with_no_key_runs(tmp_path):
    trial = blocks(ROOT / "docs" / "commands.md", "sh")[-1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    with Simulator().serve() as url:
        script, addresses = re.subn(r"http://127\.0\.0\.1:\d+", url, trial)
        assert addresses == 1
        finished = subprocess.run(
            ["sh", "-ec", script],
            env={"PATH": path, "HOME": str(tmp_path), "TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert finished.returncode == 0, finished.stderr
    assert "2 simulated calls" in finished.stdout


def left_out(names, *pages):
    """The names that no code span on these pages begins with."""
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in pages)
    assert names
    return [n for n in names if not re.search(rf"`\[?(\w*\.)?{re.escape(n)}(?![\w-])", text)]


def test_every_command_is_listed():
    commands = [f"keepwarm {name}" for name in get_command(cli.app).commands]
    assert left_out(commands, "commands.md") == []


@pytest.mark.parametrize("table", [Settings, Budgets, ProxySettings, ProviderSettings])
def test_every_setting_is_listed(table):
    assert left_out(table.__annotations__, "settings.md") == []


def test_every_extra_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert left_out(project["optional-dependencies"], "commands.md", "development.md") == []


def test_every_stage_service_benchmark_and_test_variable_is_listed():
    scripts = list(ROOT.glob(".ci/*/*.sh"))
    names = {script.stem for script in scripts}
    for file in ROOT.glob("benchmarks/*.py"):
        if "__main__" in file.read_text(encoding="utf-8") and file.stem != "proxy_servers":
            names.add(file.stem)
    for file in [*scripts, *ROOT.glob("tests/**/*.py")]:
        names.update(re.findall(r"\bTEST_[A-Z][A-Z_]+", file.read_text(encoding="utf-8")))
    assert left_out(names, "development.md") == []
