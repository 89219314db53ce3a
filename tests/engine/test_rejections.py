"""Whom a rejected edit, or a lifetime billed short, is switched off for."""

import json
from pathlib import Path

import pytest

from keepwarm import Engine, Settings
from keepwarm.simulator import VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CONVERSE,
    KEY,
    answer,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    text,
    user,
)

OTHER_KEY = {"x-api-key": "another-dummy"}


def reject(engine, request):
    """One call to a provider that takes no marker on the system text."""
    call = prepare(engine, request)
    if "system[0]" in markers(call.body):
        call.start(400, {})
        call = call.fallback()
    return answer(call)


def is_marked(engine, words="New", headers=KEY):
    return "system[0]" in markers(prepare(engine, claude(user(words)), headers=headers).body)


@pytest.mark.parametrize(("url", "is_resent"), [(CONVERSE, True), (ANTHROPIC, False)])
def test_a_403_is_a_rejection_only_where_the_provider_refuses_markers_so(url, is_resent):
    converse = {"system": [{"text": text(2000)}], "messages": [user([{"text": "Hi"}])]}
    request = converse if url == CONVERSE else claude()
    call = prepare(Engine(), request, url)
    assert markers(call.body)
    call.start(403, {})
    instead = call.fallback()
    assert (instead and json.loads(instead.body)) == (request if is_resent else None)


def by_lessons(source, target):
    target.learn(source.take_lessons())


def by_snapshot(source, target):
    target.restore(source.snapshot())


def by_folded_lessons(source, target):
    by_lessons(source, spare := Engine())
    by_snapshot(spare, target)


sharing = pytest.mark.parametrize("share", [by_lessons, by_snapshot, by_folded_lessons])


@sharing
def test_rejections_reach_the_accounts_other_workers_and_no_other_account(share):
    clock = VirtualClock()
    one, two = Engine(clock=clock), Engine(clock=clock)
    for words in "abc":
        reject(one, claude(user(words)))
    share(one, two)
    for engine in one, two:
        assert not is_marked(engine)
        assert is_marked(engine, headers=OTHER_KEY)
    clock.advance(3601)
    assert is_marked(two)


@sharing
def test_a_conversations_pause_follows_it_to_another_worker(share):
    one, two = Engine(), Engine()
    reject(one, claude(user("a")))
    share(one, two)
    later = prepare(two, claude(user("a"), assistant([{"type": "x"}]), user("b")))
    assert list(markers(later.body)) == ["messages[2].content[0]"]
    assert is_marked(two)


def test_rejections_on_several_workers_add_up():
    workers = [Engine() for _ in range(3)]
    for worker, words in zip(workers, "abc", strict=True):
        reject(worker, claude(user(words)))
        lessons = worker.take_lessons()
        for other in workers:
            other.learn(lessons if other is not worker else [])
    assert not any(map(is_marked, workers))


def test_one_request_sent_again_and_again_is_resent_once_and_harms_no_other():
    engine = Engine()
    flags = [reject(engine, claude(user("a"))).flags for _ in range(5)]
    assert ["fallback" in each for each in flags] == [True, False, False, False, False]
    assert is_marked(engine)


@pytest.mark.parametrize("is_one_conversation", [True, False])
@pytest.mark.parametrize(
    "refused",
    [{"key"}, {"system"}, {"user"}, {"system", "user"}],
    ids=lambda kinds: "+".join(sorted(kinds)),
)
def test_only_the_kinds_of_edit_that_a_host_refuses_stay_off(refused, is_one_conversation):
    office = {"base_url": "https://llm.example.com/v1", "prompt_cache": "auto"}
    office["rules"] = {"routing": "prefix-key"}
    engine, rejections = Engine(Settings(providers={"office": office}), VirtualClock()), []
    for number in range(12):
        request = gpt(user("a" if is_one_conversation else f"{number}"), model="claude-sonnet-4-6")
        url, whole = "https://llm.example.com/v1/chat/completions", {"x-keepwarm-cache": "true"}
        call = prepare(engine, request, url, KEY | whole)
        body = json.loads(call.body)
        edits = {each["role"] for each in body["messages"] if markers(each)}
        edits |= {"key"} if "prompt_cache_key" in body else set()
        if edits & refused:
            rejections.append(number)
            call.start(400, {})
            call = call.fallback()
            assert json.loads(call.body) == request
        answer(call)
    assert edits == {"key", "system", "user"} - refused
    assert max(rejections) < 8


def test_one_long_conversation_harms_no_other():
    clock, messages = VirtualClock(), [user("a")]
    engine = Engine(clock=clock)
    for turn in range(8):
        reject(engine, claude(*messages))
        assert is_marked(engine)
        messages += assistant(f"Reply {turn}"), user(f"Question {turn}")
        clock.advance(1000)


def test_an_edit_that_works_between_its_rejections_stays_on():
    engine = Engine()
    for words in "abcde":
        assert "fallback" in reject(engine, claude(user(words))).flags
        answer(prepare(engine, claude(user(words * 2))))
    assert is_marked(engine)


def test_an_error_that_is_the_callers_own_blames_nothing(caplog):
    engine = Engine()
    for words in "abcd":
        call = prepare(engine, claude(user(words)))
        call.start(400, {})
        assert answer(call.fallback(), {}, 400).status == 400
    assert is_marked(engine, "a")
    assert "switched off" not in caplog.text


@sharing
@pytest.mark.parametrize(("headers", "buys_an_hour"), [(KEY, False), (OTHER_KEY, True)])
def test_a_lifetime_billed_short_reaches_that_accounts_other_workers(share, headers, buys_an_hour):
    clock = VirtualClock()
    one, two = Engine(Settings(prompt_cache_ttl="1h"), clock), Engine(clock=clock)
    split = {"ephemeral_5m_input_tokens": 2000}
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 2000, "cache_creation": split}
    assert "ttl_shorter" in answer(prepare(one, claude()), {"usage": usage}).flags
    share(one, two)
    asked, messages = set(), [user("A slow conversation")]
    for turn in range(8):
        call = prepare(two, claude(*messages), headers=headers)
        asked |= set(markers(call.body).values())
        answer(call)
        messages += assistant("Yes"), user(f"Turn {turn}")
        clock.advance(400)
    assert ("1h" in asked) is buys_an_hour


@pytest.mark.parametrize("kind", ["lesson", "snapshot"])
def test_what_the_first_release_stored_is_still_understood(kind):
    """Each file was written by 0.1.0, after one call that said "a"."""
    engine, data = Engine(), (Path(__file__).parents[1] / "released/0.1.0" / kind).read_bytes()
    if kind == "lesson":
        engine.learn([data])
    else:
        engine.restore(data)
    record = answer(prepare(engine, claude(user("a"), assistant("b"), user("c"))))
    assert record.conversation == "cff02466881b7424"
