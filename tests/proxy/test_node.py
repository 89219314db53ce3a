"""The official Node SDKs, unchanged, under `keepwarm run`."""

import json
import os
from pathlib import Path
from uuid import uuid4

import pytest

from keepwarm.simulator import Simulator, ToolCall
from tests.support.llama import MODEL, need_llama, system_prompt
from tests.support.running import environment, run, totals

CITIES = ["Zürich", "東京", "Lima"]


def node(script, *arguments, upstream, profile):
    program, modules = os.environ.get("TEST_NODE"), os.environ.get("TEST_NODE_MODULES")
    if not (program and modules):
        pytest.skip("no Node SDKs (set TEST_NODE and TEST_NODE_MODULES; see docs/development.md)")
    command = [program, Path(__file__).with_name("node") / script, *arguments]
    env = environment(upstream, NODE_PATH=modules)
    # An unknown host is not asked for a Chat stream's usage, so say what this one is.
    if "anthropic" not in arguments:
        env["KEEPWARM_PROVIDERS__UNDER_TEST__BASE_URL"] = env["OPENAI_BASE_URL"]
        env["KEEPWARM_PROVIDERS__UNDER_TEST__PROFILE"] = profile
    finished = run("--json", "--", *command, env=env)
    spent = totals(finished)
    return json.loads(finished.stdout), spent


def forecaster(request):
    """Asks about each city whose result it has not been sent."""
    sent = json.dumps(request, ensure_ascii=False)
    left = [city for city in CITIES if f"21 degrees in {city}" not in sent]
    return ToolCall("weather", {"city": left[0]}) if left else "It is warm everywhere."


@pytest.mark.parametrize(
    ("api", "model"),
    [("anthropic", "claude-sonnet-4-6"), ("chat", "gpt-4.1"), ("responses", "gpt-4.1")],
)
def test_a_streamed_tool_calling_conversation(api, model):
    simulator = Simulator(reply=forecaster)
    with simulator.serve() as url:
        seen, spent = node("conversation.cjs", api, model, upstream=url, profile="openai")

    assert (seen["cities"], seen["text"]) == (CITIES, "It is warm everywhere.")
    bills, billed = list(simulator.bills), simulator.total()
    # The script sets no marker, so on Claude every hit is keepwarm's doing.
    assert [bill.hit_rate > 0.9 for bill in bills] == [False, True, True, True]
    if api != "chat":
        assert seen["cached"] == [bill.cache_read for bill in bills]
    for figure in "calls", "uncached", "cache_read", "cache_write", "output":
        assert spent[figure] == getattr(billed, figure)
    assert float(spent["input_cost"]) == pytest.approx(float(billed.input_usd))


@pytest.mark.parametrize("sdk", ["anthropic", "openai"])
def test_a_chat_with_llama_cpp(sdk):
    system = system_prompt(uuid4().hex)
    answers, spent = node(
        "chat.cjs", sdk, MODEL, system, upstream=need_llama(), profile="llama.cpp"
    )

    assert [bool(answer.strip()) for answer in answers] == [True, True]
    assert (spent["calls"], spent["simulated"], spent["unreported"]) == (2, False, 0)
    assert spent["cache_read"] > 100  # the second turn found the first in the server's cache
