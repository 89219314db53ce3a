"""Real frameworks against the simulator, with `instrument` alone or with a wrapped client."""

import asyncio
import json
import os
import re
from functools import partial
from pathlib import Path

import anthropic
import openai
import pytest
from fastapi.testclient import TestClient

import keepwarm
from keepwarm import hints
from keepwarm.clients import ambient
from keepwarm.clients.attempt import settled
from keepwarm.settings import Budgets
from keepwarm.simulator import Simulator
from tests.clients.sdks import BEDROCK_CLAUDE, CLAUDE, each, either_way
from tests.clients.test_upkeep import hurried  # noqa: F401
from tests.clients.upstream import AWS_KEY, AWS_SECRET, listening
from tests.support.reported import BUCKETS, assert_later_turns_are_read
from tests.support.servers import free_port, serving

RULES = " ".join(f"Rule {n}: answer in a few plain and polite words." for n in range(400))
QUESTIONS = ["Name a colour.", "Name a fruit.", "Name a river."]
GPT = "gpt-5.2"
MANUAL = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text("utf-8")

need = partial(pytest.importorskip, reason="install the test-frameworks extra")
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
instrumented = pytest.mark.parametrize("way", ["instrument"], indirect=True)


@pytest.fixture(autouse=True)
def urls(upstream, way, monkeypatch, tmp_path):
    """Points the SDKs at the simulator by their usual variables, with every tracer off."""
    for name in list(os.environ):
        if name.startswith(
            ("LANGCHAIN_", "LANGSMITH_", "LITELLM_", "LOGFIRE_", "OTEL_", "PYDANTIC")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    monkeypatch.setenv("LITELLM_MODE", "PRODUCTION")  # in which it looks for no .env file
    with listening(upstream.answer) as gpt, listening(upstream.answer) as bedrock:
        urls = {"anthropic": upstream.url, "openai": f"{gpt}/v1", "bedrock": bedrock}
        config = tmp_path / "keepwarm.toml"
        config.write_text("".join(f'providers.{p}.base_url = "{u}"\n' for p, u in urls.items()))
        monkeypatch.setenv("KEEPWARM_CONFIG", str(config))
        for provider in "anthropic", "openai":
            monkeypatch.setenv(f"{provider.upper()}_BASE_URL", urls[provider])
            monkeypatch.setenv(f"{provider.upper()}_API_KEY", "dummy")
        if way == "instrument":
            keepwarm.instrument()
        yield urls


@pytest.fixture
def check(upstream, records):
    """Called after a conversation, which must have run under the session hint "ticket"."""

    def check(edited=True):
        bills = upstream.simulator.bills
        assert [seen.edited for seen in upstream.seen] == [edited] * len(QUESTIONS)
        assert [record.session for record in records] == ["ticket"] * len(QUESTIONS)
        # Claude reads nothing without markers. OpenAI rounds down to a step of 128 tokens.
        assert_later_turns_are_read(bills, share=0.9)
        ledger = keepwarm.session_totals("ticket")
        assert (ledger.calls, ledger.partial, ledger.unreported) == (len(bills), 0, 0)
        for name in BUCKETS:
            assert getattr(ledger, name) == sum(getattr(bill, name) for bill in bills)

    return check


def langchain_model(api, way):
    if api == "anthropic":
        clients = way == "wrap" and {
            "client": keepwarm.wrap(anthropic.Anthropic()),
            "async_client": keepwarm.wrap(anthropic.AsyncAnthropic()),
            "require_finish_signal": True,
        }
        kind = need("langchain_anthropic").ChatAnthropic
        return kind(model=CLAUDE, max_tokens=1024, **clients or {})
    model = need("langchain_openai").ChatOpenAI(model=GPT, use_responses_api=api == "responses")
    if way == "wrap":
        model.root_client = keepwarm.wrap(model.root_client)
        model.root_async_client = keepwarm.wrap(model.root_async_client)
        model.client = model.root_client.chat.completions
        model.async_client = model.root_async_client.chat.completions
    return model


@pytest.mark.parametrize(
    ("way", "method"),
    [
        *(("instrument", method) for method in ("invoke", "stream", "ainvoke", "astream")),
        *(("wrap", method) for method in ("invoke", "astream")),
    ],
    indirect=["way"],
)
@pytest.mark.parametrize("api", ["anthropic", "chat", "responses"])
def test_langchain(check, api, way, method):
    call = getattr(langchain_model(api, way), method)

    async def converse():
        history = [("system", RULES)]
        for question in QUESTIONS:
            history.append(("user", question))
            reply = await settled(call(history))
            if "stream" in method:
                first, *rest = [chunk async for chunk in each(reply)]
                reply = sum(rest, first)
            assert "simulated" in reply.text
            history.append(reply)

    with hints(session="ticket"):
        asyncio.run(converse())
    check()


def pydantic_model(api, way):
    if way == "instrument":
        return f"anthropic:{CLAUDE}" if api == "anthropic" else f"openai-{api}:{GPT}"
    if api == "anthropic":
        client = keepwarm.wrap(anthropic.AsyncAnthropic())
        provider = need("pydantic_ai.providers.anthropic").AnthropicProvider(
            anthropic_client=client
        )
        return need("pydantic_ai.models.anthropic").AnthropicModel(CLAUDE, provider=provider)
    client = keepwarm.wrap(openai.AsyncOpenAI())
    provider = need("pydantic_ai.providers.openai").OpenAIProvider(openai_client=client)
    kind = getattr(need("pydantic_ai.models.openai"), f"OpenAI{api.title()}Model")
    return kind(GPT, provider=provider)


@either_way
@streamed_and_not
@pytest.mark.parametrize("api", ["anthropic", "responses", "chat"])
async def test_pydantic_ai(check, api, way, stream):
    agent, history = need("pydantic_ai").Agent(pydantic_model(api, way)), []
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


@either_way
@streamed_and_not
async def test_openai_agents(check, way, stream, monkeypatch):
    agents = need("agents")
    # Its defaults would otherwise outlive this test's server and event loop.
    monkeypatch.setattr("agents.models._openai_shared._default_openai_client", None)
    monkeypatch.setattr("agents.models.openai_provider._http_client", None)
    if way == "wrap":
        agents.set_default_openai_client(keepwarm.wrap(openai.AsyncOpenAI()), False)
    agent, history = agents.Agent(name="Assistant", model=GPT, instructions=RULES), []
    with hints(session="ticket"):
        for question in QUESTIONS:
            history.append({"role": "user", "content": question})
            if stream:
                result = agents.Runner.run_streamed(agent, history)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, history)
            assert "simulated" in result.final_output
            history = result.to_input_list()
    check()


