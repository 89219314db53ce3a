"""The snippets in docs/frameworks.md, run with the real frameworks against the simulator."""

import asyncio
import os
import re
from pathlib import Path

import pytest

from keepwarm import hints
from keepwarm.simulator import Simulator
from tests.support.reported import assert_later_turns_are_read, assert_ledger_equals, report

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text(encoding="utf-8")
# Each block of Python, by the last heading above it.
SNIPPETS = dict(re.findall(r"^#+ ([^\n]+)\n\n```python\n(.*?)^```", PAGE, re.M | re.S))

RULES = " ".join(f"Rule {n}: answer in a few plain and polite words." for n in range(400))
QUESTIONS = ["Name a colour.", "Name a fruit.", "Name a river."]

streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def simulator(monkeypatch, tmp_path):
    """Points the SDKs at the simulator by their usual variables, with every tracer off."""
    for name in list(os.environ):
        if name.startswith(("LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_", "PYDANTIC_AI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    simulator = Simulator()
    with simulator.serve() as claude, simulator.serve() as gpt:
        config = tmp_path / "keepwarm.toml"
        config.write_text(
            f'providers.anthropic.base_url = "{claude}"\nproviders.openai.base_url = "{gpt}/v1"\n'
        )
        monkeypatch.setenv("KEEPWARM_CONFIG", str(config))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", claude)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{gpt}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "dummy")
        yield simulator


@pytest.fixture
def snippet(simulator):
    def run(heading, old="", new=""):
        code = SNIPPETS[heading]
        assert old in code
        for package in re.findall(r"^(?:from|import) (\w+)", code, re.M):
            pytest.importorskip(package, reason="install the test-frameworks extra")
        names = {}
        exec(code.replace(old, new), names)
        return names

    return run


@pytest.fixture
def check(simulator):
    """Called after a conversation, which must have run under the session hint "ticket"."""

    def check():
        assert len(simulator.bills) == len(QUESTIONS)
        # Claude reads nothing without markers. OpenAI rounds down to a step of 128 tokens.
        assert_later_turns_are_read(simulator.bills, share=0.9)
        assert_ledger_equals(simulator.bills)
        assert report("--session", "ticket")["calls"] == len(QUESTIONS)

    return check


def test_every_snippet_has_a_test():
    assert PAGE.count("```python") == len(SNIPPETS)
    assert list(SNIPPETS) == [
        "ChatAnthropic",
        "ChatOpenAI",
        "AnthropicModel",
        "OpenAIResponsesModel",
        "OpenAI Agents SDK",
    ]


@pytest.mark.parametrize("method", ["invoke", "stream", "ainvoke", "astream"])
@pytest.mark.parametrize(
    "source",
    [
        ("ChatAnthropic",),
        ("ChatOpenAI",),
        ("ChatOpenAI", "(model=", "(use_responses_api=True, model="),
    ],
    ids=["anthropic", "chat", "responses"],
)
def test_langchain(snippet, check, source, method):
    call = getattr(snippet(*source)["model"], method)

    async def ask(history):
        if method == "invoke":
            return call(history)
        if method == "ainvoke":
            return await call(history)
        chunks = list(call(history)) if method == "stream" else [c async for c in call(history)]
        return sum(chunks[1:], chunks[0])

    async def converse():
        history = [("system", RULES)]
        for question in QUESTIONS:
            history.append(("user", question))
            history.append(await ask(history))
            assert "simulated" in history[-1].text

    with hints(session="ticket"):
        asyncio.run(converse())
    check()


@streamed_and_not
@pytest.mark.parametrize(
    "source",
    [
        ("AnthropicModel",),
        ("OpenAIResponsesModel",),
        ("OpenAIResponsesModel", "OpenAIResponsesModel", "OpenAIChatModel"),
    ],
    ids=["anthropic", "responses", "chat"],
)
async def test_pydantic_ai(snippet, check, source, stream):
    agent, history = snippet(*source)["agent"], []
    with hints(session="ticket"):
        for question in QUESTIONS:
            options = {"instructions": RULES, "message_history": history}
            if stream:
                async with agent.run_stream(question, **options) as result:
                    output = await result.get_output()
            else:
                result = await agent.run(question, **options)
                output = result.output
            assert "simulated" in output
            history = result.all_messages()
    check()


@streamed_and_not
async def test_openai_agents(snippet, check, stream):
    names = snippet("OpenAI Agents SDK")
    runner, agent, history = names["agents"].Runner, names["agent"].clone(instructions=RULES), []
    with hints(session="ticket"):
        for question in QUESTIONS:
            history.append({"role": "user", "content": question})
            if stream:
                result = runner.run_streamed(agent, history)
                assert [event async for event in result.stream_events()]
            else:
                result = await runner.run(agent, history)
            assert "simulated" in result.final_output
            history = result.to_input_list()
    check()
