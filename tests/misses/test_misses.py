"""Single cases, billed by the simulator."""

import json
from decimal import Decimal

import pytest

from keepwarm import Engine, Settings
from keepwarm.misses.diffs import first_difference
from keepwarm.simulator import Simulator, VirtualClock
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    RESPONSES,
    answer,
    assistant,
    claude,
    gpt,
    prepare,
    simulate,
    text,
    user,
)

ONE, TWO, THREE = (user(text(400, topic)) for topic in ("first", "second", "third"))
REPLY, NEXT_REPLY = assistant(text(200, "reply")), assistant(text(200, "next"))


def misses(*requests, gap=10, url=ANTHROPIC, **settings):
    clock = VirtualClock()
    engine, simulator = Engine(Settings(**settings), clock), Simulator(clock, bytes_per_token=4)
    found = []
    for request in requests:
        clock.advance(gap)
        found.append(simulate(engine, simulator, request, url).miss)
    return found


def test_a_clock_is_named_with_its_place_and_price():
    first, second = misses(
        claude(ONE, system="Time: 10:00:00\n" + text(2000)),
        claude(ONE, REPLY, TWO, system="Time: 10:00:10\n" + text(2000)),
    )
    assert first is None
    assert (second.cause, second.path, second.offset) == ("system_changed", "system", 12)
    assert (second.kind, second.lost_tokens) == ("clock", 2404)
    assert second.lost_usd == 2404 * (Decimal("3.75") - Decimal("0.30")) / 10**6
    assert "stabilize" in second.fix


def test_one_shots_that_differ_inside_the_system_text_miss_what_they_share():
    *_, miss = misses(*(claude(user(f"Q{n}"), system=f"{text(2000)}\nFor {n}.") for n in "ab"))
    assert (miss.cause, miss.offset) == ("system_changed", 8005)
    assert miss.lost_tokens == pytest.approx(2000, abs=10)


def test_a_first_word_that_varies_does_not_hide_the_application():
    _, miss = misses(*(claude(system=f"{day}. {text(3000)}") for day in ("Monday", "Tuesday")))
    assert (miss.cause, miss.offset) == ("system_changed", 0)


@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([claude(ONE), claude(TWO), claude(ONE, REPLY, THREE)], id="two chats"),
        pytest.param([claude(ONE), claude(ONE), claude(ONE, REPLY, TWO)], id="retry"),
        pytest.param(
            [
                claude(ONE),
                claude(ONE, REPLY, TWO),
                claude(ONE, REPLY, TWO, NEXT_REPLY, THREE),
                claude(ONE, REPLY, THREE),
                claude(ONE, NEXT_REPLY, TWO),
                claude(ONE, REPLY, TWO, NEXT_REPLY, THREE, REPLY, ONE),
            ],
            id="branches",
        ),
        pytest.param(
            [claude(ONE), claude(ONE, system=text(2000, "helper")), claude(ONE, REPLY, TWO)],
            id="sub-agent",
        ),
        pytest.param(
            [claude(ONE, REPLY, user(f"Question {n}")) for n in range(4)], id="worked examples"
        ),
        pytest.param(
            [claude(ONE, REPLY, user("Q")), claude(TWO, NEXT_REPLY, user("Q"))],
            id="other examples",
        ),
    ],
)
def test_what_is_not_a_miss(requests):
    assert not any(misses(*requests))


def test_a_sliding_window_is_trimming():
    turns = [ONE, REPLY, TWO, NEXT_REPLY, THREE, assistant("Done."), user("Thanks")]
    *_, miss = misses(
        claude(*turns[:1]), claude(*turns[:3]), claude(*turns[:5]), claude(*turns[2:])
    )
    assert (miss.cause, miss.kind) == ("history_changed", "trimming")
    assert miss.path == "messages[0].content"


def test_a_reminder_that_is_taken_back():
    question, reminder = ({"type": "text", "text": text(n, f"part {n}")} for n in (400, 50))
    turns = [user([question, reminder])], [user([question]), REPLY, TWO]
    marked = (claude(*each, cache_control={"type": "ephemeral"}) for each in turns)
    _, miss = misses(*marked, prompt_cache="off")
    assert (miss.cause, miss.path) == ("history_changed", "messages[0].content[0]")


