"""The official SDKs, with their stream helpers, against the simulator on loopback."""

import asyncio
import json
import subprocess
import sys
import time

import aiohttp
import anthropic
import boto3
import httpx
import httpx2
import openai
import pytest
from google import genai

from keepwarm.simulator import Simulator, ToolCall

LONG = "A line of the policy. " * 1500
ASK = [{"role": "user", "content": LONG}]
SAID, CALL = "Let me look.", ToolCall("look", {"city": "Zürich"})
SYSTEM = [{"type": "text", "text": LONG, "cache_control": {"type": "ephemeral"}}]
CLAUDE = {"model": "claude-sonnet-4-6", "max_tokens": 99, "system": SYSTEM, "messages": ASK}


@pytest.fixture
def simulator():
    return Simulator(reply=lambda request: [SAID, CALL])


@pytest.fixture
def url(simulator):
    with simulator.serve() as url:
        yield url


CLAUDE_CLIENTS = {
    "direct": lambda url: anthropic.Anthropic(base_url=url, api_key="dummy"),
    "vertex": lambda url: anthropic.AnthropicVertex(
        base_url=f"{url}/v1", region="global", project_id="p", access_token="dummy"
    ),
    "bedrock": lambda url: anthropic.AnthropicBedrock(
        base_url=url, aws_region="us-east-1", aws_access_key="dummy", aws_secret_key="dummy"
    ),
}


@pytest.mark.parametrize("kind", CLAUDE_CLIENTS)
def test_anthropic(url, kind):
    client = CLAUDE_CLIENTS[kind](url)
    first = client.messages.create(**CLAUDE, thinking={"type": "adaptive"})
    with client.messages.stream(**CLAUDE, thinking={"type": "adaptive"}) as stream:
        second = stream.get_final_message()
    for message in (first, second):
        thinking, text, call = message.content
        assert (text.text, call.input, message.stop_reason) == (SAID, CALL.arguments, "tool_use")
        assert thinking.signature
    written = first.usage.cache_creation.ephemeral_5m_input_tokens
    assert second.usage.cache_read_input_tokens == written > 0
    with pytest.raises(anthropic.BadRequestError, match="maximum of 4"):
        client.messages.create(**CLAUDE | {"system": SYSTEM * 5})


@pytest.mark.parametrize("kind", ["direct", "vertex"])
def test_counting_tokens_is_not_billed(simulator, url, kind):
    client = CLAUDE_CLIENTS[kind](url)
    counted = client.messages.count_tokens(model=CLAUDE["model"], system=SYSTEM, messages=ASK)
    client.messages.create(**CLAUDE)
    assert [bill.total_input for bill in simulator.bills] == [counted.input_tokens]


def test_boto3(simulator, url):
    client = boto3.client(
        "bedrock-runtime",
        endpoint_url=url,
        region_name="us-east-1",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
    )
    model = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    point = {"cachePoint": {"type": "default", "ttl": "1h"}}
    messages = [{"role": "user", "content": [{"text": LONG}, point]}]
    first = client.converse(modelId=model, messages=messages)
    assert first["output"]["message"]["content"][1]["toolUse"]["input"] == CALL.arguments
    events = list(client.converse_stream(modelId=model, messages=messages)["stream"])
    deltas = [e["contentBlockDelta"]["delta"] for e in events if "contentBlockDelta" in e]
    assert "".join(delta.get("text", "") for delta in deltas) == SAID
    read = events[-1]["metadata"]["usage"]["cacheReadInputTokens"]
    assert first["usage"]["cacheDetails"] == [{"ttl": "1h", "inputTokens": read}]
    counted = client.count_tokens(modelId=model, input={"converse": {"messages": messages}})
    assert counted["inputTokens"] == simulator.bills[0].total_input

    body = json.dumps(CLAUDE)
    *_, last = client.invoke_model_with_response_stream(modelId=model, body=body)["body"]
    metrics = json.loads(last["chunk"]["bytes"])["amazon-bedrock-invocationMetrics"]
    assert metrics["cacheWriteInputTokenCount"] == simulator.bills[-1].cache_write > 0
    counted = client.count_tokens(modelId=model, input={"invokeModel": {"body": body}})
    assert counted["inputTokens"] == simulator.bills[-1].total_input
    with pytest.raises(client.exceptions.ValidationException, match="maximum of 4"):
        client.converse(modelId=model, messages=messages * 5)


