"""Writes the folder `0.1.0`, and in `figures.json.gz` what that release makes of it.

Run it with keepwarm 0.1.0 installed, from the repository's root:
`python -m tests.released.make_0_1_0`. The settings file is written by hand. The same release wrote
`lesson` and `snapshot` after one call that said "a", and `spool.db.gz` while PostgreSQL was away.
"""

import gzip
import json
import os
import shutil
import tempfile
import tomllib
from pathlib import Path

import msgspec
from keepwarm.storage.counters import SharedCounters

import keepwarm
from keepwarm.runtime.process import Runtime
from keepwarm.simulator import VirtualClock
from tests.released import asking
from tests.released.asking import BEGAN, MODELS, NOW
from tests.released.writing import keep, run_traffic, save_conversation

OUT = Path(__file__).with_name("0.1.0")


def state(engine):
    """A snapshot as plain data, less its first byte, which is the format."""
    decoded = msgspec.msgpack.decode(engine.snapshot()[1:])
    return json.loads(msgspec.json.encode(decoded))


def learned(*turns, **settings):
    runtime = Runtime(keepwarm.Settings(ledger="off", **settings), lambda: NOW)
    runtime.sync()
    found = {"state": state(runtime.engine)}
    found["turns"] = [[each, asking.next_turn(runtime.engine, *each)] for each in turns]
    runtime.close()
    return found


def main(home):
    os.environ.update(KEEPWARM_HOME=str(home), XDG_CONFIG_HOME=str(home))
    shutil.rmtree(OUT / "home", ignore_errors=True)
    (OUT / "home").mkdir()
    for folder in home, OUT / "home":
        (folder / "secret").write_text("dummy-secret")

    clock = VirtualClock()
    clock.set(BEGAN)
    run_traffic(clock, "travel", "acme")
    asking.command("learned", "save", str(OUT / "keepwarm.learned"))  # which leaves a snapshot
    run_traffic(clock, "bank", "Zoë & Co", keep_alive=True, prompt_cache_ttl="5m")
    for database in home.glob("*.db"):
        keep(database, OUT / "home")

    day, counters = NOW // 86_400, SharedCounters(home / "budgets.db")
    keys = {
        "session": "session:bank-eve",
        "tenant": f"tenant:{day}:Zoë & Co",
        "day": f"day:{day}",
        "pings": f"pings:{day}",
    }
    spent = dict(zip(keys, counters.read(list(keys.values()), NOW), strict=True))
    for dialect in MODELS:
        save_conversation(dialect, OUT / f"conversation-{dialect}.json")
    settings = keepwarm.Settings(**tomllib.loads((OUT / "keepwarm.toml").read_text()))
    shipped = {"shared_state": "off", "learned_file": str(OUT / "keepwarm.learned")}
    figures = {
        "tables": asking.tables(home / "ledger.db"),
        "reports": asking.reports(),
        "budgets": {who: [each.tokens, each.picodollars] for who, each in spent.items()},
        "file": learned(("travel", "ann", 4), ("travel", "new", 0), **shipped),
        "folder": learned(("travel", "ann", 4), ("bank", "bob", 4), ("bank", "new", 0)),
        "conversations": {
            each: asking.resumed(OUT / f"conversation-{each}.json") for each in MODELS
        },
        "settings": msgspec.to_builtins(settings, enc_hook=dict),
    }
    (OUT / "figures.json.gz").write_bytes(gzip.compress(json.dumps(figures).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
