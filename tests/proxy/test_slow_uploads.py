"""An upload that stalls holds up no other call, fills no memory, and can still be finished."""

import asyncio
import gzip
import json
import random
import tempfile
import tracemalloc
from contextlib import closing

import pytest
from aiohttp import web
from yarl import URL

from keepwarm.proxy.room import Allowance, Claim, Room, Upload
from tests.support.calls import claude, user

MB = 2**20
LARGE = json.dumps(claude(user(random.Random(0).randbytes(2 * MB + 9999).hex()))).encode()
SETTINGS = {"proxy": {"max_body_mb": 5}, "prompt_cache": "off"}


def framed(framing):
    body = gzip.compress(LARGE, 1) if framing == "gzip" else LARGE
    head = b"POST /anthropic/v1/messages HTTP/1.1\r\nhost: localhost\r\n"
    head += b"content-encoding: gzip\r\n" * (framing == "gzip")
    if framing == "chunked":
        return head + b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    return head + b"content-length: %d\r\n\r\n%s" % (len(body), body)


@pytest.mark.parametrize("framing", ["declared", "chunked", "gzip"])
async def test_stalled_uploads(rig, framing):
    await rig.start(**SETTINGS)
    request, stalled = memoryview(framed(framing)), []
    tracemalloc.start()
    try:
        async with asyncio.timeout(60):
            for _ in range(16):
                reader, writer = await asyncio.open_connection("127.0.0.1", URL(rig.url).port)
                stalled.append((reader, writer))
                for at in range(0, len(request) - 20, 2**16):
                    writer.write(request[:-20][at : at + 2**16])
                    await writer.drain()
            await asyncio.sleep(0.5)
            assert tracemalloc.get_traced_memory()[0] < 16 * len(request) / 2
            tracemalloc.stop()
            assert (await rig.fetch(data=LARGE)).status == 200
            writer.write(request[-20:])
            assert b" 200 " in await reader.readline()
    finally:
        tracemalloc.stop()
        for _, writer in stalled:
            writer.close()
    body = rig.seen[-1].body
    assert (gzip.decompress(body) if framing == "gzip" else body) == LARGE
    await rig.until(lambda: rig.proxy._relay._room.uploads.free == 5 * MB)


async def fill_the_room(rig, monkeypatch, slow, **settings):
    """With four calls whose replies never end."""
    monkeypatch.setattr("keepwarm.proxy.room.PATIENCE_SECONDS", 0.05)
    accept = rig.answer

    async def answer(request):
        if "x-slow" not in request.headers:
            return await accept(request)
        if slow == "reply":
            await web.StreamResponse().prepare(request)
        return await asyncio.Event().wait()

    rig.answer = answer
    await rig.start(proxy={"max_body_mb": 5}, **settings)
    calls = [asyncio.create_task(rig.fetch(data=LARGE, headers={"x-slow": "1"})) for _ in range(4)]
    await rig.until(lambda: len(rig.seen) == 4)
    return calls


@pytest.mark.parametrize("slow", ["provider", "reply"])
async def test_behind_slow_calls_large_ones_go_as_they_came(rig, monkeypatch, slow):
    stuck = await fill_the_room(rig, monkeypatch, slow)
    zipped = {"content-encoding": "gzip"}
    bomb = gzip.compress(b" " * 4 * MB + b"{}")
    sent = [(LARGE, {}), (LARGE, {}), (gzip.compress(LARGE, 1), zipped), (bomb, zipped)]
    async with asyncio.timeout(30):
        replies = await asyncio.gather(*(rig.fetch(data=b, headers=h) for b, h in sent))
    assert [reply.status for reply in replies] == [200] * 4
    arrived = [(seen.body, "content-encoding" in seen.headers) for seen in rig.seen[4:]]
    assert sorted(arrived) == sorted((body, bool(headers)) for body, headers in sent)
    await rig.recorded(4)
    assert all(record.cost > 0 for record in rig.records)
    await rig.until(lambda: rig.proxy._relay._room.uploads.free == 5 * MB)
    for call in stuck:
        call.cancel()


async def test_a_call_that_may_need_an_edit_to_its_history_waits_for_room(rig, monkeypatch):
    first, *stuck = await fill_the_room(rig, monkeypatch, "provider", stabilize=True)
    waiting = asyncio.create_task(rig.fetch(data=LARGE))
    await rig.until(lambda: rig.proxy._relay._room.queue)
    await asyncio.sleep(0.3)
    assert len(rig.seen) == 4
    first.cancel()
    assert (await asyncio.wait_for(waiting, 30)).status == 200
    for call in stuck:
        call.cancel()


async def test_what_overflows_to_disk_is_unreadable_there(monkeypatch, tmp_path):
    file, chunk = tmp_path / "overflow", b"private " * 2**15
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: file.open("w+b"))
    with closing(Upload(Allowance(0))) as upload:
        for each in chunk, chunk, b"end":
            await upload.add(each)
        stored = file.read_bytes()
        assert await upload.whole() == chunk * 2 + b"end"
    assert len(stored) == 2 * len(chunk)
    assert b"private" not in stored
    assert stored[: len(chunk)] != stored[len(chunk) :]


async def test_a_body_that_does_not_fit_holds_up_none_that_does():
    room = Room(10)
    first, big, small = Claim(room), Claim(room), Claim(room)
    await first.take(6)
    waiting = asyncio.create_task(big.take(5))
    await asyncio.sleep(0)
    await asyncio.wait_for(small.take(4), 5)
    assert not waiting.done()
    first.keep(0)
    await asyncio.wait_for(waiting, 5)
