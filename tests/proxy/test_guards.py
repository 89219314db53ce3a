"""What the proxy refuses, and what it keeps to itself."""

import asyncio
import gzip
import io
import json
import logging
import tracemalloc

import pytest
from aiohttp import web

from keepwarm import ConfigError, Settings
from keepwarm.access import Access
from keepwarm.proxy import Proxy
from tests.support.calls import claude, user

BODY = json.dumps(claude(user("Hello"))).encode()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_an_address_beyond_loopback_needs_a_token(host):
    with pytest.raises(ConfigError, match="KEEPWARM_PROXY__TOKEN"):
        Proxy(Settings(), host=host)


@pytest.mark.parametrize(
    ("bind", "headers", "status"),
    [
        ("127.0.0.1", {"host": "LOCALHOST:80"}, None),
        ("::1", {"host": "[::1]:80"}, None),
        ("127.0.0.1", {"host": "ours.example:80"}, None),
        ("127.0.0.1", {"host": "localhost.example"}, 403),
        ("127.0.0.1", {"host": "other.example:80@localhost"}, 403),
        ("127.0.0.1", {"host": "192.0.2.1"}, 403),
        ("0.0.0.0", {"host": "192.0.2.1:80"}, None),
        ("0.0.0.0", {"host": "other.example"}, 403),
        ("", {"host": ""}, 403),
        ("127.0.0.1", {"origin": "http://localhost:80"}, None),
        ("127.0.0.1", {"origin": "https://page.example"}, None),
        ("127.0.0.1", {"origin": "http://localhost:3000"}, 403),
        ("127.0.0.1", {"origin": "null"}, 403),
        ("127.0.0.1", {"sec-fetch-site": "cross-site"}, 403),
        ("127.0.0.1", {"x-keepwarm-token": "é\udc80"}, 401),
    ],
)
def test_access_rules(bind, headers, status):
    access = Access(bind, token="t", hosts=["ours.example"], origins=["https://page.example/"])
    denial = access.denial({"host": "localhost:80", "x-keepwarm-token": "t"} | headers)
    assert (denial and denial.status) == status


@pytest.mark.parametrize("headers", [{"host": "other.example"}, {"origin": "http://other.example"}])
async def test_foreign_pages_are_refused(rig, headers):
    await rig.start()
    assert (await rig.fetch(data=BODY, headers=headers)).status == 403
    assert (await rig.fetch("/metrics", "GET", headers=headers)).status == 403
    assert not rig.seen


@pytest.mark.parametrize("path", ["/anthropic/v1/messages", "/anthropic/v1/files"])
async def test_the_token_is_apart_from_the_key_and_stays_here(rig, path):
    await rig.start(proxy={"token": "door-word"})
    key = {"authorization": "Bearer dummy"}
    assert (await rig.fetch(path, data=BODY, headers=key)).status == 401
    assert (await rig.fetch("/metrics", "GET")).status == 401
    assert (await rig.fetch("/healthz", "GET")).status == 200
    await rig.fetch(path, data=BODY, headers=key | {"X-Keepwarm-Token": "door-word"})
    (seen,) = rig.seen
    assert seen.headers["authorization"] == "Bearer dummy"
    assert "door-word" not in repr(seen) + repr(rig.proxy.runtime.settings)


