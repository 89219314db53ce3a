"""Bills that are worked out from counts, against arithmetic and against the whole simulator."""

import json
import random

import pytest
from msgspec.structs import replace

from benchmarks import references, workloads
from benchmarks.made_up import Counted, traffic_from
from keepwarm import Settings
from keepwarm.providers.catalog import rules_for
from keepwarm.tools.replay.layouts import calls_of
from keepwarm.tools.replay.play import play
from keepwarm.tools.replay.policies import PEERS, Cache, Foresight, as_written, planned
from keepwarm.tools.replay.rows import Row
from keepwarm.tools.replay.traffic import TextRequest

CLAUDE = "claude-sonnet-4-6"
RULES = rules_for(CLAUDE)


def calls(counts):
    rows = [Row(c.at, str(c.conversation), c.model, c.tokens, c.shared, c.output) for c in counts]
    return calls_of(sorted(rows, key=lambda row: row.at), rules_for(counts[0].model))


def billed(cache, counts):
    for call in calls(counts):
        cache.send(call)
    return cache.outcome


def repeated(*times):
    return [Counted(at, 0, CLAUDE, 10_000, 10_000 * bool(at)) for at in times]


def seeded(seed, model=CLAUDE):
    """Conversations that grow, pause and sometimes rewrite their history."""
    rng, counts = random.Random(seed), []
    for chat in range(3):
        at, tokens, shared = chat * 5000, 6000, 0
        for _ in range(25):
            counts.append(Counted(at, chat, model, tokens, shared, 100))
            at += rng.choice([5, 20, 60, 400, 1000, 5000])
            shared = tokens // 64 * 64 if rng.random() < 0.85 else rng.randrange(2000, tokens)
            tokens = shared + rng.randrange(400, 2000)
    return counts


@pytest.mark.parametrize(
    ("times", "units"),
    [
        ([0], 1),
        ([0, 10, 20, 30, 40, 50], 1.25 + 5 * 0.1),
        ([0, 400], 1.25 + 0.1 + 0.1),  # one ping
        ([0, 3000, 6000], 2 + 2 * 0.1),
        ([0, 10, 20, 30, 40, 90_000], 1.25 + 4 * 0.1 + 1),
    ],
)
def test_foresight_takes_the_cheapest_way(times, units):
    assert billed(Foresight(RULES), repeated(*times)).units == pytest.approx(units * 10_000)


@pytest.mark.parametrize("seed", range(3))
def test_nothing_costs_less_than_foresight(seed):
    counts = seeded(seed)
    least = billed(Foresight(RULES), counts)
    bills = [billed(Cache(policy), counts) for policy in PEERS.values()]
    bills += [planned(calls(counts), Settings(keep_alive=on), "auto", 1e9) for on in (False, True)]
    assert least.tokens == sum(call.tokens for call in counts)
    assert least.share <= min(bill.share for bill in bills)
    assert least.share == pytest.approx(references.references(traffic_from(counts))[2], rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_counts_are_billed_as_the_simulator_bills_their_text(seed):
    def marked(request):
        body = json.loads(request.body) | {"cache_control": {"type": "ephemeral"}}
        return TextRequest(request.at, request.url, json.dumps(body).encode())

    traffic = traffic_from(counts := seeded(seed))
    simulated = play(replace(traffic, requests=[*map(marked, traffic)]), None)
    counted = billed(Cache(PEERS["Anthropic automatic"]), counts)
    assert counted.units == pytest.approx(simulated.units, rel=0.001)

    simulated = play(traffic_from(counts := seeded(seed, "gpt-5.6")), None)
    assert billed(Cache(as_written), counts).units == pytest.approx(simulated.units, rel=0.01)


@pytest.mark.parametrize("keep_alive", [False, True])
def test_counts_are_planned_as_the_engine_plans_their_text(keep_alive):
    counts, settings = seeded(0), Settings(keep_alive=keep_alive)
    counted, simulated = (
        planned(calls(counts), settings, "auto", 1e9),
        play(traffic_from(counts), settings),
    )
    assert counted.share == pytest.approx(simulated.share, rel=0.05)


def test_foresight_follows_the_blocks_that_a_long_sessions_calls_leave_out():
    times = [n * 10 + n // 40 * 2000 for n in range(200)]  # one hour's lifetime bridges each pause
    counts = [Counted(at, 0, CLAUDE, 5000 + n * 300, 4700 + n * 300) for n, at in enumerate(times)]
    least = billed(Foresight(RULES), counts).units
    assert 0.98 < least / billed(Cache(PEERS["pydantic-ai, LangChain at 1h"]), counts).units <= 1


def test_a_call_has_no_more_blocks_for_being_late_in_a_session():
    counts = [Counted(n * 10, 0, CLAUDE, 5000 + n * 300, 4700 + n * 300, 50) for n in range(1000)]
    sizes = [len(call.layout.blocks) for call in calls(counts)]
    assert sizes[100] == sizes[-1] < 50
    read = billed(Cache(PEERS["Anthropic automatic"]), counts).read
    assert read == sum(call.tokens for call in counts[:-1])


@pytest.mark.parametrize(
    ("name", "tokens"), [("documents", 12_025), ("per-customer", 4500), ("shuffled-tools", 11_080)]
)
def test_generated_workloads_have_their_stated_sizes(name, tokens):
    first = workloads.traffic(name, CLAUDE)[0].requests[0]
    assert references.read(first, workloads.BYTES_PER_TOKEN)[0].positions[-1].tokens == tokens