ROUTES = {
    "anthropic": ("anthropic", f"anthropic/{CLAUDE}"),
    "openai": ("openai", f"openai/{GPT}"),
    "responses": ("openai", f"openai/responses/{GPT}"),
    "aiohttp": ("openai", f"aiohttp_openai/{GPT}"),
    "converse": ("bedrock", f"bedrock/converse/{BEDROCK_CLAUDE}"),
    "invoke": ("bedrock", f"bedrock/invoke/{BEDROCK_CLAUDE}"),
    "gemini": ("anthropic", "gemini/gemini-2.5-flash"),
}


@pytest.fixture
def ask_litellm(urls, monkeypatch):
    litellm = need("litellm")
    # Its connections would otherwise outlive their event loop.
    litellm.in_memory_llm_clients_cache.flush_cache()
    handler = litellm.main.base_llm_aiohttp_handler
    monkeypatch.setattr(litellm.main, "base_llm_aiohttp_handler", type(handler)())

    async def ask(route, history=None, *, transport="sync", stream=False):
        provider, model = ROUTES[route]
        monkeypatch.setattr(litellm, "disable_aiohttp_transport", transport == "httpx")
        options = {"api_key": "dummy"}
        if provider == "bedrock":
            options = {"aws_access_key_id": AWS_KEY, "aws_secret_access_key": AWS_SECRET}
            options["aws_region_name"] = "us-east-1"
        url = urls[provider] + ("/v1beta" if route == "gemini" else "")
        history = history or [message("system", RULES), message("user", QUESTIONS[0])]
        complete = litellm.completion if transport == "sync" else litellm.acompletion
        reply = await settled(complete(model, history, api_base=url, stream=stream, **options))
        if not stream:
            return reply.choices[0].message.content
        chunks = list(reply) if transport == "sync" else [chunk async for chunk in reply]
        assert not any(getattr(chunk, "usage", None) for chunk in chunks)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    return ask


def message(role, text):
    return {"role": role, "content": text}