def test_openai_chat(url):
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy").chat.completions
    request = {"model": "gpt-5.6", "messages": ASK}
    first = chat.create(**request)
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        second = stream.get_final_completion()
    for message in (first.choices[0].message, second.choices[0].message):
        assert message.content == SAID
        assert json.loads(message.tool_calls[0].function.arguments) == CALL.arguments
    written = first.usage.prompt_tokens_details.cache_write_tokens
    assert second.usage.prompt_tokens_details.cached_tokens == written > 0
    assert all("usage" not in chunk.to_dict() for chunk in chat.create(**request, stream=True))
    *chunks, last = chat.create(**request, stream=True, stream_options={"include_usage": True})
    assert ({chunk.to_dict()["usage"] for chunk in chunks}, last.choices) == ({None}, [])


def test_openai_responses(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", _strict_response_validation=True)
    first = client.responses.create(model="gpt-5.6", input=LONG)
    with client.responses.stream(model="gpt-5.6", input=LONG) as stream:
        second = stream.get_final_response()
    for response in (first, second):
        assert response.output_text == SAID
        assert json.loads(response.output[1].arguments) == CALL.arguments
    written = first.usage.input_tokens_details.cache_write_tokens_details.ttl_30m_tokens
    assert second.usage.input_tokens_details.cached_tokens == written > 0


def test_gemini(url):
    client = genai.Client(api_key="dummy", http_options={"base_url": url})
    request = {"model": "gemini-2.5-flash", "contents": LONG}
    first = client.models.generate_content(**request)
    assert first.function_calls[0].args == CALL.arguments
    chunks = list(client.models.generate_content_stream(**request))
    assert "".join(chunk.parts[0].text for chunk in chunks) == SAID
    assert chunks[-1].usage_metadata.cached_content_token_count > 2048
    counted = client.models.count_tokens(**request)
    assert counted.total_tokens == first.usage_metadata.prompt_token_count


async def test_the_transport_needs_no_socket():
    simulator = Simulator()
    options = {"base_url": "http://127.0.0.1:1", "api_key": "dummy"}
    http = httpx2.AsyncClient(transport=simulator.transport())
    async with anthropic.AsyncAnthropic(**options, http_client=http).messages.stream(
        **CLAUDE,
        tools=[{"name": "look", "input_schema": {"type": "object"}}],
        tool_choice={"type": "any"},
    ) as stream:
        assert (await stream.get_final_message()).content[0].name == "look"
    older = httpx.Client(transport=simulator.transport(httpx), base_url=options["base_url"])
    assert older.post("/v1/messages", json=CLAUDE).json()["stop_reason"] == "end_turn"
    assert len(simulator.bills) == 2


async def test_hundreds_of_streams_and_a_large_body():
    simulator = Simulator(latency=0.2)
    with simulator.serve(chunk_delay=0.01) as url:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def call(**change):
                async with session.post("/v1/messages", json=CLAUDE | change) as response:
                    return await response.text()

            started = time.monotonic()
            await call()
            assert time.monotonic() - started >= 0.19
            streams = await asyncio.gather(*(call(stream=True) for _ in range(300)))
            assert all("message_stop" in stream for stream in streams)
            await call(system="word " * 2_000_000)
            async with session.get("/bill") as response:
                bill = await response.json()
    assert (bill["calls"], bill["cache_read"]) == (302, 300 * simulator.bills[0].cache_write)


def test_the_command_prints_its_url():
    command = [sys.executable, "-m", "keepwarm.simulator"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert httpx2.post(f"{url}/v1/messages", json=CLAUDE).status_code == 200
        finally:
            process.terminate()
