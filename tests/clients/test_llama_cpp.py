"""Wrapped SDKs against a real prefix cache: llama.cpp, on each of its three APIs."""

import secrets

import anthropic
import openai
import pytest

import keepwarm
from keepwarm import Usage
from tests.support.llama import MODEL, need_llama, system_prompt
from tests.support.reported import assert_later_turns_are_read, assert_ledger_equals, report

QUESTIONS = ["Name a colour.", "Name a fruit.", "Name a river."]
# The server can drop a kept-alive connection after a stream, and a retry would be one more row.
OPTIONS = {"api_key": "dummy", "max_retries": 0, "default_headers": {"Connection": "close"}}


@pytest.fixture
def connect():
    url, clients = need_llama(), []
    settings = keepwarm.Settings(providers={"local": {"base_url": url, "profile": "llama.cpp"}})

    def connect(sdk, *, wrapped=True):
        clients.append(sdk(base_url=f"{url}/v1" if sdk is openai.OpenAI else url, **OPTIONS))
        return keepwarm.wrap(clients[-1], settings=settings) if wrapped else clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def system():
    # The server outlives a test run, so only a new prompt is sure to start cold.
    return system_prompt(secrets.token_hex(4))


@pytest.fixture
def records():
    records = []
    unsubscribe = keepwarm.subscribe(
        lambda event: event.type == "token_usage" and records.append(event.record)
    )
    yield records
    unsubscribe()


def turns():
    history = []
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        yield list(history)
        history.append({"role": "assistant", "content": "I would rather not."})


def chat_request(system, messages):
    messages = [{"role": "system", "content": system}, *messages]
    return {"model": MODEL, "messages": messages, "max_tokens": 3, "temperature": 0}


# Each of these makes one call, and returns the server's own figures as the SDK parsed them.
def chat(client, system, messages, stream):
    request = chat_request(system, messages)
    if stream:
        options = {"include_usage": True}
        *_, reply = client.chat.completions.create(**request, stream=True, stream_options=options)
    else:
        reply = client.chat.completions.create(**request)
    usage = reply.usage
    read = usage.prompt_tokens_details.cached_tokens
    return Usage(
        uncached=usage.prompt_tokens - read, cache_read=read, output=usage.completion_tokens
    )


def responses(client, system, messages, stream):
    # Without its type, llama.cpp cannot tell what an assistant's item is.
    items = [{"type": "message", **message} for message in messages]
    reply = client.responses.create(
        model=MODEL, instructions=system, input=items, max_output_tokens=3, stream=stream
    )
    usage = list(reply)[-1].response.usage if stream else reply.usage
    read = usage.input_tokens_details.cached_tokens
    return Usage(uncached=usage.input_tokens - read, cache_read=read, output=usage.output_tokens)


def claude(client, system, messages, stream):
    request = {"model": MODEL, "system": system, "messages": messages, "max_tokens": 3}
    if stream:
        with client.messages.stream(**request) as events:
            usage = events.get_final_message().usage
    else:
        usage = client.messages.create(**request).usage
    read = usage.cache_read_input_tokens
    return Usage(uncached=usage.input_tokens, cache_read=read, output=usage.output_tokens)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("sdk", "ask"),
    [(openai.OpenAI, chat), (openai.OpenAI, responses), (anthropic.Anthropic, claude)],
    ids=["chat", "responses", "messages"],
)
def test_later_turns_are_read_and_the_ledger_agrees(connect, system, records, sdk, ask, stream):
    client = connect(sdk)
    served = [ask(client, system, messages, stream) for messages in turns()]

    assert served[0].hit_rate < 0.2
    assert_later_turns_are_read(served, share=0.95)
    assert [record.usage for record in records] == served
    assert {(r.profile, r.streamed, r.simulated) for r in records} == {("llama.cpp", stream, False)}
    assert_ledger_equals(served)


def test_a_chat_stream_that_asks_for_no_usage_is_metered_unseen(connect, system, records):
    client = connect(openai.OpenAI)
    for messages in turns():
        chunks = list(client.chat.completions.create(**chat_request(system, messages), stream=True))
        assert chunks
        assert all(chunk.choices and chunk.usage is None for chunk in chunks)

    # The caller saw no usage, so the server counts the same prompts again for a bare client.
    bare = connect(openai.OpenAI, wrapped=False)
    counted = [chat(bare, system, messages, stream=False).total_input for messages in turns()]
    assert [record.usage.total_input for record in records] == counted
    assert_later_turns_are_read([record.usage for record in records], share=0.95)
    assert report()["total_input"] == sum(counted)