@instrumented
@streamed_and_not
@pytest.mark.parametrize(
    ("route", "transport"),
    [
        *((route, "aiohttp") for route in ROUTES),
        *((route, "sync") for route in ROUTES if route != "aiohttp"),
        ("anthropic", "httpx"),
    ],
)
async def test_litellm(ask_litellm, check, upstream, route, transport, stream):
    history = [message("system", RULES)]
    with hints(session="ticket"):
        for question in QUESTIONS:
            history.append(message("user", question))
            answer = await ask_litellm(route, history, transport=transport, stream=stream)
            assert "simulated" in answer
            history.append(message("assistant", answer))
    check(edited=route != "gemini")
    assert {seen.signature_ok for seen in upstream.seen} == {ROUTES[route][0] == "bedrock" or None}


@instrumented
@pytest.mark.parametrize("transport", ["sync", "aiohttp"])
@pytest.mark.parametrize("route", ["anthropic", "converse"])
class TestLiteLLM:
    async def test_a_rejected_edit_is_withdrawn(
        self, ask_litellm, upstream, records, route, transport
    ):
        upstream.refuse = lambda seen: 400 if seen.edited else None
        await ask_litellm(route, transport=transport)
        assert [seen.edited for seen in upstream.seen] == [True, False]
        assert [(r.status, "fallback" in r.flags) for r in records] == [(200, True)]

    async def test_a_spent_budget_sends_nothing(self, ask_litellm, upstream, route, transport):
        budgets = Budgets(session_usd=0.000001)
        keepwarm.instrument(settings=keepwarm.Settings(budgets=budgets), session="s")
        await ask_litellm(route, transport=transport)
        with pytest.raises(openai.APIError, match="budget"):
            await ask_litellm(route, transport=transport)
        assert len(upstream.seen) == 1

    async def test_pings(self, ask_litellm, records, hurried, route, transport):  # noqa: F811
        keepwarm.instrument(settings=keepwarm.Settings(keep_alive=True))
        await ask_litellm(route, transport=transport)
        await hurried(ambient.current.runtime, records)
        assert [(r.kind, r.status) for r in records] == [("call", 200), *[("ping", 200)] * 2]


@instrumented
async def test_a_signature_of_unknown_making_is_left_whole(
    ask_litellm, upstream, records, monkeypatch
):
    monkeypatch.setattr("keepwarm.clients.everywhere.litellm._MODEL_SERVICES", ())
    monkeypatch.setattr("keepwarm.clients.everywhere.litellm._signers", {})
    await ask_litellm("converse")
    assert [(seen.edited, seen.signature_ok) for seen in upstream.seen] == [(False, True)]
    assert records[0].usage.total_input > 4000


@instrumented
async def test_a_call_that_litellm_sends_natively_gets_a_warning(urls, upstream, records, caplog):
    request = {"model": f"anthropic/{CLAUDE}", "max_tokens": 9, "messages": [message("user", "Hi")]}
    create = need("litellm").anthropic.messages.acreate
    await create(**request, api_base=urls["anthropic"], api_key="dummy")
    assert (len(upstream.seen), len(records)) == (1, 0)
    assert "messages calls, which LiteLLM sends from Rust" in caplog.text


