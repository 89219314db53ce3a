"""Budgets, as calls through the engine meet them."""

import json
import random
import struct
from contextlib import suppress
from decimal import Decimal

import pytest

from keepwarm import BudgetExceeded, Engine, Settings
from keepwarm.accounting.budgets import DAY, HOLD_SECONDS, SESSION_IDLE
from keepwarm.accounting.counters import Change, MemoryCounters, Spent
from keepwarm.formats import DIALECTS
from keepwarm.formats.document import Document
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.batches import CREATE, body_of, jsonl, succeeded
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    CONVERSE,
    KEY,
    RESPONSES,
    answer,
    claude,
    gpt,
    prepare,
    send,
    sse,
    text,
    user,
)

NOON = 20_800.5 * DAY
# $0.0084, and 18,600 tokens.
USAGE = {"input_tokens": 500, "cache_read_input_tokens": 18_000, "output_tokens": 100}


class World:
    def __init__(self, **budgets):
        self.clock, self.counters = VirtualClock(NOON), MemoryCounters()
        self.engine = Engine(Settings(budgets=budgets), self.clock, counters=self.counters)

    def open(self, request=None, key="dummy", url=ANTHROPIC, **hints):
        headers = {
            f"x-keepwarm-{name}": value for name, value in ({"session": "s"} | hints).items()
        }
        return prepare(self.engine, request or claude(), url, headers | {"x-api-key": key})

    def spend(self, request=None, usage=USAGE, **who):
        return answer(self.open(request, **who), {"type": "message", "usage": usage})

    def refusal(self, **who):
        try:
            answer(self.open(**who), status=500)
        except BudgetExceeded as error:
            return str(error)
        return None

    @property
    def today(self):
        return self.counters.read([f"day:{int(NOON // DAY)}"], NOON)[0]


@pytest.mark.parametrize(("limit", "refused"), [(18_600, True), (18_601, False)])
def test_cached_input_and_output_count(limit, refused):
    world = World(session_tokens=limit)
    world.spend()
    assert bool(world.refusal()) == refused


@pytest.mark.parametrize("other", [{"session": "t"}, {"tenant": "zeta"}, {"key": "another"}])
def test_a_session_is_one_name_of_one_tenant_on_one_account(other):
    world = World(session_tokens=1)
    world.spend(tenant="acme")
    assert world.refusal(tenant="acme")
    assert world.refusal(**{"tenant": "acme"} | other) is None


@pytest.mark.parametrize(
    ("budget", "warnings"), [("tenant_tokens", 1), ("tenant_usd", 1), ("day_usd", 0)]
)
def test_calls_that_a_tenant_budget_cannot_count_get_one_warning(budget, warnings, caplog):
    world = World(**{budget: 10**6})
    world.spend(tenant="acme")
    assert "no tenant" not in caplog.text
    world.spend()
    world.spend()
    assert caplog.text.count("no tenant") == warnings


def test_two_tenants_whose_chats_open_alike_are_two_conversations():
    world, opening = World(), [user("Hi"), {"role": "assistant", "content": "Hello!"}]
    first = world.spend(claude(opening[0]), tenant="a").conversation
    later = {name: world.spend(claude(*opening, user(name)), tenant=name) for name in "ba"}
    assert later["a"].conversation == first != later["b"].conversation


def test_a_refusal_names_the_budget_and_the_spend():
    world = World(tenant_usd=Decimal("0.01"))
    world.spend(tenant="acme")
    world.spend(tenant="acme", session="other")
    expected = "Tenant 'acme' has used $0.0168 of $0.01 (budgets.tenant_usd), so"
    assert expected in world.refusal(tenant="acme")
    assert world.refusal(tenant="zeta") is None
    assert world.refusal() is None


@pytest.mark.parametrize(
    ("budget", "lasts"),
    [("day_tokens", DAY / 2), ("tenant_tokens", DAY / 2), ("session_tokens", SESSION_IDLE)],
)
def test_when_a_budget_renews(budget, lasts):
    world = World(**{budget: 1})
    world.spend(tenant="acme")
    world.clock.advance(lasts - 1)
    assert world.refusal(tenant="acme")
    world.clock.advance(1)
    assert world.refusal(tenant="acme") is None


@pytest.mark.parametrize("budget", ["day_usd", "day_tokens"])
def test_a_budget_of_zero_refuses_the_first_call(budget):
    assert World(**{budget: 0}).refusal()


@pytest.mark.parametrize(
    ("model", "url", "dollars"),
    [
        ("claude-opus-9-1", ANTHROPIC, "0.105"),  # as Opus 4.1: $15 in and $75 out
        ("no-such-model", ANTHROPIC, "0.035"),
        ("qwen3-coder", "http://localhost:11434/v1/messages", "0"),
    ],
)
def test_an_unpriced_model_counts_at_its_familys_dearest_rate(model, url, dollars, caplog):
    world, usage = World(day_usd=1), {"input_tokens": 2000, "output_tokens": 1000}
    records = [world.spend(claude(model=model), usage, url=url) for _ in range(2)]
    assert world.today == Spent(6000, 2 * Decimal(dollars) * 10**12)
    assert records[0].cost is None
    is_assumed = dollars != "0"
    assert caplog.text.count("has no price") == is_assumed
    assert ("budget_price_assumed" in records[0].flags) == is_assumed


