"""Follows the two step-by-step guides from top to bottom, against the simulator."""

import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from keepwarm.ledger.totals import Selection, summarize
from keepwarm.simulator import Simulator
from tests.support import preloaded
from tests.support.servers import bare_environment

ROOT = Path(__file__).parents[1]
BREAK = "--- the next step ---"
NUMBER = r"(\d+(?:\.\d+)?)"
DONE_BY_THE_TEST = re.compile(r"pip install|-m keepwarm\.simulator")


def figures_in(text, like):
    """The numbers of the passage that has the same words."""
    text, like = (" ".join(each.replace("─", "").split()) for each in (text, like))
    found = re.search(NUMBER.join(map(re.escape, re.split(NUMBER, like)[::2])), text)
    assert found, f"The guide shows: {like}\nThe commands print: {text}"
    return [float(number) for number in found.groups()]


def follow(page, folder, programs):
    """Save the page's files, run its commands, and check each output that it shows."""
    (folder / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(programs), os.defpath])
    simulator, script, shown = Simulator(), "", []
    with simulator.serve() as url:
        guide = re.sub(r"http://127\.0\.0\.1:\d+", url, (ROOT / "docs" / page).read_text("utf-8"))
        for kind, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", guide):
            if kind == "text":
                shown.append(text)
                script += f"echo '{BREAK}'\n"
            elif name := re.match(r"# (\w+\.py)\n", text):
                (folder / name[1]).write_text(text, "utf-8")
            elif kind == "sh" and not DONE_BY_THE_TEST.search(text):
                script += text
        finished = subprocess.run(
            ["sh", "-ec", script],
            env=bare_environment(folder, PATH=path, TMPDIR=str(folder), COLUMNS="80"),
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert shown
    *printed, _ = finished.stdout.split(BREAK)
    for excerpt, whole in zip(shown, printed, strict=True):
        # It runs on the real clock, whose pauses can change the plan for a call or two.
        assert figures_in(whole, like=excerpt) == pytest.approx(
            figures_in(excerpt, like=excerpt), rel=0.03
        ), whole
    return simulator.total()


def test_the_quickstart_gets_a_saving(tmp_path):
    installed = Path(sys.executable).parent  # not preloaded, so that it starts as a reader's does
    assert follow("quickstart.md", tmp_path, installed).share < 0.2


def test_switching_on_pays_what_shadow_and_the_rollout_projected(tmp_path):
    billed = follow("adopt.md", tmp_path, preloaded.install(tmp_path / "bin"))

    [ledger] = tmp_path.glob("*/ledger.db")
    steps = dict(summarize([ledger], Selection(), by="label").groups)
    assert sum(step.input_cost for step in steps.values()) == billed.input_usd
    for name in "shadow", "rollout":
        assert abs(steps[name].projected_cost - steps["on"].cost) < steps[name].cost * Decimal(
            "0.02"
        )
