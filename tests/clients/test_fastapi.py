"""Hints in a real FastAPI application, which runs sync code in a pool of threads."""

import asyncio
from functools import partial
from typing import Annotated

import httpx
import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse

import keepwarm
from tests.clients.sdks import KINDS, either_way

SYNC, ASYNC = KINDS["Anthropic"], KINDS["AsyncAnthropic"]
TENANTS = ["a", "b", "c"]


def application(client, async_client):
    """Each call names, as its session, the tenant that it ought to be billed to."""
    app = FastAPI()

    def talk(name, client=client):
        for _ in range(2):
            with SYNC.send(client, True, {"x-keepwarm-session": name}) as stream:
                for event in stream:
                    yield f"{event.type}\n"

    async def async_talk(name):
        for _ in range(2):
            call = ASYNC.send(async_client, True, {"x-keepwarm-session": name})
            async with await asyncio.create_task(call) as stream:  # as agent frameworks do
                async for event in stream:
                    yield f"{event.type}\n"

    def generator(name):
        with keepwarm.hints(tenant=name):
            yield from talk(name)

    async def async_generator(name):
        with keepwarm.hints(tenant=name):
            async for line in async_talk(name):
                yield line

    def dependency(name: str):
        with keepwarm.hints(tenant=name):
            list(talk(name))
            yield keepwarm.wrap(client, tenant=name)
            list(talk(name))

    async def async_dependency(name: str):
        with keepwarm.hints(tenant=name):
            yield

    bodies = {
        "generator": generator,
        "async-generator": async_generator,
        "decorated-generator": lambda name: keepwarm.hints(tenant=name)(talk)(name),
        "decorated-async-generator": lambda name: keepwarm.hints(tenant=name)(async_talk)(name),
    }

    @app.get("/dependency")
    def with_dependency(name: str, wrapped: Annotated[object, Depends(dependency)]):
        return StreamingResponse(talk(name, wrapped))

    @app.get("/async-dependency", dependencies=[Depends(async_dependency)])
    async def with_async_dependency(name: str):
        return StreamingResponse(async_talk(name))

    @app.get("/async-dependency-of-sync-code", dependencies=[Depends(async_dependency)])
    def sync_with_async_dependency(name: str):
        return StreamingResponse(talk(name))

    @app.get("/decorated-endpoint")
    @keepwarm.hints(tenant="house")
    async def decorated_endpoint():
        return [line async for line in async_talk("house")]

    @app.get("/no-hints")
    def no_hints():
        return StreamingResponse(talk("None"))

    @app.get("/{body}")
    def stream(body: str, name: str):
        return StreamingResponse(bodies[body](name))

    return app


@either_way
@pytest.mark.parametrize(
    ("path", "calls"),
    [
        ("generator", 2),
        ("async-generator", 2),
        ("decorated-generator", 2),
        ("decorated-async-generator", 2),
        ("decorated-endpoint", 2),
        ("dependency", 6),
        ("async-dependency", 2),
        ("async-dependency-of-sync-code", 2),
    ],
)
async def test_overlapping_requests_are_each_billed_to_their_tenant(path, calls, connect, records):
    transport = httpx.ASGITransport(application(connect(SYNC), connect(ASYNC)))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as browser:
        get = partial(browser.get, f"/{path}")
        replies = await asyncio.gather(
            *(get(params={"name": name}) for name in TENANTS), browser.get("/no-hints")
        )
        replies += [await get(params={"name": "last"}), await browser.get("/no-hints")]
    assert [reply.text.count("message_stop") for reply in replies] == [2] * len(replies)
    records.wait_for((len(TENANTS) + 1) * calls + 4)
    assert [str(record.tenant) for record in records] == [record.session for record in records]