def test_a_tier_with_no_price_counts_at_the_standard_one():
    world = World(day_usd=1)
    assert world.spend(usage=USAGE | {"service_tier": "unheard-of"}).cost is None
    assert world.today.picodollars == 8_400_000_000


def test_a_lone_call_may_ask_for_more_than_is_left_and_others_then_wait_their_turn():
    world = World(day_usd=Decimal("0.10"))
    call = world.open(claude(max_tokens=64_000))
    assert "the most that open calls may cost" in world.refusal()
    answer(call, {"type": "message", "usage": USAGE})
    assert world.refusal() is None
    assert world.today == Spent(18_600, 8_400_000_000)


def test_a_call_holds_while_its_process_lives_and_then_counts_its_likely_cost():
    world = World(day_usd=Decimal("0.10"))
    world.open(claude(max_tokens=64_000))
    world.clock.advance(2 * HOLD_SECONDS)
    assert world.refusal()
    world.engine = Engine(world.engine.settings, world.clock, counters=world.counters)
    world.clock.advance(2 * HOLD_SECONDS)
    assert world.refusal() is None
    assert 2500 < world.today.tokens < 3500  # the prompt, and a reply of usual length


@pytest.mark.parametrize("seed", range(8))
def test_calls_that_overlap_pass_a_budget_by_one_at_the_most(seed):
    rng, world, budget = random.Random(seed), World(day_usd=Decimal("0.5")), Decimal("0.5")
    simulator, waiting, costs = Simulator(world.clock), [], []
    for _ in range(400):
        system = text(rng.choice([500, 3000, 9000]), f"topic {rng.randrange(30)}")
        request = claude(user("Hello"), system=system, max_tokens=rng.choice([100, 1000]))
        try:
            waiting.append(world.open(request))
        except BudgetExceeded:
            rng.shuffle(waiting)
            costs += [
                send(waiting.pop(), simulator).cost for _ in range(len(waiting) // 2 + 1) if waiting
            ]
    assert not waiting
    assert budget <= sum(costs) <= budget + max(costs)
    assert world.today.picodollars == sum(costs) * 10**12


@pytest.mark.parametrize(
    "request_",
    [
        claude(model="our-deployment", max_tokens=5000),
        claude(
            user([{"type": "document", "source": {"type": "url", "url": "https://example.com"}}])
        ),
    ],
    ids=["a name with no price", "a file of unknown length"],
)
def test_what_cannot_be_estimated_reserves_much(request_):
    world = World(day_usd=Decimal("0.10"))
    call = world.open(request_)
    assert world.refusal()
    answer(call, {"type": "message", "usage": USAGE})
    assert world.refusal() is None


def test_an_error_and_a_request_that_never_left_are_free():
    world = World(day_tokens=10**6)
    answer(world.open(), status=529)
    call = world.open()
    call.unsent = True
    assert call.finish().flags == ()
    assert world.today == Spent()


@pytest.mark.parametrize(
    ("error", "seconds", "is_free"),
    [
        (None, 0.01, True),
        (None, 30, False),
        (ConnectionRefusedError(), 30, True),
        (TimeoutError(), 0.01, False),
        (KeyboardInterrupt(), 0.01, False),
        (ConnectionResetError(), 30, False),
    ],
)
def test_where_a_program_does_not_say_whether_a_call_left_its_failure_does(error, seconds, is_free):
    world = World(day_tokens=10**6)
    call = world.open()
    world.clock.advance(seconds)
    with suppress(BaseException):
        try:
            if error:
                raise error
        finally:
            call.finish()
    assert (world.today == Spent()) == is_free


def aws(*events):
    payloads = (json.dumps(event).encode() for event in events)
    return b"".join(struct.pack(">III", len(p) + 16, 0, 0) + p + bytes(4) for p in payloads)


GOOGLE = "https://generativelanguage.googleapis.com/v1beta"
ERROR = {"error": {"message": "Overloaded"}}
# By address: a request, its framing, the events that open a reply, some output, and an error.
STREAMS = {
    ANTHROPIC: (
        claude(),
        sse,
        [{"type": "ping"}],
        {"type": "content_block_delta", "delta": {"text": "Hi"}},
        {"type": "error"} | ERROR,
    ),
    CHAT: (
        gpt(),
        sse,
        [{"choices": []}, {"choices": [{"delta": {"role": "assistant", "content": ""}}]}],
        {"choices": [{"delta": {"content": "Hi"}}]},
        ERROR,
    ),
    RESPONSES: (
        {"model": "gpt-5", "input": "Hello"},
        sse,
        [{"type": "response.created", "response": {"error": None}}],
        {"type": "response.output_item.added", "item": {}},
        {"type": "response.failed", "response": ERROR},
    ),
    f"{CONVERSE}-stream": (
        {"messages": [user([{"text": "Hello"}])]},
        aws,
        [{"role": "assistant"}],
        {"delta": {"text": "Hi"}},
        {"message": "Too many requests"},
    ),
    f"{GOOGLE}/models/gemini-2.5-flash:streamGenerateContent": (
        {"contents": [{"parts": [{"text": "Hello"}]}]},
        sse,
        [],
        {"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]},
        ERROR,
    ),
    f"{GOOGLE}/interactions": (
        {"model": "gemini-2.5-flash", "input": "Hello"},
        sse,
        [{"event_type": "interaction.created", "interaction": {}}],
        {"event_type": "step.delta", "delta": {"text": "Hi"}},
        {"event_type": "error"} | ERROR,
    ),
}


@pytest.mark.parametrize("url", STREAMS)
def test_an_error_event_is_free_only_before_any_output(url):
    world, (request, framed, opening, output, error) = World(day_usd=1), STREAMS[url]
    for events in [error], [*opening, error]:
        answer(world.open(request, url=url), framed(*events))
    assert world.today == Spent()
    record = answer(world.open(request, url=url), framed(*opening, output, error))
    assert "budget_estimated" in record.flags
    assert world.today.picodollars == record.budgeted.picodollars > 0


def test_a_background_response_that_nobody_reads_holds_for_a_day_at_the_most():
    world = World(session_usd=Decimal("0.10"))
    request = {"model": "gpt-5", "input": "Hello", "background": True, "max_output_tokens": 50_000}
    answer(world.open(request, url=RESPONSES), {"id": "resp_1", "status": "queued"})
    world.engine = Engine(world.engine.settings, world.clock, counters=world.counters)
    world.clock.advance(DAY - 1)
    with pytest.raises(BudgetExceeded):
        world.open(request, url=RESPONSES)
    world.clock.advance(1)
    world.open(request, url=RESPONSES)


def test_a_batch_holds_across_midnight_and_counts_on_the_day_that_it_is_read():
    world = World(day_tokens=20_000)
    answer(world.engine.prepare(CREATE, KEY, body_of([claude(max_tokens=9000)] * 2)), {"id": "b"})
    world.clock.advance(DAY * 0.6)
    assert "the most that open calls may cost" in world.refusal()
    answer(world.engine.prepare(f"{CREATE}/b/results", KEY, b""), jsonl([succeeded(0)]))
    world.spend()
    assert "29,700 of 20,000 tokens (budgets.day_tokens), so" in world.refusal()


def test_a_used_up_budget_refuses_embeddings():
    with pytest.raises(BudgetExceeded):
        World(day_usd=0).open({"input": "Hi"}, url="https://api.openai.com/v1/embeddings")


def test_a_call_that_is_sent_again_without_our_edits_counts_once():
    world = World(day_tokens=10**6)
    call = world.open()
    call.start(400, {})
    answer(call.fallback(), {"type": "message", "usage": USAGE})
    call.finish()
    assert world.today.tokens == 18_600


@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        (None, range(2000, 2600)),
        (sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]"), range(2000, 2600)),
    ],
    ids=["no reply", "no usage"],
)
def test_a_call_whose_usage_never_comes_counts_by_estimate_and_says_so(reply, tokens, caplog):
    world = World(day_usd=1)
    call = world.open(gpt(stream=True, max_tokens=300), url=CHAT)
    world.clock.advance(10)
    record = call.finish() if reply is None else answer(call, reply)
    assert (record.usage, record.cost) == (None, None)
    assert "budget_estimated" in record.flags
    assert "count an estimate" in caplog.text
    assert world.today.tokens in tokens
    assert world.today.picodollars > 0


