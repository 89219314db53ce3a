"""Every way that a call can end, in any order, in three processes, and across midnight."""

import json
import random
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import count

import pytest
from sqlalchemy import select

from keepwarm import BudgetExceeded, Engine, Settings
from keepwarm.accounting.budgets import DAY
from keepwarm.accounting.counters import MemoryCounters, Spent
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.rows import budgeted_in
from keepwarm.ledger.schema import calls, to_dollars
from keepwarm.simulator import Simulator, VirtualClock
from tests.ledger.records import store
from tests.support.batches import CREATE, body_of, jsonl, succeeded
from tests.support.calls import ANTHROPIC, KEY, RESPONSES, answer, claude, send, sse, text
from tests.support.upkeep import insist

TODAY = 20_800
MIDNIGHT = (TODAY + 1) * DAY
LIMIT, TENANT_LIMIT = Decimal("1.5"), Decimal("0.9")
PICO = 10**12
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
STARTED = {"type": "message_start", "message": {"usage": {"input_tokens": 2000}}}
WORDS = {"type": "content_block_delta", "delta": {"text": "Some words."}}
STOPPED = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}


class Store(MemoryCounters):
    def __init__(self):
        super().__init__()
        self.keys = set()

    def add(self, changes, now):
        self.keys.update(change.key for change in changes)
        return super().add(changes, now)

    def live(self, now, *prefixes):
        keys = [key for key in self.keys if key.startswith(prefixes)]
        totals = zip(keys, self.read(keys, now), strict=True)
        return {key: total for key, total in totals if total != Spent()}


