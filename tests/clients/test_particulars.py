"""What only some SDKs have: copies, helpers, raw responses, file bodies, private names."""

import copy
import gc
import io
import json
import os
import subprocess
import threading
import weakref

import anthropic
import boto3
import openai
import pytest

import keepwarm
from keepwarm.clients import private, stainless
from keepwarm.clients.attempt import settled
from tests.clients.sdks import BEDROCK_CLAUDE, KINDS, for_kinds
from tests.support import preloaded

ANTHROPIC, OPENAI, GENAI = KINDS["Anthropic"], KINDS["OpenAI"], KINDS["genai"]
CONVERSE, INVOKE = KINDS["boto3-converse"], KINDS["boto3-invoke"]


def test_other_objects_are_refused(upstream):
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    s3 = boto3.client("s3", "us-east-1", endpoint_url=upstream.url, **keys)
    for thing in (None, "text", openai, anthropic.Anthropic, s3, OPENAI.make(upstream.url).chat):
        with pytest.raises(TypeError, match="takes a client of the anthropic, openai"):
            keepwarm.wrap(thing)


@for_kinds(["Anthropic", "OpenAI"])
async def test_the_original_is_untouched_and_may_be_dropped(kind, upstream, records):
    original = kind.make(upstream.url, http_client=None)
    client = keepwarm.wrap(original)
    await kind.ask(original)
    assert not records
    assert not upstream.seen[0].edited
    gone = weakref.ref(original)
    del original
    gc.collect()
    assert gone() is None
    with client:
        await kind.ask(client)
    assert len(records) == 1
    assert client.is_closed()


@for_kinds(["Anthropic", "AnthropicBedrock", "AnthropicVertex", "OpenAI", "AzureOpenAI"])
async def test_copies_stay_wrapped(kind, connect, upstream, records):
    client = connect(kind, hints={"tenant": "acme"})
    with kind.sdk.DefaultHttpxClient(headers={"x-mine": "1"}) as http_client:
        await kind.ask(client.with_options(timeout=5).copy(max_retries=1))
        await kind.ask(client.with_options(http_client=http_client))
    assert [record.tenant for record in records] == ["acme", "acme"]
    assert ["x-mine" in seen.headers for seen in upstream.seen] == [False, True]


async def test_a_copy_signs_its_fallback_with_its_own_key(connect, upstream, records):
    kind = KINDS["AnthropicBedrock"]
    client = connect(kind)
    await kind.ask(
        client.with_options(aws_access_key="AKIDOTHER"), headers={"x-keepwarm-cache": "0"}
    )
    upstream.refuse = lambda seen: 400 if seen.edited else None
    await kind.ask(client.with_options(aws_access_key="AKIDOTHER"))
    await kind.ask(client)
    assert all("AKIDOTHER" in seen.headers["authorization"] for seen in upstream.seen[:3])
    assert records[0].account == records[1].account != records[2].account


@for_kinds(["AnthropicBedrock", "AnthropicVertex", "OpenAI-bedrock", "boto3-converse"])
def test_an_account_is_known_before_signing(kind, upstream):
    client = kind.make(upstream.url)
    assert private.account_of(getattr(client, "_request_signer", client)) in ("AKIDDUMMY", "dummy")


def test_azure_keeps_its_deployment(upstream):
    original = KINDS["AzureOpenAI"].make(upstream.url, azure_deployment="mine")
    for client in (original, keepwarm.wrap(original)):
        with pytest.raises(openai.NotFoundError):
            client.models.list()
    assert upstream.seen[0].path == upstream.seen[1].path


