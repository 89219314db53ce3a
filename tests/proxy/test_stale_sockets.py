"""A call goes out a second time only where a reused socket closed at once, with no reply."""

import asyncio
import json
import socket
import struct

import pytest

from keepwarm.proxy import upstream
from tests.support.calls import claude, user

BODY = json.dumps(claude(user("Hello"))).encode()
REQUESTS = {
    "model call": {"data": BODY},
    "passed through": {"path": "/anthropic/v1/messages/count_tokens", "data": BODY},
    "no body": {"path": "/anthropic/v1/models", "method": "GET"},
}


@pytest.fixture(autouse=True)
def a_busy_machine_is_no_slow_provider(monkeypatch):
    monkeypatch.setattr(upstream, "ROUND_TRIP", 60)


def hang_up(request, reset=False):
    if reset:
        connection = request.transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.transport.abort()


async def leave_idle_sockets(rig, count):
    """From here on, the upstream drops each of them when it is used again."""
    accept, idle, together = rig.answer, [], asyncio.Barrier(count)

    async def answer(request):
        if request.transport in idle:
            await rig.drop(request)
        elif len(idle) < count:
            idle.append(request.transport)
            await together.wait()
        return await accept(request)

    rig.answer = answer
    await rig.start()
    await asyncio.gather(*(rig.fetch(**REQUESTS["no body"]) for _ in range(count)))
    rig.seen.clear()


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("kind", REQUESTS)
async def test_the_second_try_is_on_a_fresh_socket(rig, kind, reset):
    async def drop(request):
        hang_up(request, reset)

    rig.drop = drop
    await leave_idle_sockets(rig, 3)
    assert (await rig.fetch(**REQUESTS[kind])).status == 200
    first, second = rig.seen
    assert first.body == second.body
    await rig.proxy.stop()
    assert [record.status for record in rig.records] == [200] * (kind == "model call")


async def test_a_streamed_body_never_meets_an_idle_socket(rig):
    async def drop(request):
        hang_up(request)

    async def chunks():
        yield b"first, "
        yield b"second"

    rig.drop = drop
    await leave_idle_sockets(rig, 1)
    assert (await rig.fetch("/anthropic/v1/files", data=chunks())).status == 200
    assert [seen.body for seen in rig.seen] == [b"first, second"]


@pytest.mark.parametrize("reset", [False, True])
async def test_a_reply_that_began_is_not_asked_for_again(rig, reset):
    async def drop(request):
        request.transport.write(b"HTT")
        await asyncio.sleep(0.1)
        hang_up(request, reset)

    rig.drop = drop
    await leave_idle_sockets(rig, 1)
    assert ((await rig.fetch(data=BODY)).status, len(rig.seen)) == (502, 1)


@pytest.mark.parametrize("kind", REQUESTS)
async def test_a_request_that_the_provider_held_is_not_sent_again(rig, monkeypatch, kind):
    async def drop(request):
        await asyncio.sleep(2 * upstream.ROUND_TRIP)
        hang_up(request)

    monkeypatch.setattr(upstream, "ROUND_TRIP", 0.02)
    rig.drop = drop
    await leave_idle_sockets(rig, 1)
    assert ((await rig.fetch(**REQUESTS[kind])).status, len(rig.seen)) == (502, 1)
    await rig.proxy.stop()
    assert [record.status for record in rig.records] == [None] * (kind == "model call")


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize(("idle", "tries"), [(0, 1), (2, 2)])
async def test_a_fresh_sockets_failure_is_final(rig, kind, idle, tries):
    await (leave_idle_sockets(rig, idle) if idle else rig.start())

    async def answer(request):
        hang_up(request)
        await asyncio.Event().wait()

    rig.answer = answer
    assert ((await rig.fetch(**REQUESTS[kind])).status, len(rig.seen)) == (502, tries)