class Fleet:
    """Each way to end is a generator. Other calls go on, and time passes, wherever it yields."""

    def __init__(self, seed, ledger):
        self.rng, self.ledger, self.numbers = random.Random(seed), ledger, count()
        self.clock, self.store = VirtualClock(MIDNIGHT - 400), Store()
        self.simulator = Simulator(self.clock)
        self.rows, self.expected = [], {}  # by row: "billed", "estimated" or "free", and the day
        self.engines = [self.engine() for _ in range(3)]

    def engine(self):
        budgets = {"day_usd": LIMIT, "tenant_usd": TENANT_LIMIT, "session_tokens": 10**9}
        engine = Engine(Settings(budgets=budgets, keep_alive=True), self.clock, counters=self.store)
        engine.subscribe(lambda e: e.type == "token_usage" and self.rows.append(e.record))
        engine.services.hold_place, engine.services.find_row = self.rows.append, self.find_row
        return engine

    def written(self):
        store(self.ledger, *self.rows)
        self.rows.clear()
        return Ledger.at(self.ledger)

    def find_row(self, name):
        return self.written().beginning_of(name)

    def pass_time(self, seconds):
        self.clock.advance(seconds)
        lessons = [lesson for engine in self.engines for lesson in engine.take_lessons()]
        for engine in self.engines:
            engine.learn(lessons)
            engine.services.budgeting.renew()

    def open(self, request=None, url=ANTHROPIC, how="prepare"):
        request = request or claude(system=text(2000, self.rng.random()), max_tokens=2000)
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        hints = {"x-keepwarm-tenant": self.rng.choice("ab"), "x-keepwarm-session": "s"}
        return getattr(self.rng.choice(self.engines), how)(url, KEY | hints, body)

    def fetch(self, url, reply):
        return answer(self.rng.choice(self.engines).prepare(url, KEY, b""), reply)

    def expect(self, record, how):
        self.expected[record.id] = how, int(self.clock() // DAY)

    def usage(self):
        return {"input_tokens": 2000, "output_tokens": self.rng.randrange(1, 2000)}

    def replied(self, how, reply, status=200):
        call = self.open()
        yield
        self.expect(answer(call, reply, status), how)

    def unanswered(self, how, unsent):
        call = self.open()
        yield
        call.unsent = unsent
        self.expect(call.finish(), how)

    def rejected_once(self):
        call = self.open()
        call.start(400, {})
        instead = call.fallback()
        yield
        if instead:
            self.expect(answer(instead, {"type": "message", "usage": self.usage()}), "billed")
            call.finish()
        else:  # our edits are switched off by now
            self.expect(call.finish(), "free")

    def simulated(self, call=None, how="prepare"):
        call = call or self.open(how=how)
        yield
        self.expect(send(call, self.simulator), "billed")

    def ping(self, call):
        if self.rng.random() < 0.2:
            call.withdraw()
        else:
            yield from self.simulated(call)

    def embedding(self):
        request = {"model": "text-embedding-3-large", "input": text(5000)}
        call = self.open(request, "https://api.openai.com/v1/embeddings")
        yield
        self.expect(answer(call, {"usage": {"prompt_tokens": 5000}}), "billed")

    def background(self, how, **ending):
        request = {"model": "gpt-5", "input": text(2000), "max_output_tokens": 8000}
        call = self.open(request | {"background": True}, RESPONSES)
        job = {"id": f"resp_{next(self.numbers)}", "model": "gpt-5", "background": True}
        yield
        record = answer(call, job | {"status": "queued"})
        self.expect(record, "estimated")
        for state in {"status": "in_progress"}, ending:
            yield from [None] * self.rng.choice([1, 100])
            self.fetch(f"{RESPONSES}/{job['id']}", job | state)
        if how != "estimated":
            self.expect(record, how)
        yield
        self.fetch(f"{RESPONSES}/{job['id']}", job | ending)

    def batch(self):
        call = self.open(body_of([claude(max_tokens=500)] * 3), CREATE)
        name, results = f"msgbatch_{next(self.numbers)}", []
        answer(call, {"id": name})
        for _ in range(3):
            results.append(succeeded(next(self.numbers)))
            results[-1]["result"]["message"]["model"] = claude()["model"]
        yield
        self.pass_time(0)
        before = len(self.rows)
        self.fetch(f"{CREATE}/{name}/results", jsonl(results))
        for record in self.rows[before:]:
            self.expect(record, "billed")
        yield
        self.fetch(f"{CREATE}/{name}/results", jsonl(results))

    def ways(self):
        usage = self.usage()
        return {
            "whole": partial(self.replied, "billed", {"type": "message", "usage": usage}),
            "streamed": partial(
                self.replied, "billed", sse(STARTED, WORDS, STOPPED | {"usage": usage})
            ),
            "cut short": partial(self.replied, "estimated", sse(STARTED, WORDS)),
            "failed midway": partial(self.replied, "estimated", sse(STARTED, WORDS, OVERLOADED)),
            "failed at the start": partial(self.replied, "billed", sse(STARTED, OVERLOADED)),
            "no usage": partial(self.replied, "estimated", {"type": "message"}),
            "an HTTP error": partial(self.replied, "free", OVERLOADED, 529),
            "an error event": partial(self.replied, "free", sse({"type": "ping"}, OVERLOADED)),
            "never sent": partial(self.unanswered, "free", True),
            "timed out": partial(self.unanswered, "estimated", False),
            "fallback": self.rejected_once,
            "cached": self.simulated,
            "warming": partial(self.simulated, how="prepare_warming"),
            "embedding": self.embedding,
            "batch": self.batch,
            "background": partial(
                self.background, "billed", status="completed", usage=usage | {"output_tokens": 8000}
            ),
            "background, failed": partial(
                self.background, "free", status="failed", error={"code": "server_error"}
            ),
            "background, cancelled": partial(self.background, "estimated", status="cancelled"),
        }

    def run(self):
        """The first day fills late, so that calls of every kind are open at midnight."""
        under_way, from_yesterday, begun, refusals = [], set(), Counter(), 0
        while self.clock() < MIDNIGHT + 400:
            self.pass_time(self.rng.uniform(0, 5))
            is_busy = abs(self.clock() - MIDNIGHT) < 30 or self.clock() > MIDNIGHT + 300
            for name, way in self.rng.sample(list(self.ways().items()), 8 if is_busy else 1):
                if is_busy or self.rng.random() < 0.3:
                    try:
                        next(steps := way())
                        under_way.append(steps)
                        begun[name] += 1
                    except BudgetExceeded:
                        refusals += 1
            for engine in self.engines:
                pings = engine.due_pings()
                under_way += map(self.ping, pings)
                begun["ping"] += len(pings)
            if self.clock() < MIDNIGHT:
                from_yesterday.update(under_way)
            under_way = [
                steps for steps in under_way if self.rng.random() < 0.8 or not next(steps, True)
            ]
        # Yesterday's work ends last, after today's calls have taken all the room that it left them.
        for steps in sorted(under_way, key=from_yesterday.__contains__):
            if steps in from_yesterday:
                self.fill_the_day()
            list(steps)
        assert refusals
        assert from_yesterday.intersection(under_way)
        return begun

    def fill_the_day(self):
        with suppress(BudgetExceeded):
            while True:
                list(self.ways()["whole"]())


@pytest.mark.parametrize("seed", range(4))
def test_budgets_count_what_the_ledger_says_and_keep_nothing_else(seed, tmp_path, monkeypatch):
    insist(monkeypatch, pings=1)
    fleet = Fleet(seed, tmp_path / "ledger.db")
    assert set(+fleet.run()) == {*fleet.ways(), "ping"}

    columns = ["id", "tenant", "flags", "raw_usage", "cost_micro", "cost_femto"]
    rows = fleet.written().fetch(select(*(calls.c[name] for name in columns)))
    assert {row.id for row in rows} == set(fleet.expected)
    totals, dearest = {}, 0
    for row in rows:
        (how, day), budgeted = fleet.expected[row.id], budgeted_in(row.raw_usage)
        assert ("budget_estimated" in row.flags) == (how == "estimated")
        assert (budgeted.at // DAY, budgeted.picodollars > 0) == (day, how != "free")
        if how == "billed":
            assert budgeted.picodollars == to_dollars(row.cost_micro, row.cost_femto) * PICO
        for key in f"day:{day}", f"tenant:{day}:{row.tenant}", "sessions":
            totals[key] = totals.get(key, Spent()) + Spent(budgeted.tokens, budgeted.picodollars)
        dearest = max(dearest, budgeted.picodollars)

    now, day = fleet.clock(), TODAY + 1
    assert fleet.store.live(now, "held", "awaited") == {}
    assert sum(fleet.store.live(now, "session").values(), Spent()) == totals.pop("sessions")
    today = {key: total for key, total in totals.items() if str(day) in key}
    assert fleet.store.live(now, "day", "tenant") == today
    for key, total in totals.items():
        limit = LIMIT if key.startswith("day") else TENANT_LIMIT
        assert total.picodollars <= limit * PICO + dearest
