"""Calls beside a store that answers only when the test lets it."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import pytest

from keepwarm import BudgetExceeded, Settings, patience
from keepwarm.accounting.counters import Change, Spent
from keepwarm.runtime import Runtime
from keepwarm.runtime.errands import Errands
from keepwarm.sharing.counters import SharedCounters
from tests.ledger.records import eventually
from tests.support.calls import answer, claude, prepare

BILLED = {"type": "message", "usage": {"input_tokens": 5000, "output_tokens": 1}}


class Gate:
    def __init__(self):
        self.open, self.trades = threading.Event(), []


@pytest.fixture
def gate(monkeypatch):
    gate, exchange = Gate(), SharedCounters._exchange

    def held(counters, sending, wanted, now):
        if wanted:
            gate.trades.append(wanted)
            assert gate.open.wait(60)
        return exchange(counters, sending, wanted, now)

    monkeypatch.setattr(SharedCounters, "_exchange", held)
    yield gate
    gate.open.set()


async def test_parallel_calls_share_one_trade_and_each_sees_only_those_before_it(
    gate, tmp_path, monkeypatch
):
    monkeypatch.setattr(patience, "SECONDS", 60)
    with closing(SharedCounters(tmp_path)) as counters, ThreadPoolExecutor(1) as pool:
        pool.submit(counters.read, ["first"], 0)
        eventually(lambda: gate.trades)
        calls, totals = [Errands() for _ in range(40)], []
        for errands in calls:
            errands.start(lambda: totals.extend(counters.add([Change("k", Spent(1), 9)], 0)))
        eventually(lambda: counters._known(counters.name("k")).own == Spent(40))
        gate.open.set()
        await asyncio.gather(*(errands.done() for errands in calls))
    assert sorted(total.tokens for total in totals) == list(range(1, 41))
    assert len(gate.trades) == 2


@pytest.mark.parametrize("off_the_loop", [False, True])
async def test_all_of_a_calls_waits_come_out_of_one_allowance(gate, monkeypatch, off_the_loop):
    monkeypatch.setattr(patience, "SECONDS", 0.2)
    waits, result = [], Future.result

    def timed(future, timeout=None):
        waits.append(timeout or 0)
        return result(future, timeout)

    monkeypatch.setattr(Future, "result", timed)
    with closing(Runtime(Settings(ledger="off", budgets={"day_tokens": 5001}))) as runtime:
        call, errands = prepare(runtime.engine, claude()), Errands()
        if off_the_loop:
            errands.take(call)
        answer(call, BILLED)
        await errands.done()
        assert 0 < sum(waits) <= 0.2
        with pytest.raises(BudgetExceeded):  # by what this process knows
            prepare(runtime.engine, claude())
        gate.open.set()
    with closing(SharedCounters(runtime.folder)) as other:
        monkeypatch.setattr(patience, "SECONDS", 60)
        now = runtime.engine.clock()
        assert other.read([f"day:{int(now // 86_400)}"], now)[0].tokens == 5001


async def test_a_calls_steps_run_in_order_though_its_task_is_cancelled():
    errands, go, steps = Errands(), threading.Event(), []
    errands.start(lambda: steps.append(go.wait(60) and "hold"))
    task = asyncio.create_task(errands.done())
    await asyncio.sleep(0)
    task.cancel()
    errands.start(lambda: steps.append("settle"))
    other = Errands()
    other.start(go.set)
    await errands.done()
    assert steps == ["hold", "settle"]