def test_an_edited_conversation_keeps_its_id():
    clock = VirtualClock()
    engine, simulator = Engine(clock=clock), Simulator(clock)
    first = simulate(engine, simulator, claude(ONE, REPLY, TWO))
    second = simulate(engine, simulator, claude(user("Shorter."), REPLY, TWO, NEXT_REPLY, THREE))
    assert (second.conversation, second.miss.against) == (first.conversation, first.id)


@pytest.mark.parametrize("examples", [1, 3])
def test_calls_that_share_examples_and_a_closing_instruction_are_no_conversation(examples):
    def asked(topic):
        return user([{"type": "text", "text": said} for said in (text(100, topic), "One label.")])

    clock = VirtualClock()
    engine, simulator = Engine(clock=clock), Simulator(clock)
    shown = [each for n in range(examples) for each in (asked(f"case {n}"), assistant(f"L{n}"))]
    records = [simulate(engine, simulator, claude(*shown, asked(f"new {n}"))) for n in range(12)]
    assert len({record.conversation for record in records}) == 12
    assert not any(record.miss and record.miss.cause == "history_changed" for record in records)


@pytest.mark.parametrize("by_snapshot", [False, True])
def test_a_sliding_window_is_followed_though_every_turn_ends_alike(by_snapshot):
    engine, simulator, found = Engine(secret=b"shared"), Simulator(), set()
    turns = [ONE]
    for n in range(8):
        found.add(simulate(engine, simulator, claude(*turns[-7:])).conversation)
        turns += assistant(text(50, f"step {n}")), user("Go on.")
        if by_snapshot:
            saved, engine = engine.snapshot(), Engine(secret=b"shared")
            engine.restore(saved)
    assert len(found) == 1


def test_expiry_says_what_would_have_lasted():
    _, miss = misses(claude(ONE), claude(ONE, REPLY, TWO), gap=400)
    assert (miss.cause, miss.gap, miss.lost_tokens) == ("expired", 400, 2400)
    assert "1h" in miss.fix


def test_a_prefix_that_nobody_marks():
    _, miss = misses(claude(ONE), claude(TWO), prompt_cache="off")
    assert (miss.cause, miss.path, miss.lost_tokens) == (
        "not_marked",
        "system",
        pytest.approx(2000, abs=9),
    )
    assert miss.lost_usd == miss.lost_tokens * Decimal("2.70") / 10**6


@pytest.mark.parametrize("stabilize", [False, "split", True])
def test_shadow_finds_the_same_misses_as_off(stabilize):
    tools = [{"name": name, "description": text(600, name), "input_schema": {}} for name in "ba"]
    systems = (f"{text(3000)}\nUser: {n % 2} {text(40, str(n % 2))}" for n in range(8))
    requests = [claude(user(f"Q{n}"), system=each, tools=tools) for n, each in enumerate(systems)]

    def found(**settings):
        later = misses(*requests, gap=100, **settings)[1:]
        return [(miss.cause, miss.lost_tokens, miss.gap) for miss in later]

    assert found(prompt_cache="shadow", stabilize=stabilize) == found(prompt_cache="off")


def test_a_marked_prompt_under_the_minimum():
    system = [{"type": "text", "text": text(787), "cache_control": {"type": "ephemeral"}}]
    _, miss = misses(claude(user("a"), system=system), claude(user("b"), system=system))
    assert miss.cause == "below_minimum"
    assert "1,024" in miss.fix


def test_a_changed_cache_key():
    first, second = gpt(ONE, prompt_cache_key="a"), gpt(ONE, REPLY, TWO, prompt_cache_key="b")
    _, miss = misses(first, second, url=CHAT)
    assert (miss.cause, miss.path) == ("settings_changed", "prompt_cache_key")


def test_a_host_that_reports_no_cache_is_not_blamed():
    engine, reply = Engine(), {"usage": {"prompt_tokens": 2400, "completion_tokens": 1}}
    assert [answer(prepare(engine, gpt(ONE), CHAT), reply).miss for _ in range(2)] == [None] * 2


