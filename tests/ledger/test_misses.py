from decimal import Decimal
from itertools import permutations

import pytest
from sqlalchemy.dialects import sqlite

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.accounting.record import Flag
from keepwarm.formats.reply import Usage
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.misses import latest_example, other_findings, ranked_causes
from keepwarm.ledger.totals import Selection
from tests.ledger.records import NOON, record, sql, store

WRITE = Usage(cache_write_by_ttl={"5m": 4000})


def missed(cause, path, usd, **fields):
    price = None if usd is None else lambda: Decimal(usd)
    return record(miss=Miss(cause=cause, path=path, lost_tokens=100, price=price), **fields)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.db"


def test_causes_are_grouped_summed_exactly_and_ranked(path):
    store(
        path,
        missed(Cause.HISTORY_CHANGED, "messages[12]", "0.100000000000001"),
        missed(Cause.HISTORY_CHANGED, "messages[40].content[1]", "0.2", at=NOON + 9, session="b"),
        missed(Cause.HISTORY_CHANGED, "messages[3]", None, model="other"),
        missed(Cause.SYSTEM_CHANGED, "system[0]", "0.25"),
        missed(Cause.SYSTEM_CHANGED, "system[0]", "0.15", simulated=True),
        record(),
    )
    ledger = Ledger(path)
    losses = ranked_causes(ledger, Selection())
    assert [(x.place, x.calls, x.unpriced, str(x.lost_usd)) for x in losses] == [
        ("messages", 3, 1, "0.300000000000001"),
        ("system[0]", 1, 0, "0.25"),
        ("system[0]", 1, 0, "0.15"),
    ]
    assert latest_example(ledger, Selection(), losses[0]).path == "messages[40].content[1]"
    for only in (Selection(since=NOON + 1), Selection(session="b"), Selection(model="other")):
        assert [loss.calls for loss in ranked_causes(ledger, only)] == [1]


def test_ranking_reads_its_index_alone(path):
    class Explaining:
        def fetch(self, query):
            text = query.compile(dialect=sqlite.dialect(), compile_kwargs={"literal_binds": True})
            plans.append([row[3] for row in sql(path, f"EXPLAIN QUERY PLAN {text}")])
            return []

    plans = []
    store(path, record())
    ranked_causes(Explaining(), Selection(since=NOON))
    [[step]] = plans
    assert "COVERING INDEX keepwarm_calls_by_miss" in step


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_write_is_unread_once_it_expires_with_no_later_read(path, order):
    records = [
        record(at=NOON - 50, reused=("a", "b")),
        record(usage=WRITE, wrote={"a": 3000, "b": 1000}),
        record(at=NOON + 50, reused=("a",)),
    ]
    for index in (*order, 1):  # calls finish in any order, and a batch may be tried twice
        store(path, records[index])
    assert other_findings(Ledger(path), Selection(), NOON + 299) == []
    [found] = other_findings(Ledger(path), Selection(), NOON + 301)
    assert (found.count, found.tokens, found.usd) == (1, 1000, Decimal("0.00075"))


def test_shorter_lifetimes_and_uncacheable_parts_are_counted(path):
    store(path, record(usage=WRITE, flags=(Flag.TTL_SHORTER,)), record(uncacheable_tokens=70))
    found = other_findings(Ledger(path), Selection(), NOON)
    assert {x.what: (x.count, x.tokens) for x in found} == {
        "shorter_lifetime": (1, 4000),
        "uncacheable": (1, 70),
    }