@for_kinds(["Anthropic", "AnthropicBedrock", "OpenAI"])
def test_helpers_and_raw_responses(kind, connect, upstream, records):
    arguments = kind.arguments()
    before = copy.deepcopy(arguments)
    wrapped, unwrapped = kind.resource(connect(kind)), kind.resource(kind.make(upstream.url))

    raw = wrapped.with_raw_response.create(**arguments)
    assert raw.status_code == 200
    assert raw.parse().usage
    bodies = []
    for resource in (wrapped, unwrapped):
        with resource.with_streaming_response.create(**arguments, stream=True) as response:
            bodies.append((response.headers["content-type"], response.read().count(b"data:")))
    assert bodies[0] == bodies[1]
    with wrapped.stream(**arguments) as stream:
        final = stream.get_final_completion() if kind is OPENAI else stream.get_final_message()
    assert "simulated reply" in final.to_json()
    assert [record.usage.output > 0 for record in records] == [True] * 3
    assert arguments == before


async def test_a_stream_read_by_an_event_hook_is_still_filtered(connect, upstream, records):
    upstream.gzip = True
    http_client = openai.DefaultHttpxClient(event_hooks={"response": [lambda r: r.read()]})
    chunks = await OPENAI.ask(connect(OPENAI, http_client=http_client), stream=True)
    assert chunks
    assert all(chunk.choices for chunk in chunks)
    assert records[0].usage.output > 0


def test_a_request_sent_twice_is_two_attempts(connect, upstream, records):
    http = connect(OPENAI)._client
    body = {**OPENAI.arguments(), "stream": True}
    request = http.build_request("POST", f"{upstream.url}/v1/chat/completions", json=body)
    for _ in range(2):
        assert b"prompt_tokens" not in http.send(request).content
    assert [record.usage.output > 0 for record in records] == [True, True]


def test_openai_still_reads_bodies_itself(connect):
    module = pytest.importorskip("openai._httpx2")
    if not hasattr(module, "uses_default_send"):
        pytest.skip("this version of openai never reads bodies itself")
    assert module.uses_default_send(connect(OPENAI)._client.send)


async def test_default_hint_headers_count_and_never_leave(connect, upstream, records):
    headers = {"X-Keepwarm-Tenant": "acme", "x-mine": "1"}
    client = connect(OPENAI, default_headers=headers)
    await OPENAI.ask(client.with_options(timeout=5))
    await OPENAI.ask(client.with_options(default_headers={"x-keepwarm-tenant": "other"}))
    await GENAI.ask(connect(GENAI, headers=headers))
    with pytest.raises(openai.NotFoundError):
        client.models.list(extra_headers=headers)
    with pytest.raises(openai.NotFoundError):
        client.files.create(file=b"text", purpose="batch", extra_headers=headers)
    assert [record.tenant for record in records] == ["acme", "other", "acme"]
    assert len(headers) == 2
    for seen in upstream.seen:
        assert [name for name in seen.headers if name in ("x-mine", "x-keepwarm-tenant")] == [
            "x-mine"
        ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@for_kinds(["genai", "genai-aiohttp"])
async def test_genais_other_apis_still_work(kind, connect, upstream):
    client = connect(kind)
    interactions = (client.aio if kind.is_async else client).interactions
    with pytest.raises(Exception, match="no API at this path"):
        await settled(
            interactions.create(model="m", input="hi", extra_headers={"x-keepwarm-tenant": "t"})
        )
    assert "x-keepwarm-tenant" not in upstream.seen[0].headers


def test_genai_still_closes_with_its_last_reference(upstream):
    client = keepwarm.wrap(GENAI.make(upstream.url))
    http = client._api_client._httpx_client
    del client
    gc.collect()
    assert http.is_closed


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (ANTHROPIC, "HTTP_CLIENT"),
        (OPENAI, "SIGN"),
        (GENAI, "API_CLIENT"),
        (KINDS["genai-aiohttp"], "GET_AIOHTTP_SESSION"),
        (CONVERSE, "RAW_STREAM"),
    ],
)
async def test_a_missing_private_name_only_warns(kind, name, connect, monkeypatch, caplog):
    monkeypatch.setattr(private, name, "_gone")
    assert await kind.ask(connect(kind), stream=True)
    assert [record.levelname for record in caplog.records if record.name == "keepwarm"] == [
        "WARNING"
    ]


