"""What each host of GPT models is sent, as billed by the simulator."""

import json
from typing import get_args

import openai
import pytest
from openai.providers import bedrock
from openai.types import ChatModel

import keepwarm
from keepwarm import Engine, Settings
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import CHAT, RESPONSES, assistant, gpt, prepare, send, text, user

AZURE = "https://acme.openai.azure.com/openai/v1/responses"
BEDROCK = "https://bedrock-mantle.us-east-1.api.aws/openai/v1"
BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def asking(model, *messages, system=None, **more):
    part = {"type": "input_text", "text": system or text(3000)}
    opening = {"role": "developer", "content": [part]}
    return {"model": model, "input": [opening, *(messages or [user("Hi")])], **more}


def sent(request, url, **settings):
    call = prepare(Engine(Settings(**settings)), request, url)
    assert Simulator().respond(call.url, call.headers, call.body).status == 200
    return call.body.decode()


@pytest.mark.parametrize("model", get_args(ChatModel))
def test_of_the_sdks_models_only_those_from_5_6_get_breakpoints(model):
    is_new = model.startswith(("gpt-5.6", "gpt-6"))
    assert ("prompt_cache_breakpoint" in sent(gpt(model=model), CHAT)) == is_new


@pytest.mark.parametrize(
    "model",
    [
        "gpt-audio",
        "gpt-audio-7",
        "gpt-realtime-mini",
        "gpt-6-realtime",
        "gpt-5-search-api",
        "gpt-image-latest",
        "gpt-oss-120b",
        "codex-mini-latest",
        "gpt-rosalind-research",
        "gpt-chat-latest",
        "gpt-41",
        "gpt-54-mini",
        "eu-7-gpt-4o",
        "gpt-prod",
        "gpt-prod-12",
    ],
)
@pytest.mark.parametrize("url", [RESPONSES, AZURE, f"{BEDROCK}/responses"])
def test_names_that_only_look_new_get_no_new_field(model, url):
    body = sent(asking(model), url, provider_diagnostics=True, prompt_cache_ttl="12h")
    assert "prompt_cache_breakpoint" not in body
    assert "prompt_cache_options" not in body


@pytest.mark.parametrize("model", ["gpt-daybreak-blue-latest", "prod-gpt-56", "gpt-5.6-codex"])
def test_other_names_for_5_6_get_breakpoints_and_on_azure_a_key(model):
    assert "prompt_cache_breakpoint" in sent(asking(model), RESPONSES)
    assert "prompt_cache_key" not in sent(asking(model), RESPONSES)
    assert "prompt_cache_key" in sent(asking(model), AZURE)


def test_bedrock_gets_nothing_on_chat_and_never_12h():
    request = gpt(model="openai.gpt-5.6-sol")
    assert "prompt_cache" not in sent(request, f"{BEDROCK}/chat/completions")
    request = asking("openai.gpt-5.6-sol")
    assert "12h" not in sent(request, f"{BEDROCK}/responses", prompt_cache_ttl="12h")


@pytest.mark.parametrize(
    "keys", [{"api_key": "dummy"}, {"access_key_id": "dummy", "secret_access_key": "dummy"}]
)
def test_the_sdks_bedrock_provider_gets_breakpoints_and_a_key(keys):
    bodies = []
    simulator = Simulator(reply=bodies.append)
    with simulator.serve() as url:
        provider = bedrock(region="us-east-1", base_url=f"{url}/bedrock/openai/v1", **keys)
        settings = Settings(
            ledger="off", providers={"aws": {"base_url": url, "profile": "bedrock"}}
        )
        with openai.OpenAI(provider=provider, max_retries=0) as sdk:
            client = keepwarm.wrap(sdk, settings=settings)
            for question in "One?", "Two?":
                client.responses.create(**asking("global.openai.gpt-5.6-luna", user(question)))
    first, second = bodies
    assert first["prompt_cache_key"] == second["prompt_cache_key"]
    assert "prompt_cache_breakpoint" in second["input"][0]["content"][0]
    assert simulator.bills[-1].cache_read > 2000


@pytest.mark.parametrize(("ttl", "retained"), [("auto", False), ("12h", False), ("24h", True)])
def test_azure_retains_for_24h_only_when_asked_to(ttl, retained):
    clock = VirtualClock()
    engine, simulator = Engine(Settings(prompt_cache_ttl=ttl), clock=clock), Simulator(clock)
    for number in range(12):
        call = prepare(engine, asking("gpt-5.4", user(f"Question {number}")), AZURE)
        send(call, simulator)
        clock.advance(1200)
        assert (json.loads(call.body).get("prompt_cache_retention") == "24h") == retained
    assert (simulator.bills[-1].cache_read > 0) == retained


@pytest.mark.parametrize("model", ["gpt-4o", "gpt-4.1-mini", "gpt-5-mini", "o3", "gpt-5.6", "mine"])
def test_retention_is_not_asked_of_a_model_without_it(model):
    assert "24h" not in sent(asking(model), AZURE, prompt_cache_ttl="24h")


def test_the_callers_retention_stands():
    request = asking("gpt-5.4", prompt_cache_retention="in_memory")
    assert "24h" not in sent(request, AZURE, prompt_cache_ttl="24h")


def test_instructions_that_outlast_their_chats_are_kept_longer_than_those():
    clock = VirtualClock()
    engine, simulator = Engine(clock=clock), Simulator(clock)
    for chat in range(25):
        clock.advance(7200)
        messages = []
        for turn in range(3):
            clock.advance(30)
            messages.append(user(text(600, f"chat {chat} turn {turn}")))
            call = prepare(engine, asking("gpt-5.6", *messages), RESPONSES)
            record = send(call, simulator)
            messages.append(assistant("Done."))
            assert record.usage.cache_write_by_ttl == simulator.bills[-1].cache_write_by_ttl
    body = json.loads(call.body)
    assert body["input"][0]["content"][0]["prompt_cache_breakpoint"]["ttl"] == "12h"
    assert "ttl" not in body.get("prompt_cache_options", {})
    assert all(
        bill.cache_read and "12h" not in bill.cache_write_by_ttl for bill in simulator.bills[-9:]
    )


def test_a_callers_lone_breakpoint_in_explicit_mode_no_longer_leaves_the_history_uncached():
    clock = VirtualClock()
    engine, simulator, messages = Engine(clock=clock), Simulator(clock), []
    for turn in range(15):
        clock.advance(30)
        messages.append(user(text(600, f"turn {turn}")))
        request = asking("gpt-5.6", *messages, prompt_cache_options={"mode": "explicit"})
        request["input"][0]["content"][0] |= BREAKPOINT
        call = prepare(engine, request, RESPONSES)
        send(call, simulator)
        messages.append(assistant("Done."))
    assert simulator.bills[-1].cache_read > 3 * simulator.bills[0].cache_write
    assert json.loads(call.body)["input"][0] == request["input"][0]
