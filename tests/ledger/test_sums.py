"""The hourly sums, and every view that reads them, against plain arithmetic on the calls."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from sqlalchemy import delete, func, select, update

from keepwarm.formats.reply import Usage
from keepwarm.ledger import schema, views
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.imports import RevisableLedger, revised
from keepwarm.ledger.location import PostgresUrl
from keepwarm.ledger.rows import to_row
from keepwarm.ledger.schema import calls, sums
from keepwarm.ledger.totals import Selection, summarize, whole_sum
from keepwarm.ledger.views import Timeline
from tests.ledger.records import NOON, record

MOMENTS = [NOON + after for after in (-86_400, -3600, -1, 0, 0.5, 1800, 3599.9, 3600, 9000, 43_200)]


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "ledger.db"
    return PostgresUrl(request.getfixturevalue("postgres").url)


def mixed(count, seed=0, **fixed):
    chance = random.Random(seed)

    def one():
        used = Usage(uncached=chance.randrange(999), cache_read=chance.randrange(9999), output=7)
        choices = {
            "at": MOMENTS,
            "kind": ["call", "call", "ping"],
            "session": "abcdefg",
            "conversation": [f"c{number}" for number in range(count // 4)],
            "tenant": [None, "", "acme"],
            "label": [None, "search"],
            "site": [None, "shop/search.py:41"],
            "projected": [None, Usage(cache_read=5000)],
            "modelled": [None, Usage(cache_read=4000)],
            "model": ["claude-sonnet-4-6", "gpt-5", "unpriced"],
            "simulated": [False, False, True],
            "usage": [used, used, used, None],
        }
        return record(**{name: chance.choice(among) for name, among in choices.items()} | fixed)

    return [one() for _ in range(count)]


def insert(place, records):
    Ledger.at(place).insert([to_row(each) for each in records], pytest.fail)


def change(place, statement):
    with Ledger.at(place)._connect() as connection:
        connection.execute(statement)
        connection.commit()


def assert_exact(place):
    def added(table, size):
        keys = [table.c[name] for name in schema.SUM_KEYS]
        query = select(*keys, size, *(whole_sum(table.c[name]) for name in schema.SUMMED))
        return set(map(tuple, Ledger.at(place).fetch(query.group_by(*keys))))

    assert added(sums, whole_sum(sums.c["size"])) == added(calls, func.count())


def test_sums_follow_repeats_recounts_and_deletion(place):
    records = mixed(150)
    insert(place, records[:100])
    insert(place, records)
    assert_exact(place)
    seen = [views.version(place)]
    longer = [record(id=each.id, usage=Usage(output=900)) for each in records[:30]]
    ledger = RevisableLedger(place)
    stored = ledger.columns([each.id for each in longer])
    ledger.revise([revised(stored[each.id], to_row(each), counts_only=True) for each in longer])
    assert_exact(place)
    seen.append(views.version(place))
    for statement in (
        delete(calls).where(calls.c.at < NOON + 1),
        delete(calls).where(calls.c.tenant == "acme"),
    ):
        change(place, statement)
        assert_exact(place)
        seen.append(views.version(place))
    change(place, update(calls).values(session="renamed"))
    assert_exact(place)
    insert(place, [record()])
    assert len({*seen, views.version(place)}) == 5
    change(place, delete(calls))
    assert not Ledger.at(place).fetch(select(sums))


def test_replicas_that_write_and_delete_at_once_keep_the_sums_exact(postgres):
    place = PostgresUrl(postgres.url)
    insert(place, [record()])
    batches = [mixed(30, seed, at=NOON, session="one") for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(insert, place, batch) for batch in batches * 2]
        while not jobs[-1].done():
            change(place, delete(calls).where(calls.c.tenant == "acme"))
        for job in jobs:
            job.result()
    assert_exact(place)
    change(place, delete(calls))
    assert not Ledger.at(place).fetch(select(sums))


def test_a_writer_does_not_wait_for_a_sum_that_another_holds(postgres):
    place = PostgresUrl(postgres.url)
    insert(place, [record()])
    with Ledger.at(place)._connect() as slow:
        slow.execute(calls.insert(), schema.to_columns(to_row(record())))
        insert(place, [record()])
        slow.commit()
    assert len(Ledger.at(place).fetch(select(sums))) == 2
    assert summarize([place], Selection(), by="day").totals.calls == 3
    change(place, delete(calls))
    assert not Ledger.at(place).fetch(select(sums))


def test_any_period_gives_the_figures_of_its_calls(place):
    records, chance = mixed(200), random.Random(1)
    insert(place, records)
    last = {}
    for turn in sorted((r for r in records if r.kind == "call"), key=lambda r: r.at):
        last[turn.conversation] = turn.at
    for _ in range(40 if not isinstance(place, PostgresUrl) else 15):
        since, until = sorted(chance.sample(MOMENTS, 2))
        since, until = chance.choice([(since, until), (since, until), (since, None), (None, until)])
        tenant = chance.choice([None, None, "acme"])
        selection = Selection(since=since, until=until, tenant=tenant)
        chosen = [
            r
            for r in records
            if (since or 0) <= r.at < (until or 1e10) and tenant in (None, r.tenant)
        ]
        assert views.count_rows(place, selection) == len(chosen)
        real = [r for r in chosen if not r.simulated] or chosen
        found = summarize([place], selection, by="hour")
        assert (found.totals.cost or 0) == sum((r.cost or 0 for r in real), Decimal(0))
        hours = Counter(r.at // 3600 for r in real)
        assert [t.calls + t.pings for _, t in found.groups] == [hours[h] for h in sorted(hours)]
        wasted = [r for r in real if r.kind == "ping" and r.at > last.get(r.conversation, 1e10)]
        assert found.totals.wasted_pings == len(wasted)


def test_the_dearest_sessions_are_the_first_of_them_all(place, tmp_path):
    other = tmp_path / "other.db"
    insert(place, mixed(100))
    insert(other, mixed(100, seed=1))
    every, few = (
        summarize([place, other], Selection(since=NOON - 1), by="session", limit=limit)
        for limit in (None, 2)
    )
    for whole, part in ((every, few), (every.simulation, few.simulation)):
        assert (part.totals, part.group_count) == (whole.totals, 7)
        assert part.groups == whole.groups[:2]


def test_steps_are_named_by_their_start(place):
    insert(place, [record(at=NOON + after) for after in (0, 3599, 43_200)])
    names = {
        step: [name for name, _ in summarize([place], Selection(), by=step).groups]
        for step in ("hour", "day")
    }
    assert names["hour"] == ["2026-12-31T12:00Z", "2027-01-01T00:00Z"]
    assert names["day"] == ["2026-12-31", "2027-01-01"]


def test_calls_come_in_order_and_once_across_pages(place, monkeypatch):
    monkeypatch.setattr(views, "_PAGE", 7)  # fewer than share a moment
    records = sorted(mixed(100), key=lambda r: (r.at, r.id))
    insert(place, records)
    found = views.each_call(place, Selection(since=NOON))
    assert [(c.id, c.cost) for c in found] == [(r.id, r.cost) for r in records if r.at >= NOON]


def test_a_stretch_of_a_session_is_numbered_as_the_whole_is(place):
    records = sorted(mixed(100), key=lambda r: (r.at, r.id))
    insert(place, records)
    ours = [r.id for r in records if r.session == "a" and not r.simulated]
    timeline = Timeline(Ledger(place), Selection(session="a"), simulated=False, misses_only=False)
    found = [each.call for each in timeline.stretch(3, 5)]
    assert [call.id for call in found] == ours[2:7]
    assert [timeline.number_of(call) for call in found] == [3, 4, 5, 6, 7]
    assert timeline.count() == len(ours)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("together", [False, True])
def test_the_halves_of_a_background_call_make_one_row_in_any_order(place, order, together):
    first = record(id="one", usage=None, tenant="acme", flags=("background", "pending"))
    second = record(id="one", at=NOON + 7200, tenant="poller", flags=("background",))
    rows = [to_row((first, second, second)[at]) for at in order]
    for some in [rows] if together else [[row] for row in rows]:
        Ledger(place).insert(some, pytest.fail)
    for by, name in ("tenant", "acme"), ("hour", "2026-12-31T12:00Z"):
        [(found, totals)] = summarize([place], Selection(), by=by).groups
        assert (found, totals.calls, totals.pending, totals.cost) == (name, 1, 0, second.cost)
