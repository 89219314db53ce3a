"""`defer_trims`: what is put back, for whom, and what it saves."""

import json
import random
import re

import pytest
from click.testing import CliRunner

from keepwarm import Engine, Settings
from keepwarm.cli import app
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.simulator.requests import home_url
from keepwarm.simulator.translate import from_chat
from tests.support.calls import (
    ANTHROPIC,
    KEY,
    SONNET,
    answer,
    assistant,
    claude,
    markers,
    prepare,
    send,
    text,
    user,
)

FORMATS = {
    "anthropic": SONNET,
    "converse": "us.anthropic.claude-sonnet-4-6",
    "openai-chat": "deepseek-v4-flash",
    "openai-responses": "gpt-5.6",
    "gemini": "gemini-2.5-flash",
}
DATA = "A" * 6000
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}


class Program:
    def __init__(self, url=ANTHROPIC, **settings):
        self.url, self.clock, self.records = url, VirtualClock(), []
        self.engine = Engine(Settings(**{"defer_trims": True} | settings), self.clock)
        self.provider = Simulator(self.clock)

    def send(self, request, headers=None):
        """Returns the request that the provider got."""
        self.clock.advance(5)
        call = prepare(self.engine, request, self.url, KEY | (headers or {}))
        self.records.append(send(call, self.provider))
        return json.loads(call.body)

    def defers(self, *requests, **headers):
        """Whether the last of these goes with held text. It alone has the hints."""
        for request in requests[:-1]:
            self.send(request)
        self.send(requests[-1], {f"x-keepwarm-{name}": value for name, value in headers.items()})
        return "trims_deferred" in self.records[-1].flags

    def paid(self):
        return sum(bill.units for bill in self.provider.bills)


def chat(turns, name="chat"):
    """It ends with a question."""
    said = (text(300, f"<{name} {n}>") for n in range(2 * turns - 1))
    return [(assistant if n % 2 else user)(words) for n, words in enumerate(said)]


def windows(turns, name="chat", kept=9):
    return [chat(turn, name)[-kept:] for turn in range(1, turns + 1)]


