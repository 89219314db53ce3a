"""With any settings, traffic and provider, keepwarm costs at most 2% and ten prompts more.

Each case sends the same calls to two simulators that break their rules alike: through an engine
to one, and as they came to the other.
"""

import json
import random
from itertools import accumulate

import pytest

from keepwarm import Engine, Settings
from keepwarm.simulator import Faults, Simulator, VirtualClock
from tests.support.calls import ANTHROPIC, KEY, RESPONSES, text

NO_READS = Faults(evictions=1)
FAULTS = [None, NO_READS, Faults(evictions=0.6), Faults(lifetime=0.05), Faults(caches=30)]
MARKS = {
    ANTHROPIC: {"cache_control": {"type": "ephemeral"}},
    RESPONSES: {"prompt_cache_breakpoint": {"mode": "explicit"}},
}


def request(url, system, turns, is_marked=False):
    """`turns` are the user's and the assistant's texts in turn."""
    kind = "text" if url == ANTHROPIC else "input_text"
    said = [
        {"role": "assistant", "content": words}
        if number % 2
        else {"role": "user", "content": [{"type": kind, "text": words}]}
        for number, words in enumerate(turns)
    ]
    said[-1]["content"][0] |= MARKS[url] if is_marked else {}
    if url == ANTHROPIC:
        body = {"model": "claude-sonnet-4-6", "max_tokens": 9, "system": system, "messages": said}
    else:
        body = {"model": "gpt-5.6", "input": [{"role": "developer", "content": system}, *said]}
    return json.dumps(body).encode()


