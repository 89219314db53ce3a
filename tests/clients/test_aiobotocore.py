"""aiobotocore's Bedrock client. It needs a botocore of its own, so CI installs it apart."""

import json

import pytest

import keepwarm
from keepwarm.clients import ambient
from tests.clients.test_upkeep import hurried  # noqa: F401
from tests.clients.upstream import AWS_KEY, AWS_SECRET

sessions = pytest.importorskip("aiobotocore.session")

MODEL, RULES = "us.anthropic.claude-sonnet-4-6", "Follow the rules on refunds and seats. " * 700
CONVERSE = {
    "system": [{"text": RULES}],
    "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
}
INVOKE = {"system": RULES, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
async def client(upstream, way, request):
    settings = keepwarm.Settings(ledger="off", keep_alive="pings" in request.node.name)
    keys = {"aws_access_key_id": AWS_KEY, "aws_secret_access_key": AWS_SECRET}
    create = sessions.get_session().create_client
    async with create("bedrock-runtime", "us-east-1", endpoint_url=upstream.url, **keys) as client:
        if way == "instrument":
            keepwarm.instrument(settings=settings)
        yield keepwarm.wrap(client, settings=settings) if way == "wrap" else client


@pytest.mark.parametrize("way", ["wrap", "instrument"], indirect=True)
async def test_every_kind_of_call_is_cached_signed_and_recorded_once(client, upstream, records):
    await client.converse(modelId=MODEL, **CONVERSE)
    reply = await client.converse_stream(modelId=MODEL, **CONVERSE)
    assert "metadata" in [event async for event in reply["stream"]][-1]
    body = json.dumps(INVOKE | {"anthropic_version": "bedrock-2023-05-31"})
    reply = await client.invoke_model(modelId=MODEL, body=body)
    assert json.loads(await reply["body"].read())["content"]
    reply = await client.invoke_model_with_response_stream(modelId=MODEL, body=body)
    assert [event async for event in reply["body"]]
    assert [(seen.edited, seen.signature_ok) for seen in upstream.seen] == [(True, True)] * 4
    billed = [(bill.cache_read, bill.output, False) for bill in upstream.simulator.bills]
    assert [(r.usage.cache_read, r.usage.output, r.partial) for r in records] == billed
    assert all(record.site.startswith("tests/clients/test_aiobotocore.py:") for record in records)


async def test_a_rejected_edit_is_withdrawn(client, upstream, records):
    upstream.refuse = lambda seen: 400 if seen.edited else None
    await client.converse(modelId=MODEL, **CONVERSE)
    assert [seen.edited for seen in upstream.seen] == [True, False]
    assert [record.status for record in records] == [200]


@pytest.mark.parametrize("way", ["instrument"], indirect=True)
async def test_pings_are_signed(client, upstream, records, hurried):  # noqa: F811
    await client.converse(modelId=MODEL, **CONVERSE)
    await hurried(ambient.current.runtime, records)
    assert [(r.kind, r.status) for r in records] == [("call", 200), ("ping", 200), ("ping", 200)]