def agent(steps, kept=4):
    messages = [user("Read the pages.")]
    for step in range(steps):
        call = {"id": f"c{step}", "type": "function"}
        call["function"] = {"name": "read", "arguments": f'{{"page": {step}}}'}
        result = text(800, f"<result {step}>") if step >= steps - kept else "[Removed]"
        messages.append(assistant(f"Step {step}.") | {"tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return messages


def in_format(messages, dialect):
    tools = [{"type": "function", "function": {"name": "read"}}]
    request = {"tools": tools, "messages": [{"role": "system", "content": text(3000)}, *messages]}
    return from_chat(request, dialect, FORMATS[dialect])[1]


def tags(request):
    """Of the messages that `chat` and `agent` make, in order."""
    return list(dict.fromkeys(re.findall(r"<[^>\"]+>", json.dumps(request))))


@pytest.mark.parametrize("dialect", FORMATS)
@pytest.mark.parametrize(
    "histories", [windows(14), list(map(agent, range(14)))], ids=["chat", "agent"]
)
def test_it_saves_in_every_format_and_counts_against_the_shorter_request(dialect, histories):
    url = home_url(dialect, FORMATS[dialect])
    on, off, shadow = Program(url), Program(url, defer_trims=False), Program(url, rollout=0)
    for request in (in_format(history, dialect) for history in histories):
        assert len(json.dumps(on.send(request))) < 2 * len(json.dumps(request))
        off.send(request)
        assert shadow.send(request) == request
    assert on.paid() < 0.8 * off.paid()
    for ours, own in zip(on.records, shadow.records, strict=True):
        assert ours.baseline.total_input == pytest.approx(own.usage.total_input, rel=0.02)
        assert 0.98 < ours.uncached_cost / own.uncached_cost < 1.02
        assert own.projected.total_input == pytest.approx(ours.usage.total_input, rel=0.02)
        assert not ("trims_deferred" in ours.flags and ours.miss)


def browsing(steps, full, trimmed):
    messages = [user("Find the cheapest flight.")]
    for step in range(steps):
        call = {"type": "tool_use", "id": f"c{step}", "name": "act", "input": {"step": step}}
        content = (full if step >= steps - 3 else trimmed)(step)
        acts = content[0]["type"] == "tool_result"
        messages += [assistant([call] if acts else text(60, f"act {step}")), user(content)]
    return claude(*messages)


def said(words):
    return {"type": "text", "text": words}


def result(step, *content):
    return [{"type": "tool_result", "tool_use_id": f"c{step}", "content": list(content)}]


def page(step):
    return said(text(600, f"page {step}"))


@pytest.mark.parametrize(
    ("full", "trimmed", "is_deferred"),
    [
        (lambda n: [page(n)], lambda n: [said("(omitted)")], True),
        (lambda n: [page(n), IMAGE], lambda n: [said("(omitted)")], True),
        (lambda n: [IMAGE, page(n)], lambda n: [page(n)], True),
        (lambda n: [said(f"Page {n}"), IMAGE], lambda n: [said(f"Page {n}"), said("[x]")], True),
        (lambda n: result(n, page(n), IMAGE), lambda n: result(n, page(n)), True),
        (lambda n: [page(n)], lambda n: [said(text(400, "reworded"))], False),
        (lambda n: [said(f"My PIN is {n}"), IMAGE], lambda n: [said("x")], False),
        (lambda n: result(n, page(n)), lambda n: result(n, page(-n - 1)), False),
    ],
)
def test_old_pages_and_screenshots(full, trimmed, is_deferred):
    requests = [browsing(steps, full, trimmed) for steps in range(5)]
    assert Program().defers(*requests) is is_deferred


def but(messages, index, message):
    return [*messages[:index], message, *messages[index + 1 :]]


NEXT = windows(6)[-1]
OTHER_CHANGES = {
    "a reworded question": claude(*but(NEXT, 2, user(text(280, "reworded")))),
    "a shortened reply": claude(*but(NEXT, 1, assistant("Yes."))),
    "a summary for the oldest turns": claude(*but(NEXT, 0, user("Summary: little."))),
    "a summary before them": claude(user("Summary: little."), assistant("Noted."), *NEXT),
    "a redaction in the latest turn": claude(*but(NEXT, 6, user("[Redacted]"))),
    "one message taken from the middle": claude(*NEXT[:2], *NEXT[3:]),
    "new system text": claude(*NEXT, system=text(2000, "other")),
    "new tools": claude(*NEXT, tools=[{"name": "a", "input_schema": {"type": "object"}}]),
}


@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_no_other_change_is_held_back(change):
    assert not Program().defers(*(claude(*each) for each in windows(5)), OTHER_CHANGES[change])


@pytest.mark.parametrize("hint", [{}, {"tenant": "b"}, {"session": "b"}, {"cache": "0"}])
def test_text_stays_with_its_tenant_and_session(hint):
    assert Program().defers(*(claude(*each) for each in windows(6)), **hint) is (not hint)


def test_a_short_opening_is_no_stub_for_another_persons_long_one():
    """Both get a canned reply and say yes, and another worker has served the second so far."""
    alice, scripted = user(text(400, "Alice")), [assistant(text(3000, "canned")), user("Yes")]
    bob = claude(user("I am Bob."), *scripted, assistant("Done, Bob."), user("Thanks"))
    assert not Program().defers(claude(alice), claude(alice, *scripted), bob)


def test_text_stays_with_its_account_and_its_worker():
    program, other = Program(), Program()
    program.defers(*(claude(*each) for each in windows(5)))
    assert tags(program.send(claude(*NEXT), {"x-api-key": "other"})) == tags(NEXT)
    saved = [program.engine.snapshot(), *program.engine.take_lessons()]
    assert not any(b"<chat" in each for each in saved)
    other.engine.restore(saved[0])
    assert tags(other.send(claude(*NEXT))) == tags(NEXT)


def test_cache_false_forgets_what_was_held():
    program, requests = Program(), [claude(*each) for each in windows(8)]
    assert program.defers(*requests[:6])
    assert not program.defers(requests[6], cache="0")
    assert not program.engine.memory.past_edits.histories.items()
    assert not program.defers(requests[7])


def test_a_cold_cache_takes_the_trim():
    program, requests = Program(), [claude(*each) for each in windows(7)]
    assert program.defers(*requests[:6])
    program.clock.advance(4000)
    assert not program.defers(requests[6])


@pytest.mark.parametrize("thinking", ["adaptive", "disabled"])
def test_no_thinking_is_signed_over_held_text(thinking):
    options = {"model": "claude-sonnet-5-5", "thinking": {"type": thinking}}
    is_deferred = Program().defers(*(claude(*each, **options) for each in windows(6)))
    assert is_deferred is (thinking == "disabled")


def test_it_stays_within_the_context():
    program = Program(models={SONNET: {"rules": {"context": 4500}}})
    assert not program.defers(*(claude(*each) for each in windows(6)))


def test_it_stays_within_twenty_images():
    def shown(step):
        return [IMAGE] * 6 + [page(step)]

    assert not Program().defers(*(browsing(n, shown, lambda n: [page(n)]) for n in range(5)))


@pytest.mark.parametrize("status", [400, 413])
def test_a_rejection_falls_back_and_switches_it_off(status):
    program, requests = Program(), [claude(*each) for each in windows(7)]
    program.defers(*requests[:5])
    call = prepare(program.engine, requests[5])
    assert tags(json.loads(call.body)) == tags(chat(6))
    call.start(status, {})
    assert json.loads(call.fallback().body) == requests[5]
    assert "trims_deferred" not in send(call.current, program.provider).flags
    assert not program.defers(requests[6])


def test_a_retry_with_a_token_has_the_first_tries_history():
    program = Program()
    *_, first = [program.send(claude(*each)) for each in windows(6)]
    retry = prepare(program.engine, claude(*NEXT, fallback_credit_token="token"))
    assert json.loads(retry.body)["messages"] == first["messages"] != NEXT
    answer(retry)


def test_held_messages_lose_the_markers_that_the_caller_has_moved_on():
    program = Program()
    for history in windows(12):
        for at in range(0, len(history), 4):
            marked = said(history[at]["content"]) | {"cache_control": {"type": "ephemeral"}}
            history[at] = user([marked])
        assert len(markers(program.send(claude(*history)))) <= 4
    assert sum("trims_deferred" in record.flags for record in program.records) > 3


@pytest.mark.parametrize("stabilize", ["split", True])
def test_it_works_beside_stabilize(stabilize):
    def system(turn):
        return f"Current time: 10:{turn + 10 if stabilize is True else 10}:00\n{text(2000)}"

    requests = (claude(*each, system=system(turn)) for turn, each in enumerate(windows(7)))
    assert Program(stabilize=stabilize).defers(*requests)


def test_stabilize_previews_it(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPWARM_DEFER_TRIMS", "true")
    file = tmp_path / "requests.jsonl"
    file.write_text("".join(json.dumps(claude(*each)) + "\n" for each in windows(10)))
    shown = json.loads(CliRunner().invoke(app, ["stabilize", str(file), "--json"]).output)
    assert shown["changes"][0]["edits"][0]["kind"] == "trims_deferred"
    assert shown["simulated_cost"]["stabilized"] < shown["simulated_cost"]["without"]


@pytest.mark.parametrize("seed", range(12))
def test_conversations_that_are_alike_never_exchange_text(seed):
    """They follow one script but for a few secrets, on two workers, with retries and rewinds."""
    rng, workers = random.Random(seed), [Program(), Program()]
    workers[1].clock = workers[1].engine.clock = workers[0].clock
    workers[1].provider = workers[0].provider
    kept, secrecy = rng.choice((5, 7, 9)), rng.choice((0, 0.1, 0.5))
    chats = [chat(1, rng.choice(("script", f"secret {n}"))) for n in range(4)]
    chats.append(chat(1, "alone"))
    for _ in range(90):
        history = chats[number := rng.randrange(len(chats))]
        worker, other = workers if rng.random() < 0.85 else workers[::-1]
        sent = worker.send(claude(*history[-kept:]))
        other.engine.learn(worker.engine.take_lessons())

        # All of it is this conversation's, in order, and it ends with the caller's request.
        assert len(sent["messages"]) >= len(history[-kept:])
        assert tags(sent) == tags(history)[-len(sent["messages"]) :]

        if (luck := rng.random()) < 0.05 and len(history) > 4:
            del history[-4:]
        elif luck > 0.1:
            for speaker in assistant, user:
                name = f"secret {number}" if number == 4 or rng.random() < secrecy else "script"
                history.append(speaker(text(300, f"<{name} {len(history)}>")))
    assert any("trims_deferred" in record.flags for each in workers for record in each.records)
