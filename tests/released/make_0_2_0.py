"""Writes the folder `0.2.0`, and in `figures.json.gz` what that release makes of it.

Run it with keepwarm 0.2.0 installed, from the repository's root:
`python -m tests.released.make_0_2_0`. The settings file is written by hand. What the `travel`
traffic taught is in the snapshot and the shipped file. What `bank` taught is in later lessons.
"""

import gzip
import json
import os
import shutil
import tempfile
import tomllib
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

import keepwarm
from keepwarm.accounting.budgets import Payer, Spending
from keepwarm.runtime import sharing
from keepwarm.runtime.process import Runtime
from keepwarm.sharing.counters import SharedCounters
from keepwarm.simulator import Simulator, VirtualClock
from tests.released import asking
from tests.released.asking import BEGAN, MODELS, NOW, turn
from tests.released.writing import BUDGETS, keep, run_traffic, save_conversation
from tests.support.calls import (
    ANTHROPIC,
    KEY,
    answer,
    assistant,
    claude,
    prepare,
    send,
    simulate,
    user,
)

OUT = Path(__file__).with_name("0.2.0")
NAMES = "Ann", "Bo", "Cy", "Di", "Eve", "Flo"


@contextmanager
def running(clock=lambda: NOW, **settings):
    with closing(Runtime(keepwarm.Settings(**settings), clock)) as runtime:
        runtime.sync()
        yield runtime.engine


def lines(topic, count=200):
    return "".join(f"Mind the {topic} matter of {'abcdefgh'[n % 8] * 9}.\n" for n in range(count))


def signed_chats(clock, application):
    """Conversations with thinking, each under another kind of edit: their next turns."""
    rules = {kind: lines(f"{application} {kind}") for kind in ("cut", "first", "dated", "hinted")}
    shapes = [
        ("split", KEY, lambda name: f"{rules['cut']}The customer is {name}, who likes tea."),
        (True, KEY, lambda name: f"You are talking to {name}.\n{rules['first']}"),
        (True, KEY, lambda name: f"Today is 2026-10-01\n{rules['dated']}Greet {name}."),
        (
            False,
            KEY | {"x-keepwarm-stable-prefix": rules["hinted"][:6000]},
            lambda name: f"{rules['hinted']}Greet {name}.",
        ),
    ]
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in "cab"]
    ask = {"model": "claude-sonnet-5-5", "thinking": {"type": "adaptive"}, "tools": tools}
    simulator, open_chats = Simulator(clock), []
    for stabilize, headers, system_for in shapes:
        with running(clock, stabilize=stabilize) as engine:
            for name in NAMES:  # the first ones teach the edit, and the last goes on
                request = claude(user(f"I am {name}."), system=system_for(name), **ask)
                for _ in range(2 if name == NAMES[-1] else 1):
                    clock.advance(5)
                    call = prepare(engine, request, headers=headers)
                    reply = simulator.respond(call.url, call.headers, call.body)
                    answer(call, reply.body, reply.status, reply.headers)
                    said = assistant(json.loads(reply.body)["content"])
                    request["messages"] += said, user("And then?")
        assert simulator.respond(ANTHROPIC, KEY, json.dumps(request).encode()).status == 400
        open_chats.append((request, headers))
    return open_chats


def documents(clock, application):
    """Questions that follow a document. Next come one more on it, and one on a new document."""

    def question(document, name):
        words = f"{lines(f'{application} {document}')}Question: who is {name}?"
        return claude(user(words), system=f"You read the {application} papers.")

    simulator = Simulator(clock)
    with running(clock, stabilize="split") as engine:
        for document in "lease", "deed", "will":
            for name in NAMES[:3]:
                clock.advance(5)
                simulate(engine, simulator, question(document, name))
    return [question("will", "Zed"), question("charter", "Zed")]


def batch(clock):
    """The name and the results of a batch that is begun for a tenant."""
    requests = [{"custom_id": name, "params": turn("batch", name, 0)} for name in NAMES[:2]]
    simulator = Simulator(clock)
    with running(clock, budgets=BUDGETS) as engine, keepwarm.hints(tenant="acme"):
        call = prepare(engine, {"requests": requests}, f"{ANTHROPIC}/batches")
        reply = simulator.respond(call.url, call.headers, call.body)
        answer(call, reply.body)
    name = json.loads(reply.body)["id"]
    return name, simulator.respond(f"{ANTHROPIC}/batches/{name}/results", KEY, b"").body.decode()