def test_a_client_that_hides_its_replies_is_not_edited(connect, upstream, monkeypatch, caplog):
    monkeypatch.setattr(stainless, "_bypasses_send", lambda client: True)
    assert list(OPENAI.send(connect(OPENAI), True, {"x-keepwarm-tenant": "t"}))
    assert not upstream.seen[0].edited
    assert "x-keepwarm-tenant" not in upstream.seen[0].headers
    assert "cannot meter" in caplog.text


def test_a_call_that_fails_before_it_is_sent_is_finished(connect, upstream, records):
    def no_token():
        raise LookupError

    kind = KINDS["AnthropicGoogleCloud"]
    with pytest.raises(LookupError):
        kind.send(connect(kind, token_provider=no_token), False, None)
    gc.collect()
    assert [record.status for record in records.wait_for(1)] == [None]
    assert not upstream.seen


def until_the_message_ends(stream):
    for event in stream:
        if "messageStop" in event or b"message_stop" in event.get("chunk", {}).get("bytes", b""):
            return
    pytest.fail("the message did not end")


@for_kinds(["boto3-converse", "boto3-invoke"])
def test_boto3_gets_the_usage_after_a_break(kind, connect, upstream, records):
    upstream.hold_at = -1 if kind is CONVERSE else None
    stream = kind.send(connect(kind), True, None)
    until_the_message_ends(stream)
    upstream.release.set()
    [record] = records.wait_for(1)
    assert not record.partial
    assert record.usage.cache_write == upstream.simulator.bills[0].cache_write > 0
    stream.close()


def test_boto3_does_not_wait_for_usage_that_never_comes(connect, upstream, records):
    upstream.hold_at = -1
    stream = CONVERSE.send(connect(CONVERSE), True, None)
    until_the_message_ends(stream)
    stream.close()
    assert [record.partial for record in records] == [True]


@pytest.mark.parametrize(
    "read",
    [
        lambda body: b"".join(body.iter_chunks(7)),
        lambda body: b"".join(body.readlines()),
        lambda body: io.BufferedReader(body).read(),
        lambda body: body.__enter__().read(),
    ],
)
def test_boto3_file_bodies_and_ways_to_read(read, connect, upstream, records):
    body = io.BytesIO(INVOKE.body().encode())
    reply = connect(INVOKE).invoke_model(modelId=BEDROCK_CLAUDE, body=body)
    written = json.loads(read(reply["body"]))["usage"]["cache_creation_input_tokens"]
    assert records[0].usage.cache_write == written > 0


async def test_boto3_siblings_are_not_hooked(connect, upstream, records):
    connect(CONVERSE)
    await CONVERSE.ask(CONVERSE.make(upstream.url))
    assert not records


def test_the_collector_never_finishes_a_call_on_its_own_thread(connect, upstream, records):
    upstream.hold_at = 1
    threads = []
    stop = keepwarm.subscribe(lambda event: threads.append(threading.get_ident()))
    stream = ANTHROPIC.send(connect(ANTHROPIC), True, None)
    next(stream)
    cycle = [stream]
    cycle.append(cycle)
    del stream, cycle
    gc.collect()
    records.wait_for(1)
    stop()
    assert threading.get_ident() not in threads


PROGRAM = """
import anthropic, keepwarm, os, sys, warnings
warnings.simplefilter("ignore")
client = anthropic.Anthropic(base_url=sys.argv[1], api_key="dummy")
client = keepwarm.wrap(client, settings=keepwarm.Settings(ledger="stdout"))
question = [{"role": "user", "content": "Hello"}]
model = "claude-sonnet-4-6"
stream = client.messages.create(model=model, max_tokens=9, messages=question, stream=True)
next(stream)
if hasattr(os, "fork") and os.fork():
    os.wait()
"""


def test_a_stream_open_at_exit_is_recorded_once_despite_a_fork(upstream):
    upstream.hold_at = 1
    command = [preloaded.python(), "-c", PROGRAM, upstream.url]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert [json.loads(line)["partial"] for line in done.stdout.splitlines()] == [True]
