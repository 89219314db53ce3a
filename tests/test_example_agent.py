import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "agent.py"


def test_the_example_runs_its_tools_and_each_call_reads_the_one_before(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")  # the simulator is in the process
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"tool: (\w+)", done.stdout) == ["read_order", "refund"]
    calls = re.findall(r"simulated call: (\d+) of (\d+)", done.stdout.replace(",", ""))
    assert len(calls) == 4
    for (_, sent), (read, _) in pairwise(calls):
        assert int(sent) - 10 <= int(read) <= int(sent)
