"""The lesson store and the counters, on a real Redis."""

import random
from collections import Counter

import pytest

from keepwarm.accounting.counters import Change, Spent
from keepwarm.background import Routine
from keepwarm.sharing import redis_counters, redis_lessons, redis_link, trading
from keepwarm.sharing.lessons import News, StoreError
from keepwarm.sharing.redis_counters import RedisCounters
from keepwarm.sharing.redis_lessons import RedisLessons
from keepwarm.sharing.redis_link import RedisLink
from tests.support.redis import redis_running

NOW, LATER = 1_800_000_000.5, 1_800_050_000.0


@pytest.fixture
def server(tmp_path):
    with redis_running(tmp_path) as server:
        yield server


class Flaky(RedisLink):
    """Loses its next request, or its next answer."""

    loses = None

    def run(self, *arguments):
        loses, self.loses = self.loses, None
        answer = None if loses == "request" else super().run(*arguments)
        if loses:
            raise StoreError("lost")
        return answer


@pytest.fixture(autouse=True)
def only_trades_that_the_test_makes(monkeypatch):
    monkeypatch.setattr(Routine, "use", lambda *_, **__: False)


def counters(server):
    link = Flaky(server.url, "id")
    made = RedisCounters(link, b"key")
    made.link = link
    return made


def test_a_reader_goes_on_from_its_place_or_else_from_the_snapshot(server, monkeypatch):
    monkeypatch.setattr(redis_lessons, "OVERLAP", 4)
    store = RedisLessons(RedisLink(server.url, "id"))
    assert store.read(None) == News("", restart=True)
    cursors = [""]
    for n in range(1, 6):
        assert store.append(b"%d\xff" % n) == 2 * n
        news = store.read(cursors[-1])
        assert (news.batches, news.restart) == ([b"%d\xff" % n], False)
        cursors.append(news.cursor)
    store.compact(b"four", cursors[4])
    store.compact(b"three, late", cursors[3])
    assert store.read(cursors[2]) == News(cursors[5], [b"3\xff", b"4\xff", b"5\xff"])
    for lost in None, "", cursors[1]:
        assert store.read(lost) == News(cursors[5], [b"5\xff"], True, b"four")
    assert store.append(b"6") == 3


def test_a_cursor_is_no_place_in_another_log(server):
    store = RedisLessons(RedisLink(server.url, "id"))
    store.append(b"old")
    cursor = store.read(None).cursor
    store.discard()
    store.append(b"new")
    store.compact(b"of the old log", cursor)
    news = store.read(cursor)
    assert (news.batches, news.restart, news.snapshot) == ([b"new"], True, None)


def test_a_batch_that_a_frozen_redis_took_late_is_added_once(server, monkeypatch):
    monkeypatch.setattr(redis_link, "TIMEOUT", 0.2)
    store = RedisLessons(RedisLink(server.url, "id"))
    store.append(b"first")
    server.freeze()
    with pytest.raises(StoreError, match="no answer"):
        store.append(b"second")
    server.thaw()
    monkeypatch.undo()
    store.append(b"second")
    assert store.read(None).batches == [b"first", b"second"]


@pytest.mark.parametrize("seed", range(6))
def test_each_amount_counts_once_whatever_is_lost(server, monkeypatch, seed):
    monkeypatch.setattr(trading, "AT_ONCE", 3)
    rng, keys = random.Random(seed), [f"session:{n}" for n in range(40)]
    fleet, truth = [counters(server) for _ in range(3)], Counter()
    for _ in range(300):
        replica, key, amount = rng.choice(fleet), rng.choice(keys), rng.randrange(10**16)
        replica.link.loses = rng.choice([None, None, "request", "answer"])
        replica.add([Change(key, Spent(amount % 1000, amount), LATER)], NOW)
        truth.update({(key, "tokens"): amount % 1000, (key, "money"): amount})
        if rng.random() < 0.04:
            server.client().flushall()
        if rng.random() < 0.5:
            replica.link.loses = rng.choice([None, "request", "answer", "answer"])
            replica.trade()
        assert replica.read([key], NOW)[0].picodollars <= truth[key, "money"]
    for replica in fleet:
        replica.link.loses = None
    for replica in *fleet, *fleet, (newcomer := counters(server)):
        replica.trade()
    expected = [Spent(truth[key, "tokens"], truth[key, "money"]) for key in keys]
    assert all(replica.read(keys, NOW) == expected for replica in (*fleet, newcomer))


def test_a_redis_set_back_to_a_backup_is_brought_up_to_date(server):
    replica = counters(server)
    for tokens in 1, 10:
        replica.add([Change("day", Spent(tokens), LATER)], NOW)
        replica.trade()
        if tokens == 1:
            server.client().save()
    server.stop()
    server.start()
    replica.trade()
    (newcomer := counters(server)).trade()
    assert newcomer.read(["day"], NOW) == [Spent(11)]


def test_an_old_total_is_fetched_once_it_is_wanted_and_is_gone_once_it_expires(server):
    first, second = counters(server), counters(server)
    first.add([Change("old", Spent(7), LATER)], NOW)
    first.trade()
    first.add([Change(f"new {n}", Spent(1), LATER) for n in range(redis_counters.LATEST)], NOW)
    first.trade()
    second.trade()
    assert second.read(["old", "new 0"], NOW) == [Spent(7), Spent(1)]
    second.add([Change("old", Spent(2), LATER + 10)], LATER)
    for replica in second, first:
        assert replica.read(["old"], LATER) == [Spent(2)]


def test_refunds_and_absurd_amounts_are_counted(server):
    fleet = [counters(server) for _ in range(3)]
    for amount in -5, 50, -20:
        for replica in fleet[:2]:
            replica.add([Change("pings", Spent(0, amount), LATER)], NOW)
            replica.add([Change("huge", Spent(10**30), LATER)], NOW)
            replica.trade()
    fleet[2].trade()
    assert fleet[2].read(["pings", "huge"], NOW) == [Spent(0, 50), Spent(2**62 - 1)]


def test_a_refund_reaches_the_others_but_a_redis_that_forgets_opens_no_budget(server):
    spender, watcher = counters(server), counters(server)
    spender.add([Change("day", Spent(100), LATER)], NOW)
    assert watcher.read(["day"], NOW) == [Spent(100)]
    spender.add([Change("day", Spent(-40), LATER)], NOW)
    assert watcher.read(["day"], NOW) == [Spent(60)]
    server.client().flushall()
    assert counters(server).add([Change("day", Spent(1), LATER)], NOW) == [Spent(1)]
    assert watcher.read(["day"], NOW) == [Spent(60)]
