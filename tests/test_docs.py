"""The manual's examples run, against the simulator, its links hold and it leaves nothing out.

A page's examples run in a scratch folder, where `examples/`, `request.json` and `requests.jsonl`
exist and the ledger has two calls. Anthropic's and OpenAI's addresses lead to the simulator.

- A block whose first line is a comment with a file's name, such as `# shop.py`, is saved as that
  file and is not run by itself.
- The other `python` blocks run as one program, after `GIVEN`.
- The `sh` blocks then run as one script, which finds only `PROGRAMS`. Any address on 127.0.0.1 is
  replaced by the simulator's. A block that matches `NEEDS_MORE` is left out.
- So is any block with `<!-- not run: the reason -->` on the line above it.

To run one page: `pytest tests/test_docs.py -k budgets.md`.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import textwrap
import tomllib
from pathlib import Path

import pytest

import keepwarm
from keepwarm import cli
from keepwarm.runtime.config import load_settings
from keepwarm.settings import Budgets, ProviderSettings, ProxySettings, Settings
from keepwarm.simulator import Simulator
from tests.support import preloaded
from tests.support.servers import bare_environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tests of these pages' subjects run these examples.
RUN_ELSEWHERE = {"python": ("frameworks.md", "check.md"), "sh": ("adopt.md", "quickstart.md")}
PROGRAMS = "cat cp cut echo env grep head ls mkdir mktemp mv openssl rm sed sh tail touch wc"
NEEDS_MORE = re.compile(
    r"""(?x)
    ://(?!127\.0\.0\.1:\d)                                  # another machine
    | 127\.0\.0\.1:741[12]\b                                # a running proxy or dashboard
    | keepwarm\ (serve|dashboard) | -m\ keepwarm\.simulator # it runs until it is stopped
    | \.venv/ | ~/ | \.ci/                                  # a clone, or the reader's own files
    | (?<![\w./-])(pip|pipx|uv|uvx|git|npm|npx|node|claude|codex|aider|curl|jq
        |docker|kubectl|sudo|systemctl|journalctl|pg_dump|psql|sqlite3)(?![\w./-])
    """
)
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
LOOPBACK = re.compile(r"http://127\.0\.0\.1:\d+")
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")


def blocks(page, language, also_not_run=False):
    pattern = rf"(?ms)(<!-- not run[^\n]*-->\s*)?^ *```{language}\n(.*?)^ *```"
    found = re.findall(pattern, page.read_text(encoding="utf-8"))
    return [textwrap.dedent(block) for not_run, block in found if also_not_run or not not_run]


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


def examples(page, language):
    if page.name in RUN_ELSEWHERE[language]:
        return []
    found = [block for block in blocks(page, language) if not FILE_NAME.match(block)]
    if language == "sh":
        return [block for block in found if not NEEDS_MORE.search(re.sub(r"\B# .*", "", block))]
    return found


def run(folder, url, *command):
    """Run a command in a scratch folder, with no variable of this machine's."""
    finished = subprocess.run(
        command,
        env=bare_environment(
            folder,
            PATH=str(folder / "bin"),
            TMPDIR=str(folder),
            KEEPWARM_HOME=str(folder / "data"),
            ANTHROPIC_BASE_URL=url,
            ANTHROPIC_API_KEY="dummy",
            OPENAI_BASE_URL=f"{url}/v1",
            OPENAI_API_KEY="dummy",
        ),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    """The folder that each page gets a copy of."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", folder / "examples")
    preloaded.install(folder / "bin")
    for name in PROGRAMS.split():
        if program := shutil.which(name, path=os.defpath):
            (folder / "bin" / name).symlink_to(program)

    request = {"model": "claude-sonnet-4-6", "max_tokens": 99, "system": "Be brief. " * 900}
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 10]
    bodies = [json.dumps(request | {"messages": turns[:n]}) + "\n" for n in range(1, 20, 2)]
    (folder / "request.json").write_text(bodies[0])
    (folder / "requests.jsonl").write_text("".join(bodies))
    chat = r"printf 'Hello\nAgain\n' | keepwarm chat --provider anthropic --model claude-sonnet-4-6"
    with Simulator().serve() as url:
        run(folder, url, "sh", "-ec", chat)
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page, "python") or examples(page, "sh")],
    ids=lambda page: page.name,
)
def test_examples_run(page, furnished, tmp_path):
    folder = shutil.copytree(furnished, tmp_path / "page", symlinks=True)
    for block in blocks(page, r"\w+"):
        if name := FILE_NAME.match(block):
            (folder / name[1]).write_text(block, encoding="utf-8")
    with Simulator().serve() as url:
        for file in folder.glob("*.py"):
            file.write_text(LOOPBACK.sub(url, file.read_text("utf-8")), "utf-8")
        if program := LOOPBACK.sub(url, "\n".join(examples(page, "python"))):
            assert run(folder, url, "python", "-c", GIVEN + program).stderr == ""
        run(folder, url, "sh", "-exc", LOOPBACK.sub(url, "".join(examples(page, "sh"))))


@pytest.mark.parametrize("page", pages_with("toml"))
def test_settings_examples_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (file := tmp_path / "keepwarm.toml").write_text(block, encoding="utf-8")
        assert load_settings(file) != load_settings(None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_options_exist(page):
    text = page.read_text(encoding="utf-8")
    lines = re.findall(r"`(keepwarm [^`]+)`", text)
    script = re.sub("#.*", "", "".join(blocks(page, "sh", also_not_run=True))).replace("\\\n", "")
    lines += re.findall(r"(?m)(?:^ *|[|&] |bin/|[A-Z]=\S* )(keepwarm [^|&;)\n]+)", script)
    root = cli.app
    for line in lines:
        command, words = root, shlex.split(line.split(" -- ")[0])[1:]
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


def left_out(names, *pages):
    """The names that no code span on these pages begins with."""
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in pages)
    assert names
    return [n for n in names if not re.search(rf"`\[?(\w*\.)?{re.escape(n)}(?![\w-])", text)]


def test_the_api_page_has_every_public_name_and_its_present_docstring():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    written = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert written == page, "Run: python docs/make_api.py"
    assert [name for name in keepwarm.__all__ if f"### `{name}`" not in page] == []


def test_the_source_points_at_no_page_that_an_installed_copy_lacks():
    files = [file for file in ROOT.glob("src/keepwarm/**/*.*") if file.suffix != ".pyc"]
    assert [file for file in files if re.search(rb"docs/[\w-]+\.md", file.read_bytes())] == []


def test_every_command_and_option_is_listed():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"(?ms)^## `keepwarm (\w+)`\n(.*?)(?=^## |\Z)", text))
    for name, command in cli.app.commands.items():
        options = {each for option in command.params for each in option.opts if "--" in each}
        assert options - {"--config", "--json"} <= set(re.findall(r"--[\w-]+", sections[name]))


@pytest.mark.parametrize("table", [Settings, Budgets, ProxySettings, ProviderSettings])
def test_every_setting_is_listed(table):
    assert left_out(table.__annotations__, "settings.md") == []


def test_every_extra_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert left_out(project["optional-dependencies"], *(page.name for page in PAGES[1:])) == []


def test_every_stage_service_benchmark_and_test_variable_is_listed():
    scripts = list(ROOT.glob(".ci/*/*.sh"))
    names = {script.stem for script in scripts}
    for file in ROOT.glob("benchmarks/*.py"):
        if "__main__" in file.read_text(encoding="utf-8") and file.stem != "proxy_servers":
            names.add(file.stem)
    for file in [*scripts, *ROOT.glob("tests/**/*.py")]:
        names.update(re.findall(r"\bTEST_[A-Z][A-Z_]+", file.read_text(encoding="utf-8")))
    assert left_out(names, "development.md") == []