@pytest.mark.parametrize(
    "rest",
    ["/..", "/../x", "/a/%2e%2E/x", "/a%2f..%2fx", "/%252e%252e/x", "/..;/x", "/..%5cx", "/..#"],
)
async def test_a_path_cannot_climb(rig, rest):
    await rig.start()
    reply = await rig.raw(f"GET /openai{rest} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    assert (reply[9:12], rig.seen) == (b"400", [])


async def test_no_target_or_redirect_reaches_another_server(rig):
    other = (await rig.listen()).removeprefix("http://")

    async def answer(request):
        return web.Response(status=307, headers={"location": f"http://{other}/"})

    rig.answer = answer
    await rig.start()
    for start, status in {
        f"GET /anthropic//{other}/": b"307",
        f"GET /anthropic/@{other}/": b"307",
        f"GET /anthropic/%2f%2f{other}/": b"307",
        f"GET /anthropic@{other}/": b"404",
        f"GET //{other}/anthropic": b"404",
        f"GET http://{other}/anthropic/": b"404",
        f"CONNECT {other}": b"404",
    }.items():
        reply = await rig.raw(f"{start} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert reply[9:12] == status, start
    assert [f"http://{seen.headers['host']}" for seen in rig.seen] == [rig.upstream] * 3


async def test_a_body_past_the_limit_is_refused_before_it_is_held(rig):
    async def endless():
        for _ in range(40):
            yield bytes(2**16)

    await rig.start(proxy={"max_body_mb": 1})
    head = b"POST /anthropic/v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999"
    assert (await rig.raw(head + b"\r\n\r\n"))[9:12] == b"413"
    assert (await rig.fetch(data=endless())).status == 413
    bomb = gzip.compress(bytes(2**24)) * 32
    tracemalloc.start()
    reply = await rig.fetch(data=bomb, headers={"content-encoding": "gzip"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (reply.status, b"proxy.max_body_mb" in reply.data, rig.seen) == (413, True, [])
    assert peak < 2**24


@pytest.mark.parametrize("shape", ["%s", '{"messages":[{"role":"user","content":%s}]}', '{"a":%s}'])
async def test_absurd_nesting_is_refused_and_mere_bad_json_is_not(rig, shape):
    await rig.start()
    reply = await rig.fetch(data=(shape % ("[" * 200_000 + "]" * 200_000)).encode())
    assert (reply.status, b"nested" in reply.data, rig.seen) == (400, True, [])
    assert (await rig.fetch(data=(shape % "oops").encode())).status == 200


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("/v1/messages", {"type": "error", "error": {"type": "api_error"}}),
        (
            "/v1/responses",
            {"error": {"type": "api_error", "param": None, "code": "upstream_failed"}},
        ),
        ("/v1beta/models/m:generateContent", {"error": {"code": 502, "status": "UNAVAILABLE"}}),
        ("/model/m/converse", {}),
    ],
)
async def test_our_errors_have_the_dialects_shape_and_no_key(rig, caplog, path, shape):
    async def answer(request):
        request.transport.write(f"{request.raw_path} is no HTTP\r\n\r\n".encode())
        request.transport.close()
        return web.Response()

    caplog.set_level(logging.DEBUG, "keepwarm")
    rig.answer = answer
    await rig.start()
    reply = await rig.fetch(f"/anthropic{path}?key=sesame", data=BODY)
    await rig.raw(b"GET / HTTP/1.1\r\nx-api-key sesame\x00\r\n\r\n")
    await rig.proxy.stop()
    error = json.loads(reply.data)
    assert error.get("error", error).pop("message").startswith("keepwarm: No reply from anthropic")
    assert (reply.status, error) == (502, shape)
    assert "upstream_failed" in caplog.text
    assert "sesame" not in caplog.text + reply.data.decode()
    assert (await rig.recorded()).status is None


async def test_millions_of_values_are_metered_without_being_read(rig):
    await rig.start()
    body = b'{"messages":[' + b"0," * 2_000_000 + b"0]}"
    await rig.fetch(data=body)
    record = await rig.recorded()
    assert (rig.seen[0].body == body, record.flags, record.usage.output) == (True, ("unread",), 5)


@pytest.mark.parametrize("framing", ["declared", "chunked", "gzip"])
async def test_large_bodies_wait_for_room_and_small_ones_do_not(rig, framing):
    accept, gate = rig.answer, asyncio.Event()
    large = b" " * (3 * 2**20 - len(BODY)) + BODY

    async def answer(request):
        if "x-large" in request.headers:
            await gate.wait()
        return await accept(request)

    async def chunks():
        yield large

    def call():
        data = {"declared": io.BytesIO(large), "chunked": chunks(), "gzip": gzip.compress(large)}
        coding = {"content-encoding": "gzip"} if framing == "gzip" else {}
        return asyncio.create_task(rig.fetch(data=data[framing], headers={"x-large": "1"} | coding))

    rig.answer = answer
    await rig.start(proxy={"max_body_mb": 3})
    first = [call() for _ in range(4)]
    await rig.until(lambda: len(rig.seen) == 4)
    leaving, *later = [call() for _ in range(3)]
    await asyncio.sleep(0.2)
    assert ((await rig.fetch(data=BODY)).status, len(rig.seen)) == (200, 5)
    leaving.cancel()
    first.pop().cancel()
    await rig.until(lambda: len(rig.seen) >= 6)
    gate.set()
    replies = await asyncio.wait_for(asyncio.gather(*first, *later), 10)
    assert [reply.status for reply in replies] == [200] * 5
    await rig.until(lambda: rig.proxy._relay._room.free == 4 * 3 * 2**20)


async def test_a_key_in_a_gateways_path_is_not_shown(rig, caplog):
    async def answer(request):
        request.transport.close()
        return web.Response()

    rig.answer = answer
    await rig.start(providers={"office": {"base_url": f"{rig.upstream}/sesame"}})
    reply = await rig.fetch("/office/v1/messages", data=BODY)
    await rig.proxy.stop()
    assert f"office at {rig.upstream}:" in caplog.text
    assert "sesame" not in caplog.text + reply.data.decode()
