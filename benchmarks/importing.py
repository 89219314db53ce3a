"""The CPU time of `keepwarm import`, beside that of ccusage on the same logs.

    python -m benchmarks.importing [--megabytes 60] [--ccusage PROGRAM]

The logs are copies of the public Claude Code transcripts, each with ids of its own. ccusage is
optional (`npm install --ignore-scripts ccusage`), and runs with no network but loopback.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support.data import need

IDS = re.compile(rb'("(?:sessionId|uuid|parentUuid|agentId|requestId)": ?"|"id": ?"msg_)')
NO_NETWORK = ["unshare", "--net", "--map-root-user"]


def copy_logs(folder, copies):
    """Each copy is a project, on one day of the month."""
    logs = {log.name: log.read_bytes() for log in need("transcripts").glob("claude-code-*.jsonl")}
    for n in copies:
        (project := folder / "projects" / f"project-{n}").mkdir(parents=True)
        for name, text in logs.items():
            text = re.sub(rb'("timestamp": ?"\d+-\d+-)\d+', rb"\g<1>%02d" % (n % 28 + 1), text)
            (project / name).write_bytes(IDS.sub(rb"\g<1>%04d" % n, text))


def timed(command, **variables):
    """Its output, and then its CPU and elapsed seconds. Those of its child processes count."""

    def clocks():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime, time.perf_counter()

    env = {"PATH": os.environ["PATH"]} | {name: str(value) for name, value in variables.items()}
    start = clocks()
    output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output), [now - then for now, then in zip(clocks(), start, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ccusage", help="the path of its program")
    options = parser.parse_args()
    one = sum(log.stat().st_size for log in need("transcripts").glob("claude-code-*.jsonl"))
    copies = max(1, round(options.megabytes * 1e6 / one))
    times = {"import": [], "import again": [], "ccusage": []}
    with tempfile.TemporaryDirectory() as name:
        copy_logs(logs := Path(name, "logs"), range(copies))
        for n in range(options.rounds):
            home = Path(name, f"home-{n}")
            command = [sys.executable, "-m", "keepwarm", "import", logs / "projects", "--json"]
            for run in "import", "import again":
                result, took = timed(command, KEEPWARM_HOME=home, XDG_CONFIG_HOME=home)
                times[run].append(took)
            assert result["known"] == result["calls"]
            if options.ccusage:
                command = [*NO_NETWORK, options.ccusage, "claude", "daily", "--offline", "--json"]
                theirs, took = timed(command, CLAUDE_CONFIG_DIR=logs, HOME=home)
                assert theirs["daily"]
                times["ccusage"].append(took)
    print(f"{copies * one / 1e6:.0f} MB, {result['calls']:,} calls; medians of {options.rounds}")
    for run, rounds in times.items():
        if rounds:
            cpu, elapsed = map(median, zip(*rounds, strict=True))
            print(f"{run:14}{cpu:6.2f} CPU seconds {elapsed:6.2f} elapsed")


if __name__ == "__main__":
    main()
