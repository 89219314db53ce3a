"""A ledger of the public transcripts, and of the public workloads played on the simulator.

`python -m tests.dashboard.sample` fills the one in KEEPWARM_HOME.
"""

import json
import subprocess
import sys

from keepwarm import Engine, Settings
from keepwarm.runtime.folders import data_dir
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.play import HEADERS, send
from tests.ledger.records import NOON, store
from tests.support.data import need
from tests.support.workloads import from_chat, timeline

URL = "https://api.anthropic.com/v1/messages"
START = NOON - 30 * 3600
# Workload, model, the most requests to play, and the hours after START at which it is played.
RUNS = [
    ("tau-airline", "claude-sonnet-4-6", 60, (0, 2, 3, 6, 8, 11)),
    ("swe-bash", "claude-opus-4-6", 40, (1, 4, 7, 10)),
    ("repoagent", "claude-haiku-4-5", 30, (5,)),
    ("aider", "claude-sonnet-4-6", 33, (9,)),
]


def fill(home):
    command = [sys.executable, "-m", "keepwarm", "import", need("transcripts")]
    settings = {"KEEPWARM_HOME": str(home), "XDG_CONFIG_HOME": str(home)}
    subprocess.run(command, env=settings, check=True, capture_output=True, timeout=120)
    store(home / "ledger.db", *(record for run in RUNS for record in _played(*run)))


def _played(workload, model, most, hours):
    """Sessions are dealt out among the hours, with a pause before each 15th request."""
    requests = list(timeline(workload))
    sessions = list(dict.fromkeys(session for _, session, _ in requests))
    for share, hour in enumerate(hours):
        clock = VirtualClock(START + hour * 3600)
        engine, simulator = Engine(Settings(keep_alive=True), clock), Simulator(clock)
        ours = set(sessions[share :: len(hours)][: most if len(hours) == 1 else 2])
        previous = None
        for n, (at, session, request) in enumerate([r for r in requests if r[1] in ours][:most]):
            due = clock() + (0 if previous is None else at - previous) + 700 * (n % 15 == 14)
            previous = at
            while (ping_at := engine.next_ping_at()) is not None and ping_at < due:
                clock.set(max(ping_at, clock()))
                if not (pings := engine.due_pings()):
                    break
                yield from (send(ping, simulator)[1] for ping in pings)
            clock.set(due)
            name = f"{workload}-{sessions.index(session) + 1}"
            headers = {**HEADERS, "x-keepwarm-session": name, "x-keepwarm-tenant": workload}
            headers["x-keepwarm-label"] = "support" if workload == "tau-airline" else "coding"
            body = json.dumps(from_chat(request, "anthropic", model)[1]).encode()
            yield send(engine.prepare(URL, headers, body), simulator)[1]


if __name__ == "__main__":
    fill(data_dir())
