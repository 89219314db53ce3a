"""The real engine and `report`, against providers that do not behave as their profile says."""

import json
import random

import pytest

from keepwarm import Engine, Settings
from keepwarm.runtime.folders import data_dir
from keepwarm.simulator import Simulator, VirtualClock
from tests.cli.test_probe import without
from tests.ledger.records import NOON, store
from tests.support.calls import assistant, claude, simulate, text, user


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


def played(provider, **settings):
    """Sixty conversations of five turns, a minute and a half apart."""
    clock, records = VirtualClock(NOON), []
    engine, simulator = (
        Engine(Settings(secret="dummy-secret-for-tests", **settings), clock),
        provider(clock),
    )
    for name in range(60):
        messages = []
        for turn in range(5):
            messages.append(user(text(600, f"question {name} {turn}")))
            records.append(simulate(engine, simulator, claude(*messages)))
            messages.append(assistant("An answer."))
            clock.advance(90)
    return records


@pytest.fixture
def report(command):
    def run(provider, **settings):
        store(data_dir() / "ledger.db", *played(provider, **settings))
        data = json.loads(command("report", "--json")[1])
        true = sum(each.cost for each in played(provider, prompt_cache="off"))
        true -= sum(each.cost for each in played(provider))
        figures = float(true), float(data["projected_saving"]), float(data["model_error"])
        return *figures, data["verdict"], command("report")[1]

    return run


@pytest.mark.parametrize("rollout", [0.25, 1])
def test_a_provider_that_keeps_its_rules_earns_a_narrow_claim(report, rollout):
    true, claimed, error, verdict, _ = report(Simulator, rollout=rollout)
    assert verdict == "saves"
    assert claimed == pytest.approx(true, rel=0.03)
    assert error < 0.05 * claimed


@pytest.mark.parametrize("rollout", [0.25, 1])
@pytest.mark.parametrize("provider", [short_lived, DropsMarkers])
def test_a_cache_that_saves_nothing_gets_no_claim(report, provider, rollout):
    *_, verdict, words = report(provider, rollout=rollout)
    assert verdict == "cannot tell yet"
    assert "Cannot tell yet" in words


@pytest.mark.parametrize("rollout", [0.25, 1])
def test_evictions_widen_the_claim_until_it_holds_the_truth(report, rollout):
    true, claimed, error, *_ = report(Evicts, rollout=rollout)
    assert error > 0.2 * claimed
    assert abs(claimed - true) <= error


def test_shadow_cannot_see_a_gateway_drop_markers_and_says_so(report):
    true, claimed, _, verdict, words = report(DropsMarkers, prompt_cache="shadow")
    assert (true, verdict) == (0, "untested")
    assert claimed > 0
    assert "documented" in words
