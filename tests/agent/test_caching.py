"""Conversations through real SDKs, against the simulator and against llama.cpp."""

import secrets
import subprocess
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import openai
import pytest

import keepwarm
from keepwarm.simulator import Simulator, ToolCall
from tests.agent.rig import MODELS, connect, converse_with, extends, make_prompt, split, tool
from tests.support import preloaded
from tests.support.llama import MODEL, need_llama, system_prompt

RESUME = """
import sys
from contextlib import ExitStack
import keepwarm
from tests.agent.rig import connect, make_prompt

url, folder, *names = sys.argv[1:]
for name in names:
    chat = keepwarm.Conversation.load(f"{folder}/{name}", make_prompt())
    chat.say("And now?")
    with ExitStack() as stack:
        chat.add(connect(name, url, stack)(chat.request()))
    chat.save(f"{folder}/{name}")
"""


@pytest.fixture
def script():
    return []


@pytest.fixture
def simulator(script):
    return Simulator(reply=lambda request: script.pop(0) if script else None)


@pytest.fixture
def url(simulator):
    with simulator.serve() as url:
        yield url


@pytest.fixture
def stack(url):
    with ExitStack() as stack:
        yield stack


def assert_reads_it_all(bill, before, rules):
    # An automatic cache rounds down, and the tokens that open a reply are never stored.
    assert bill.cache_read >= before.total_input - rules.step - 8


@pytest.mark.parametrize(
    ("name", "wrapped"), [(name, True) for name in MODELS] + [("chat", False), ("gemini", False)]
)
def test_thirty_changing_turns_only_extend(name, wrapped, simulator, script, url, stack):
    send, prompt, turn = connect(name, url, stack, wrapped=wrapped), make_prompt(), 0
    prompt.add("todo", lambda: f"{turn // 2} things are done.", volatile=True)
    chat, sent, ran = converse_with(name, prompt), [], []

    def call():
        sent.append(chat.request())
        chat.add(send(sent[-1]))

    for turn in range(30):
        chat.remember(f"Fact number {turn}.")
        expected = [f"Fact number {turn}.", f"{turn // 2} things are done."]
        if turn % 4 == 1:
            chat.drop_skill(f"skill{turn - 4}")
            chat.activate_skill(f"skill{turn}", f"Method number {turn}.")
            expected.append(f"Method number {turn}.")
        if turn % 5 == 2:
            chat.add_tool(tool(f"late{turn}", f"Arrived at {turn}."))
            wrapping = ToolCall("call_tool", {"name": f"late{turn}", "arguments": {"item_id": "7"}})
            script += [[wrapping, ToolCall("look")]]
            expected.append(f"Arrived at {turn}.")
        if turn == 8:
            script += [ToolCall("search_tools", {"query": "French"}), ToolCall("translate")]
        chat.say("Will it rain?" if turn == 3 else f"Question {turn}.")
        first = len(sent)
        while chat.needs_reply:
            call()
            for made in reversed(chat.tool_calls):
                ran.append(made.name)
                chat.add_result(made, {"ok": True}, error=turn == 12)
            if turn == 17 and not chat.compactions:  # between the results and their reply
                sent.append(chat.compaction_request())
                chat.compact(send(sent[-1]))
                compacted_at = len(sent)
        assert all(text in repr(sent[first]) for text in expected)
        assert ("weather" in chat.offered_tools) == (3 <= turn < 17)

    assert sorted(set(ran)) == sorted(["look", "translate", *(f"late{n}" for n in range(2, 30, 5))])
    pairs = list(pairwise(zip(sent, simulator.bills, strict=True)))
    assert [n for n, (a, b) in enumerate(pairs, 1) if not extends(b[0], a[0])] == [compacted_at]
    for number, ((request, before), (_, bill)) in enumerate(pairs, 1):
        if split(request)[1][-1].get("type") == "additional_tools":  # it takes no breakpoint
            assert bill.cache_read == before.cache_read + before.cache_write
        elif number != compacted_at:
            assert_reads_it_all(bill, before, chat.rules)
    assert chat.total_input == simulator.bills[-1].total_input


def test_another_process_carries_on_from_the_cache(simulator, script, url, stack, tmp_path):
    left = {}
    for name in MODELS:
        send, chat = connect(name, url, stack), converse_with(name)
        script.append(ToolCall("look", {"item_id": "Zürich"}))
        chat.say("Will it rain?")
        chat.add(send(chat.request()))
        chat.add_result(chat.tool_calls[0], "Found.")
        chat.remember("Prefers metric units.")
        chat.add(send(last := chat.request()))
        chat.save(tmp_path / name)
        left[name] = last, simulator.bills[-1]

    command = [preloaded.python(), "-c", RESUME, url, str(tmp_path), *MODELS]
    subprocess.run(command, check=True, timeout=120, cwd=Path(__file__).parents[2])
    for name, bill in zip(MODELS, simulator.bills[2 * len(MODELS) :], strict=True):
        chat, (last, before) = (
            keepwarm.Conversation.load(tmp_path / name, make_prompt()),
            left[name],
        )
        assert_reads_it_all(bill, before, chat.rules)
        assert extends(chat.request(), last)


@pytest.mark.parametrize("name", ["claude", "claude-bound"])
def test_a_deferred_tool_is_paid_for_once_found(name, simulator, script, url, stack):
    prompt = keepwarm.Prompt(on_demand=[tool("long", "Juggle. " + "More words. " * 400)])
    send, chat = connect(name, url, stack), converse_with(name, prompt)
    script.append(ToolCall("search_tools", {"query": "juggle"}))
    chat.say("Hello.")
    while chat.needs_reply:
        chat.add(send(chat.request()))
    before, after = simulator.bills
    assert after.total_input - before.total_input > 1200 > before.total_input


def test_llama_cpp_keeps_its_cache_across_memory_writes():
    url = need_llama()
    prompt = keepwarm.Prompt().add("rules", system_prompt(secrets.token_hex(4)))
    chat, usages = keepwarm.Conversation(prompt, MODEL, profile="llama.cpp"), []
    with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0) as client:
        for thing in "colour", "fruit", "river", "town":
            chat.remember(f"The user likes one {thing}.")
            chat.say(f"Name a {thing}.")
            request = chat.request()
            assert f"likes one {thing}" in repr(request)
            chat.add(reply := client.chat.completions.create(**request, max_tokens=6))
            usages.append(reply.usage)
    for before, usage in pairwise(usages):
        assert usage.prompt_tokens_details.cached_tokens >= before.prompt_tokens - 1


def test_the_manuals_example_runs():
    manual = (Path(__file__).parents[2] / "docs" / "agent.md").read_text()
    exec(manual.split("```python")[1].partition("```")[0], names := {})
    assert names["simulator"].bills[-1].hit_rate > 0.9