def test_a_stream_that_is_cut_short_counts_the_output_that_went_by():
    world = World(day_tokens=10**6)
    start = {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 10, "output_tokens": 1}},
    }
    delta = {"type": "content_block_delta", "delta": {"text": "word " * 20}}
    answer(world.open(claude(max_tokens=2000)), sse(start, *[delta] * 500))
    assert world.today.tokens == 2010


@pytest.mark.parametrize(
    ("dialect", "request_", "limit"),
    [
        ("anthropic", {"max_tokens": 7}, 7),
        ("converse", {"inferenceConfig": {"maxTokens": 7}}, 7),
        ("openai-chat", {"max_completion_tokens": 7, "max_tokens": None, "n": 3}, 21),
        ("openai-chat", {"max_tokens": "7"}, None),
        ("openai-responses", {"max_output_tokens": 7}, 7),
        ("gemini", {"generation_config": {"maxOutputTokens": 7, "candidate_count": 2}}, 14),
        ("gemini", {"generationConfig": None}, None),
    ],
)
def test_each_format_gives_its_limit_on_output(dialect, request_, limit):
    assert DIALECTS[dialect].output_limit(Document.parse(json.dumps(request_).encode())) == limit


def test_memory_forgets_the_key_used_longest_ago():
    counters = MemoryCounters(limit=2)
    counters.add([Change(key, Spent(1), 9) for key in "ab"], 0)
    counters.read(["a"], 0)
    counters.add([Change("c", Spent(1), 9)], 0)
    assert counters.read(["a", "b", "c"], 0) == [Spent(1), Spent(), Spent(1)]