def with_the_ledger_away(ledger, clock):
    """These rows stay in the journal."""
    aside = ledger.rename(ledger.with_name("aside"))
    ledger.mkdir()
    run_traffic(clock, "bank", "Zoë & Co", keep_alive=True, prompt_cache_ttl="5m")
    ledger.rmdir()
    aside.rename(ledger)


def learned(turns, chats, questions, **settings):
    with running(ledger="off", stabilize="split", **settings) as engine:
        found = {"turns": [[each, asking.next_turn(engine, *each)] for each in turns]}
        found["cuts"] = [[each, asking.as_read(prepare(engine, each).body)] for each in questions]
        found["signed"] = []
        for request, headers in chats:
            call = prepare(engine, request, headers=headers)
            assert "thinking_dropped" not in send(call, Simulator()).flags
            found["signed"].append([request, headers, asking.as_read(call.body)])
    return found


def spending(home):
    with running(ledger="off", shared_state="off") as engine:
        account = answer(prepare(engine, turn("bank", "eve", 5))).account
    counters, payer = SharedCounters(home), Payer(account, "Zoë & Co", "bank-eve", is_ping=True)
    budgets = Spending(keepwarm.Settings(budgets=BUDGETS), counters).budgets_for(payer, NOW)
    totals = counters.read([budget.key for budget in budgets], NOW)
    return {
        who: [total.tokens, total.picodollars]
        for who, total in zip(("session", "tenant", "day", "pings"), totals, strict=True)
    }


def main(home):
    os.environ.update(KEEPWARM_HOME=str(home), XDG_CONFIG_HOME=str(home))
    sharing.SHORT_LOG = sharing.LONG_LOG  # so that only `learned save` folds the lessons
    shutil.rmtree(OUT / "home", ignore_errors=True)
    (OUT / "home").mkdir()
    for folder in home, OUT / "home":
        (folder / "secret").write_text("dummy-secret")

    clock = VirtualClock()
    clock.set(BEGAN)
    run_traffic(clock, "travel", "acme")
    travel_ended = clock()
    chats, questions = signed_chats(clock, "travel"), documents(clock, "travel")
    batches = [batch(clock), batch(clock)]
    with running(clock, budgets=BUDGETS) as engine:
        assert asking.batch_read(engine, *batches[0])
    asking.command("learned", "save", str(OUT / "keepwarm.learned"))  # which leaves a snapshot

    clock = VirtualClock()
    clock.set(travel_ended)
    later = VirtualClock()
    later.set(NOW - 3600)
    with_the_ledger_away(home / "ledger.db", clock)
    [journal] = home.glob("journal-*")
    (OUT / "home" / journal.name).mkdir()
    for file in journal.iterdir():
        packed = gzip.compress(file.read_bytes(), mtime=0)
        (OUT / "home" / journal.name / f"{file.name}.gz").write_bytes(packed)
    keep(home / "ledger.db", OUT / "home")
    figures = {"reports": asking.reports(), "tables": asking.tables(home / "ledger.db")}
    later_chats, later_questions = signed_chats(later, "bank"), documents(later, "bank")
    for database in *home.glob("budgets*.db"), *home.glob("learned-*.db"):
        keep(database, OUT / "home")

    for dialect in MODELS:
        save_conversation(dialect, OUT / f"conversation-{dialect}.json")
    settings = keepwarm.Settings(**tomllib.loads((OUT / "keepwarm.toml").read_text()))
    shipped = {"shared_state": "off", "learned_file": str(OUT / "keepwarm.learned")}
    ann, bob = ("travel", "ann", 4, "acme"), ("bank", "bob", 4, "Zoë & Co")
    figures |= {
        "budgets": spending(home),
        "batches": batches,
        "file": learned([ann, ("travel", "new", 0)], chats, questions, **shipped),
        "folder": learned(
            [ann, bob, ("bank", "new", 0)],
            chats + later_chats,
            questions + later_questions,
        ),
        "conversations": {
            each: asking.resumed(OUT / f"conversation-{each}.json") for each in MODELS
        },
        "settings": msgspec.to_builtins(settings, enc_hook=dict),
    }
    for table in figures["settings"], figures["settings"]["proxy"]:
        del table["_origin"]  # which is no setting
    (OUT / "figures.json.gz").write_bytes(gzip.compress(json.dumps(figures).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