@pytest.fixture(scope="module")
def litellm_proxy(tmp_path_factory):
    """A real one, with its cache of responses on, and the simulator behind it as Anthropic."""
    if not (program := os.environ.get("TEST_LITELLM")):
        pytest.skip("set TEST_LITELLM to the litellm program of litellm[proxy]")
    simulator, port, folder = Simulator(), free_port(), tmp_path_factory.mktemp("litellm")
    with simulator.serve() as url:
        model = {"model": f"anthropic/{CLAUDE}", "api_base": url, "api_key": "dummy"}
        config = {
            "model_list": [{"model_name": CLAUDE, "litellm_params": model}],
            "litellm_settings": {"cache": True, "cache_params": {"type": "local"}},
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        command = [program, "--config", folder / "config.yaml", "--host", "127.0.0.1"]
        variables = {
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
            "LITELLM_MODE": "PRODUCTION",
            "LITELLM_MASTER_KEY": "sk-dummy-key-of-the-test-proxy",
        }
        with serving([*command, "--port", port], port, folder, **variables) as proxy:
            yield simulator, proxy.url, variables["LITELLM_MASTER_KEY"]


@pytest.mark.parametrize("way", ["wrap"], indirect=True)
@pytest.mark.parametrize(
    ("profile", "ttl"), [("litellm", "5m"), ("litellm", "1h"), ("openai-compatible", "5m")]
)
@streamed_and_not
def test_claude_is_cached_through_a_litellm_proxy(litellm_proxy, records, profile, ttl, stream):
    simulator, url, key = litellm_proxy
    office = {"base_url": url, "profile": profile, "prompt_cache": "auto", "prompt_cache_ttl": ttl}
    settings = keepwarm.Settings(providers={"office": office})
    client = keepwarm.wrap(openai.OpenAI(base_url=url, api_key=key), settings=settings)
    options = {"stream_options": {"include_usage": True}} if stream and profile != "litellm" else {}

    def ask():
        reply = client.chat.completions.create(
            model=CLAUDE, messages=history, stream=stream, **options
        )
        return list(reply)

    history = [{"role": "system", "content": f"{profile} {ttl} {stream}. {RULES}"}]
    for question in QUESTIONS:
        history.append({"role": "user", "content": question})
        ask()
        history.append({"role": "assistant", "content": "Yes."})
    bills = list(simulator.bills)[-len(QUESTIONS) :]
    assert_later_turns_are_read(bills, share=0.9)
    assert list(bills[0].cache_write_by_ttl) == [ttl]
    for record, bill in zip(records, bills, strict=True):
        assert (record.miss, "fallback" in record.flags) == (None, False)
        for name in "uncached", "cache_read", "cache_write_by_ttl", "output":
            assert getattr(record.usage, name) == getattr(bill, name)

    del history[2:]  # the first request again, which the proxy answers by itself
    ask()
    assert simulator.bills[-1] is bills[-1]
    assert (records[-1].cost, records[-1].miss) == (0, None)


@instrumented
@pytest.mark.parametrize("method", ["call", "acall", "stream", "threads"])
@pytest.mark.parametrize("model", [f"anthropic/{CLAUDE}", f"openai/{GPT}"])
async def test_dspys_own_engine(upstream, records, urls, model, method):
    dspy = need("dspy")
    base = urls[model.partition("/")[0]]
    lm = dspy.LM(model, api_base=base, api_key="dummy", cache=False, num_retries=0)
    for _ in range(3):
        if method == "call":
            assert lm(RULES)
        elif method == "acall":
            assert await lm.acall(RULES)
        elif method == "stream":
            stream = dspy.streamify(lambda: dspy.Prediction(answer=lm(RULES)))
            assert [chunk async for chunk in stream()][-1].answer
        else:
            assert dspy.Parallel(num_threads=2)([(lm, (RULES,))])[0]
    bills = upstream.simulator.bills
    assert bills[-1].cache_read
    assert [(r.usage.cache_read, r.usage.output) for r in records] == [
        (bill.cache_read, bill.output) for bill in bills
    ]
    places = {(record.site.partition(":")[0], record.framework) for record in records}
    assert places == {("tests/clients/test_frameworks.py", "DSPy")}


@pytest.mark.parametrize(
    "example",
    re.findall(r"(?ms)^```python\n(.*?)^```", MANUAL),
    ids=lambda example: re.findall(r"(?m)^(?:from|import) (\w+)", example)[-2],
)
def test_the_manuals_examples(example, upstream, records, urls, monkeypatch):
    for package in re.findall(r"(?m)^(?:from|import) (\w+)", example):
        module = need(package)
        if package == "agents":  # its defaults would otherwise outlive this test's server
            monkeypatch.setattr("agents.models._openai_shared._default_openai_client", None)
            monkeypatch.setattr("agents.models.openai_provider._http_client", None)
        elif package == "dspy":
            options = {"api_base": urls["anthropic"], "api_key": "dummy", "cache": False}
            monkeypatch.setattr(module, "LM", partial(module.LM, **options))
    names = {"RULES": RULES}
    exec(example, names)
    if app := names.get("app"):
        TestClient(app).get("/ask?question=Hello", headers={"x-tenant": "acme"}).raise_for_status()

    [record] = records.wait_for(1)
    assert [seen.edited for seen in upstream.seen] == [True]
    assert record.usage.total_input == upstream.simulator.total().total_input
    assert record.tenant == ("acme" if "tenant" in example else None)
