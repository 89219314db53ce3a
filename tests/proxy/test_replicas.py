"""Three `keepwarm serve` processes under load, on real Redis and PostgreSQL."""

import asyncio
import itertools
import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from keepwarm import Settings
from keepwarm.runtime import sharing
from keepwarm.runtime.archive import Archive
from keepwarm.sharing import redis_link
from keepwarm.sharing.redis_counters import RedisCounters
from tests.support import messages
from tests.support.calls import KEY, claude, user
from tests.support.postgres import postgres, postgres_cluster
from tests.support.redis import redis_running
from tests.support.servers import free_port, serving

__all__ = ["postgres", "postgres_cluster"]

TOKENS = 2000 + 3 + 5  # in each reply's usage
NUMBERS = itertools.count()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


class Load:
    """Two callers for each replica. Every call has a session of its own, to find its row by."""

    def __init__(self, client, replicas):
        self._client = client
        self.answered, self.failed, self._going = [], [], True
        self._tasks = [asyncio.create_task(self._keep_calling(each)) for each in replicas * 2]

    async def call(self, replica, words="Hello"):
        made = SimpleNamespace(replica=replica, session=f"call-{next(NUMBERS)}")
        url, headers = f"{replica.url}/anthropic/v1/messages", {"x-keepwarm-session": made.session}
        try:
            async with self._client.post(url, json=claude(user(words)), headers=headers) as reply:
                reply.raise_for_status()
                await reply.json()
            self.answered.append(made)
        except aiohttp.ClientError:
            self.failed.append(made)
        return made

    async def _keep_calling(self, replica):
        while self._going and replica.poll() is None:
            await self.call(replica)
            await asyncio.sleep(0.05)

    async def more(self, calls=30):
        target = len(self.answered) + calls
        await until(lambda: len(self.answered) >= target)

    async def stop(self):
        self._going = False
        await asyncio.gather(*self._tasks)


def start_replica(stack, folder, settings):
    folder.mkdir()
    (folder / "keepwarm.toml").write_text(settings)
    port = free_port()
    command = [sys.executable, "-m", "keepwarm", "serve", "--port", port]
    variables = {"KEEPWARM_CONFIG": str(folder / "keepwarm.toml"), "KEEPWARM_HOME": str(folder)}
    return stack.enter_context(serving(command, port, folder, **variables))


async def test_redis_restarts_and_a_killed_replica_harm_no_other_call(rig, postgres, tmp_path):
    import psycopg

    release, held = asyncio.Event(), []

    async def answer(request):
        if b"HOLD" in rig.seen.pop().body:
            held.append(request)
            await release.wait()
        return web.Response(body=messages.whole(2000, "Hello.", 5), content_type="application/json")

    def rows():
        with psycopg.connect(postgres.url) as ledger:
            return Counter(name for (name,) in ledger.execute("SELECT session FROM keepwarm_calls"))

    def counted():
        archive = Archive(Settings(shared_state=redis.url, secret="dummy"), tmp_path)
        counters, now = RedisCounters(archive.link, archive.key), time.time()
        days = [f"day:{int(now // 86_400) - back}" for back in (0, 1)]
        return sum(spent.tokens for spent in counters.read(days, now))

    def all_say(words):
        return lambda: all(words in replica.log.read_text() for replica in three)

    rig.answer = answer
    with ExitStack() as stack:
        redis = stack.enter_context(redis_running(tmp_path, password="dummy-PASSWORD"))
        settings = f"""
            ledger = {json.dumps(postgres.url)}
            shared_state = {json.dumps(redis.url)}
            secret = "dummy"
            budgets.day_tokens = 1_000_000_000
            providers.anthropic.base_url = {json.dumps(rig.upstream)}
        """
        with ThreadPoolExecutor() as pool:
            three = [*pool.map(lambda n: start_replica(stack, tmp_path / n, settings), "abc")]
        async with aiohttp.ClientSession(headers=KEY) as client:
            load = Load(client, three)
            await load.more()
            await until(counted)
            redis.stop()
            await until(all_say("Cannot share state"))
            await load.more()
            redis.start()
            await until(all_say("is back"))
            redis.freeze()
            await until(all_say("no answer"))
            redis.thaw()
            await load.more()
            await load.stop()
            assert not load.failed
            expected = Counter(call.session for call in load.answered)
            await until(lambda: counted() == TOKENS * len(expected))
            await until(lambda: rows() == expected)

            load = Load(client, three[1:])
            open_calls = [asyncio.create_task(load.call(replica, "HOLD")) for replica in three]
            await until(lambda: len(held) == 3)
            three[0].kill()
            lost = await open_calls[0]
            await load.more()
            release.set()
            await asyncio.gather(load.stop(), *open_calls)
        assert load.failed == [lost]
        expected.update(call.session for call in load.answered)
        # The call that was open in the killed replica stays in the budget, at its estimate.
        await until(lambda: 0 < counted() - TOKENS * len(expected) < 2 * TOKENS)
    assert rows() == expected
    assert set(expected.values()) == {1}
    assert not any("PASSWORD" in replica.log.read_text() for replica in three)


async def test_the_first_calls_wait_for_a_frozen_redis_is_not_on_the_loop(
    rig, tmp_path, monkeypatch
):
    monkeypatch.setattr(sharing, "START_WAIT", 60)
    monkeypatch.setattr(redis_link, "TIMEOUT", 60)
    with redis_running(tmp_path) as redis:
        redis.freeze()
        await rig.start(shared_state=redis.url, secret="dummy")
        calls = [asyncio.create_task(rig.fetch(json=claude(), headers=KEY)) for _ in range(3)]
        await rig.until(lambda: rig.proxy.runtime.engine.exchange._routine.is_awake)
        assert (await rig.fetch("/healthz", "GET")).status == 200
        assert not any(call.done() for call in calls)
        redis.thaw()
        assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 3
