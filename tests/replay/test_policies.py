"""The JSON-free bills, against arithmetic and against the whole simulator."""

import json
import random

import pytest

from benchmarks import workloads
from keepwarm import Settings
from keepwarm.tools.replay.counts import Counted, traffic_from
from keepwarm.tools.replay.fixed import Biller, Policy, tools_system_tail
from keepwarm.tools.replay.foresight import Foresight
from keepwarm.tools.replay.peers import PEERS
from keepwarm.tools.replay.play import play
from keepwarm.tools.replay.traffic import TextRequest, Traffic

CLAUDE = "claude-sonnet-4-6"


def outlines(traffic):
    return [(request.at, request.outline()) for request in traffic]


def billed(biller, outlines):
    for at, outline in outlines:
        biller.add(at, outline)
    return biller.finish()


def repeated(*times):
    return traffic_from(Counted(at, 0, CLAUDE, 10_000, 10_000 * bool(at)) for at in times)


def seeded(seed, model=CLAUDE):
    """Conversations that grow, pause and sometimes rewrite their history."""
    rng, calls = random.Random(seed), []
    for chat in range(3):
        at, tokens, shared = chat * 5000, 6000, 0
        for _ in range(25):
            calls.append(Counted(at, chat, model, tokens, shared, 100))
            at += rng.choice([5, 20, 60, 400, 1000, 5000])
            shared = tokens // 64 * 64 if rng.random() < 0.85 else rng.randrange(2000, tokens)
            tokens = shared + rng.randrange(400, 2000)
    return traffic_from(calls, tools=2000), calls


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
    least = billed(Foresight(), outlines(repeated(*times)))
    assert least.units == pytest.approx(units * 10_000)


def test_fixed_pings_bridge_a_gap_and_are_wasted_after_the_last_turn():
    bill = billed(Biller(Policy(tools_system_tail, pings=2)), outlines(repeated(0, 400)))
    assert bill.pings == 3
    assert bill.units == pytest.approx((1.25 + 4 * 0.1) * 10_000)


@pytest.mark.parametrize("seed", range(3))
def test_nothing_costs_less_than_foresight(seed):
    traffic, calls = seeded(seed)
    least = billed(Foresight(), outlines(traffic))
    bills = [billed(Biller(policy), outlines(traffic)) for policy in PEERS.values()]
    bills += [play(traffic, Settings(keep_alive=on)) for on in (False, True)]
    assert least.tokens == sum(call.tokens for call in calls)
    assert least.share <= min(bill.share for bill in bills)


@pytest.mark.parametrize("seed", range(3))
def test_counts_are_billed_as_the_simulator_bills_their_text(seed):
    traffic, _ = seeded(seed)
    marked = []
    for request in traffic:
        body = json.loads(request.body) | {"cache_control": {"type": "ephemeral"}}
        marked.append(TextRequest(request.at, request.url, json.dumps(body).encode()))
    counted = billed(Biller(PEERS["Anthropic automatic"]), outlines(traffic))
    assert counted == play(Traffic(marked, 4), None)

    traffic, _ = seeded(seed, "gpt-5.6")
    assert billed(Biller(Policy(tools_system_tail)), outlines(traffic)) == play(traffic, None)


@pytest.mark.parametrize(
    ("name", "tokens"), [("documents", 12_025), ("per-customer", 4500), ("shuffled-tools", 11_080)]
)
def test_generated_workloads_have_their_stated_sizes(name, tokens):
    first = workloads.traffic(name, CLAUDE)[0].requests[0]
    assert first.outline().positions[-1].tokens == tokens