def test_the_providers_own_diagnosis_settles_what_we_cannot_see():
    engine = Engine(Settings(provider_diagnostics=True))
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 2400, "cache_read_input_tokens": 0}
    answer(prepare(engine, claude(ONE)), {"id": "msg_1", "usage": usage})
    call = prepare(engine, claude(ONE, REPLY, user("And?")))
    assert json.loads(call.body)["diagnostics"] == {"previous_message_id": "msg_1"}
    reason = {"type": "tools_changed", "cache_missed_input_tokens": 2300}
    miss = answer(call, {"usage": usage, "diagnostics": {"cache_miss_reason": reason}}).miss
    assert (miss.cause, miss.path, miss.lost_tokens) == ("tools_changed", "tools", 2300)


def test_a_stored_conversation_can_expire():
    clock = VirtualClock()
    engine = Engine(clock=clock)
    usage = {"input_tokens": 3000, "input_tokens_details": {"cached_tokens": 0}}
    first = {"model": "gpt-5.6", "input": [{"role": "developer", "content": text(3000)}, ONE]}
    answer(prepare(engine, first, RESPONSES), {"id": "resp_1", "usage": usage})
    clock.advance(4000)
    second = {"model": "gpt-5.6", "previous_response_id": "resp_1", "input": "Go on"}
    miss = answer(prepare(engine, second, RESPONSES), {"id": "resp_2", "usage": usage}).miss
    assert (miss.cause, miss.lost_tokens) == ("expired", 3000)


def test_instructions_that_are_never_cached_are_counted():
    request = {"model": "gpt-6.2", "instructions": text(1000), "input": "Hi"}
    assert answer(prepare(Engine(), request, RESPONSES)).uncacheable_tokens > 800


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("Today is Monday, 3 May 2027.", "Today is Tuesday, 4 May 2027.", "clock"),
        ("at 2026-12-31T23:59:59Z", "at 2027-01-01T00:00:00Z", "clock"),
        ("now=1798675200", "now=1798675260", "clock"),
        (
            "id 123e4567-e89b-12d3-a456-426614174000",
            "id 923e4567-e89b-12d3-a456-426614174000",
            "uuid",
        ),
        ("Step 9 of 20", "Step 10 of 20", "counter"),
        ("a\nb\nc", "b\na\nc", "reordering"),
        (text(200), text(50) + " [cut]", "trimming"),
        ("Be brief.", "Be thorough.", "other"),
    ],
)
def test_kinds_of_change(old, new, kind):
    assert first_difference(old, new).kind == kind


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("Id: req_011CUk3Jd9sLqZ.", "Id: req_011CUp7Xw81mNa.", "uuid"),
        ("Id: req_Ak3Jd9sLq1ZpX.", "Id: req_Ak3Jd9sLq2ZpX.", "uuid"),
        ("Call 41 of internationalization", "Call 42 of internationalization", "counter"),
        ("Where is it?\n[10:00:03]", "Where is it?", "clock"),
        ("Where is it? Please.", "Where is it?", "trimming"),
    ],
)
def test_opaque_ids_and_dropped_stamps_are_named(old, new, kind):
    assert first_difference(old, new).kind == kind


def test_the_user_is_not_blamed_for_a_key_that_keepwarm_moved():
    chats = [user(text(400, f"chat {n}")) for n in range(25)]
    later = [[], [REPLY, TWO], [REPLY, TWO, NEXT_REPLY, THREE]]
    found = misses(*(gpt(one, *rest) for rest in later for one in chats), gap=0.3, url=CHAT)
    fixes = {miss.fix for miss in found if miss}
    assert fixes
    assert all(fix.startswith("keepwarm moved") for fix in fixes)


def test_an_id_in_a_tool_gets_its_own_fix():
    tools = [[{"name": "a", "description": f"Run 0123456789abcde{n}"}] for n in "01"]
    _, miss = misses(claude(ONE, tools=tools[0]), claude(ONE, REPLY, TWO, tools=tools[1]))
    assert (miss.cause, miss.path, miss.kind) == ("tools_changed", "tools[0]", "uuid")
    assert miss.fix.startswith("Move the id from the tool")
