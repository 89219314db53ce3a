"""The real engine and `report`, against providers that do not behave as their profile says."""

import json
import random
from functools import cache

import pytest

from keepwarm import Engine, Settings
from keepwarm.runtime.folders import data_dir
from keepwarm.simulator import Simulator, VirtualClock
from tests.cli.test_probe import without
from tests.ledger.records import NOON, store
from tests.support.calls import assistant, claude, simulate, text, user

# Either way, enough calls are switched on for a verdict.
in_part_or_fully_on = pytest.mark.parametrize(("rollout", "conversations"), [(0.25, 60), (1, 20)])


def short_lived(clock):
    """Five minutes pass in one."""
    return Simulator(lambda: NOON + 5 * (clock() - NOON))


class DropsMarkers(Simulator):
    def respond(self, url, headers, body):
        plain = without(json.loads(body), "cache_control")
        return super().respond(url, headers, json.dumps(plain).encode())


class Evicts(Simulator):
    """Before three calls in ten, it loses all that it holds."""

    def __init__(self, clock):
        super().__init__(clock)
        self.chance, self.cache = random.Random(0), 0

    def respond(self, url, headers, body):
        self.cache += self.chance.random() < 0.3
        return super().respond(url, {**headers, "x-api-key": f"dummy-{self.cache}"}, body)


def played(provider, conversations, **settings):
    """Conversations of five turns, a minute and a half apart."""
    clock, records = VirtualClock(NOON), []
    engine, simulator = (
        Engine(Settings(secret="dummy-secret-for-tests", **settings), clock),
        provider(clock),
    )
    for name in range(conversations):
        messages = []
        for turn in range(5):
            messages.append(user(text(600, f"question {name} {turn}")))
            records.append(simulate(engine, simulator, claude(*messages)))
            messages.append(assistant("An answer."))
            clock.advance(90)
    return records


@cache
def true_saving(provider, conversations):
    off, on = played(provider, conversations, prompt_cache="off"), played(provider, conversations)
    return float(sum(each.cost for each in off) - sum(each.cost for each in on))


@pytest.fixture
def report(command):
    def run(provider, conversations, **settings):
        store(data_dir() / "ledger.db", *played(provider, conversations, **settings))
        data = json.loads(command("report", "--json")[1])
        return float(data["projected_saving"]), float(data["model_error"]), data["verdict"]

    return run


@in_part_or_fully_on
def test_a_provider_that_keeps_its_rules_earns_a_narrow_claim(report, rollout, conversations):
    claimed, error, verdict = report(Simulator, conversations, rollout=rollout)
    assert verdict == "saves"
    assert claimed == pytest.approx(true_saving(Simulator, conversations), rel=0.03)
    assert error < 0.05 * claimed


@in_part_or_fully_on
@pytest.mark.parametrize("provider", [short_lived, DropsMarkers])
def test_a_cache_that_saves_nothing_gets_no_claim(
    report, command, provider, rollout, conversations
):
    *_, verdict = report(provider, conversations, rollout=rollout)
    assert verdict == "cannot tell yet"
    assert "Cannot tell yet" in command("report")[1]


@in_part_or_fully_on
def test_evictions_widen_the_claim_until_it_holds_the_truth(report, rollout, conversations):
    claimed, error, _ = report(Evicts, conversations, rollout=rollout)
    assert error > 0.2 * claimed
    assert abs(claimed - true_saving(Evicts, conversations)) <= error


def test_shadow_cannot_see_a_gateway_drop_markers_and_says_so(report, command):
    claimed, _, verdict = report(DropsMarkers, 20, prompt_cache="shadow")
    assert (true_saving(DropsMarkers, 20), verdict) == (0, "untested")
    assert claimed > 0
    assert "documented" in command("report")[1]