def traffic(rng, url):
    """Two phases, since what was learned in the first may be wrong in the second."""
    calls, start, is_marked = [], 0, rng.random() < 0.3
    for phase in range(2):
        apart, pause = rng.choice((0.1, 5, 400, 1200)), rng.choice((2, 60, 400, 2000))
        longest, systems = rng.choice((1, 2, 6)), rng.choice((1, 5, 1000))
        opening = rng.choice((20, 1500))
        for chat in range(120 // (longest + 1)):
            system, turns = text(1200, f"rules {rng.randrange(systems)}"), []
            pauses = (pause * rng.lognormvariate(0, 0.5) for _ in range(rng.randrange(longest)))
            for at in accumulate(pauses, initial=start + chat * apart):
                turns.append(text(100 if turns else opening, f"asked {phase} {chat} {at}"))
                calls.append((at, request(url, system, turns, is_marked)))
                turns.append("Done.")
        start = max(at for at, _ in calls)
    return sorted(calls)


def trimming_traffic(rng, url):
    """Chats that trim on every turn, in steps, or just once, and often many at a time."""
    calls, is_marked, turns = [], rng.random() < 0.5, rng.choice((8, 16))
    apart, pause = rng.choice((0.1, 30, 900)), rng.choice((5, 60, 280))
    window, step, is_once = rng.choice((3, 5)), rng.choice((1, 1, 2)), rng.random() < 0.4
    for chat in range(240 // turns):
        pauses = (pause * rng.lognormvariate(0, 0.3) for _ in range(turns - 1))
        history = []
        for turn, at in enumerate(accumulate(pauses, initial=chat * apart)):
            history.append(text(rng.choice((50, 600)), f"asked {chat} {turn}"))
            dropped = max(0, turn - window) // step * step
            kept = history[2 * (min(dropped, step) if is_once else dropped) :]
            calls.append((at, request(url, text(1200), kept, is_marked)))
            history.append(text(200, f"answered {chat} {turn}"))
    return sorted(calls)


class Trial:
    def __init__(self, url=ANTHROPIC, faults=None, **settings):
        self.url, self.clock, self.records = url, VirtualClock(), []
        self.engine, self.start = Engine(Settings(**settings), self.clock), self.clock()
        self.ours, self.theirs = Simulator(self.clock, seed=1), Simulator(self.clock, seed=1)
        self.break_rules(faults)

    def break_rules(self, faults):
        self.ours.faults = self.theirs.faults = faults

    def send(self, at, *bodies):
        """All of them are in flight before the first is billed."""
        while (due := self.engine.next_ping_at()) is not None and due < self.start + at:
            self.clock.set(max(due, self.clock()))
            self.answer(self.engine.due_pings())
        self.clock.set(max(self.start + at, self.clock()))
        for body in bodies:
            self.theirs.respond(self.url, KEY, body)
        self.answer([self.engine.prepare(self.url, KEY, body) for body in bodies])

    def answer(self, calls):
        for call in calls:
            reply = self.ours.respond(call.url, call.headers, call.body)
            assert reply.status == 200
            call.start(reply.status, reply.headers)
            call.feed(reply.body)
            self.records.append(call.finish())

    def assert_never_much_dearer(self):
        self.send(self.clock() - self.start + 86_400)  # the last pings are paid for too
        paid, own = (sum(bill.units for bill in each.bills) for each in (self.ours, self.theirs))
        prompt = sum(bill.total_input for bill in self.theirs.bills) / len(self.theirs.bills)
        assert paid <= 1.02 * own + 10 * prompt, f"{(paid - 1.02 * own) / prompt:.1f} prompts more"


@pytest.mark.parametrize("seed", range(36))
def test_on_random_traffic_settings_and_faults(seed):
    rng, trims = random.Random(seed), seed >= 24
    url = rng.choice((ANTHROPIC, RESPONSES))
    switches = ("keep_alive", "replace_markers", "retime_markers")
    settings = {name: rng.random() < 0.4 for name in switches} | {"defer_trims": trims}
    trial = Trial(url, rng.choice(FAULTS), stabilize=rng.choice((False, "split", True)), **settings)
    calls = (trimming_traffic if trims else traffic)(rng, url)
    turning_point, later = rng.randrange(len(calls)), rng.choice(FAULTS)
    for number, (at, body) in enumerate(calls):
        if number == turning_point:
            trial.break_rules(later)
        trial.send(at, body)
    trial.assert_never_much_dearer()


@pytest.mark.parametrize("url", MARKS)
@pytest.mark.parametrize("faults", [NO_READS, None])
def test_with_hundreds_of_calls_in_flight(url, faults):
    trial = Trial(url, faults)
    for wave in range(2):
        asked = (f"{wave} {n} {text(1200)}" for n in range(300))
        trial.send(wave * 400, *(request(url, "Answer.", [each]) for each in asked))
    trial.assert_never_much_dearer()


def test_when_many_chats_defer_one_trim_that_no_other_follows():
    """Each saves a rewrite, pays as much to carry the text, and then has the rewrite to pay."""
    trial, chats = Trial(defer_trims=True), [[] for _ in range(40)]
    system = [{"type": "text", "text": text(1200)} | MARKS[ANTHROPIC]]  # so markers save nothing
    for turn in range(15):
        for number, history in enumerate(chats):
            history.append(text(500 if turn < 4 else 5, f"asked {number} {turn}"))
            kept = history[2 * (turn >= 4) :]
            trial.send(turn * 50 + number, request(ANTHROPIC, system, kept, is_marked=True))
            history.append(text(1600 if turn < 1 else 5, f"answered {number} {turn}"))
    assert any("trims_deferred" in record.flags for record in trial.records)
    trial.assert_never_much_dearer()


def test_where_every_prompt_looks_like_a_new_application():
    trial, rng = Trial(), random.Random(1)
    for n in range(300):
        name, body = "".join(rng.choices("abcdefgh", k=12)), request(ANTHROPIC, text(1500), ["Hi"])
        tools = [{"name": name, "input_schema": {"type": "object"}}]
        trial.send(n, json.dumps(json.loads(body) | {"tools": tools}).encode())
    trial.assert_never_much_dearer()


@pytest.mark.parametrize("apart", [10, 1200])
def test_it_says_why_it_stood_down_and_resumes_once_the_provider_behaves(apart, caplog):
    trial = Trial(faults=NO_READS)
    for n in range(400):
        if n == 150:
            trial.assert_never_much_dearer()
            trial.break_rules(None)
            trial.start += 86_400
        trial.send(n * apart, request(ANTHROPIC, text(2000), [f"Question {n}"]))
    assert any("stood_down_unread" in record.flags for record in trial.records[:150])
    assert "has not read back what it billed" in caplog.text
    assert all(record.usage.cache_read for record in trial.records[-100:])


def test_prompts_too_short_to_cache_are_no_reason_to_stand_down():
    trial = Trial()
    for n in range(80):
        trial.send(n, request(ANTHROPIC, text(300), [text(400, f"asked {n}"), "Yes.", "Go on."]))
    assert not any(record.flags for record in trial.records)
