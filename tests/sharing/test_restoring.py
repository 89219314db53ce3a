"""The ledger restores a damaged budget database."""

from contextlib import closing

import pytest

from keepwarm import BudgetExceeded, Settings, hints
from keepwarm.runtime import Runtime, budget_stores
from keepwarm.runtime.folders import data_dir
from keepwarm.simulator import Simulator, VirtualClock
from tests.ledger.records import sql
from tests.released.asking import batch_read
from tests.support.batches import jsonl, succeeded
from tests.support.calls import claude, prepare, simulate

DAY = 86_400
ROOMY = {f"{who}_usd": 1000 for who in ("session", "tenant", "day")}
DAMAGE = {
    "overwritten": lambda _: b"no database" * 500,
    "bad pages": lambda data: data[:4096] + b"\xff" * 8192,
    "emptied": lambda _: b"",
}


@pytest.fixture
def process(monkeypatch):
    """Each knows nothing but the files."""
    monkeypatch.setattr("keepwarm.patience.SECONDS", 60)

    def start(clock, **settings):
        budget_stores.close_all()
        budget_stores._stores.clear()
        return closing(Runtime(Settings(**settings), clock))

    return start


def totals(clock):
    query = f"SELECT name, tokens, picodollars FROM totals WHERE expiry > {clock()} AND tokens"
    return sorted(sql(data_dir() / "budgets.db", query))


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_total_comes_back_to_the_last_picodollar(process, damage, caplog):
    clock, results = VirtualClock(), jsonl([succeeded(1)]).decode()
    with process(clock) as unlimited:  # whose calls have rows, and count toward nothing
        simulate(unlimited.engine, Simulator(clock), claude())
    with process(clock, budgets=ROOMY) as runtime:
        for pause, session in (0, "long"), (0, "lapses"), (20, "long"), (20, "long"), (0, "lapses"):
            clock.advance(pause * DAY)
            with hints(session=session, tenant="acme"):
                simulate(runtime.engine, Simulator(clock), claude())
        with hints(session="long", tenant="acme"):
            cut_short = prepare(runtime.engine, claude())
            cut_short.start(200, {})
            assert "budget_estimated" in cut_short.finish().flags
            assert batch_read(runtime.engine, "msgbatch_1", results) == ["acme"]
    before, file = totals(clock), data_dir() / "budgets.db"
    file.write_bytes(damaged := DAMAGE[damage](file.read_bytes()))

    with process(clock, budgets={"day_tokens": 1}) as runtime:
        with pytest.raises(BudgetExceeded):
            prepare(runtime.engine, claude())
        assert totals(clock) == before
        assert batch_read(runtime.engine, "msgbatch_1", results) == []
    [aside] = data_dir().glob("budgets.db.damaged-*Z-????????")
    assert aside.read_bytes() == damaged
    assert aside.name in caplog.text


def test_a_ledger_that_cannot_be_read_fails_no_call(process, caplog):
    data_dir().mkdir()
    (data_dir() / "budgets.db").write_bytes(b"no database" * 500)
    (data_dir() / "ledger.db").mkdir()
    with process(clock := VirtualClock(), budgets=ROOMY) as runtime:
        simulate(runtime.engine, Simulator(clock), claude())
    assert "cannot restore the budgets" in caplog.text
    assert totals(clock)
    (data_dir() / "ledger.db").rmdir()
    assert runtime.flush()
