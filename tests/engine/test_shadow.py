"""Shadow and rollout, against the simulator."""

import json
import random
from decimal import Decimal

import pytest

from benchmarks import shadow, workloads
from keepwarm import Engine, KeepwarmError, Settings
from keepwarm.engine.values import Relayed
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.traffic import TextRequest, Traffic
from tests.support.calls import (
    ANTHROPIC,
    CHAT,
    KEY,
    answer,
    assistant,
    claude,
    gpt,
    markers,
    prepare,
    send,
    simulate,
    text,
    user,
)
from tests.support.upkeep import insist

THINKING = {"type": "adaptive"}
SHADOW = Settings(prompt_cache="shadow")


def chat(name, turns, **more):
    history = [user(f"Question of {name}")]
    for turn in range(turns):
        history += [assistant(text(200, f"{name} {turn}")), user(f"Go on, {name} {turn}.")]
    return claude(*history, **more)


def random_traffic(seed, model):
    """Chats with their own pace, some under a clock, that share two system prompts."""
    rng, requests = random.Random(seed), []
    url, build = (ANTHROPIC, claude) if model.startswith("claude") else (CHAT, gpt)
    for number in range(25):
        at, history, clock = rng.uniform(0, 9000), [], rng.random() < 0.3
        system, pace = text(rng.choice([1500, 4000]), "rules"), rng.choice([10, 100, 500])
        for turn in range(rng.randint(1, 8)):
            history.append(user(text(rng.randint(20, 900), f"user {number} {turn}")))
            now = f"Current time: 2026-12-31T10:{int(at) // 60 % 60:02}:{int(at) % 60:02}Z\n"
            body = build(*history, model=model, system=now * clock + system)
            requests.append(TextRequest(at, url, json.dumps(body).encode()))
            history.append(assistant(text(rng.randint(20, 400), f"reply {number} {turn}")))
            at += rng.expovariate(1 / pace)
    return Traffic(sorted(requests, key=lambda request: request.at), rng.choice([3.2, 4, 4.6]))


@pytest.mark.parametrize(
    ("seed", "model", "settings", "marked"),
    [
        (1, "claude-sonnet-4-6", {}, False),
        (1, "claude-sonnet-4-6", {}, True),
        (2, "claude-sonnet-4-6", {"stabilize": True}, False),
        (2, "claude-sonnet-4-6", {"stabilize": True}, True),
        (3, "claude-opus-4-8", {"keep_alive": True}, False),
        (3, "claude-opus-4-8", {"keep_alive": True}, True),
        (4, "claude-sonnet-4-6", {"retime_markers": True}, True),
        (4, "claude-sonnet-4-6", {"replace_markers": True}, True),
        (5, "gpt-5.6", {"stabilize": True}, False),
        (5, "gpt-5.6", {"stabilize": True}, True),
        (6, "gpt-4.1", {"stabilize": True}, False),  # which takes no markers
    ],
)
def test_the_projected_saving_is_the_true_one(seed, model, settings, marked):
    traffic = random_traffic(seed, model)
    traffic = shadow.with_fixed_markers(traffic) if marked else traffic
    true, in_shadow, in_rollout, fully_on = shadow.savings(traffic, **settings)
    assert [in_shadow, fully_on] == pytest.approx([true, true], abs=0.02)
    assert in_rollout == pytest.approx(true, abs=0.03)


def test_a_rollout_on_shared_documents_where_only_breakpoints_are_found():
    traffic, _ = workloads.traffic("documents", "gpt-5.6")
    traffic = shadow.with_fixed_markers(Traffic(traffic.requests[:60], traffic.bytes_per_token))
    true, _, in_rollout, _ = shadow.savings(traffic)
    assert in_rollout == pytest.approx(true, abs=0.03)


def test_the_callers_breakpoints_take_a_lifetime_that_is_set_for_the_request():
    traffic = shadow.with_fixed_markers(workloads.traffic("tenants", "gpt-5.6")[0])
    true, *claimed = shadow.savings(traffic)
    assert claimed == pytest.approx([true] * 3, abs=0.005)


def test_on_a_real_session_it_claims_only_what_the_callers_markers_leave():
    traffic, _ = workloads.traffic("aider", "claude-sonnet-4-6")
    true, in_shadow, *_ = shadow.savings(shadow.with_fixed_markers(traffic))
    assert in_shadow == pytest.approx(true, abs=0.02)
    assert true > 0.1


@pytest.mark.parametrize(
    ("mode", "bill"), [("shadow", "baseline_cost"), ("auto", "projected_cost")]
)
def test_one_of_the_two_figures_is_the_bill(mode, bill):
    records = shadow.records_of(random_traffic(7, "claude-sonnet-4-6"), prompt_cache=mode)
    assert [getattr(record, bill) for record in records] == [record.cost for record in records]
    assert shadow.total(records, "projected_cost") < shadow.total(records, "baseline_cost")
    assert {"shadow" in record.flags for record in records} == {mode == "shadow"}


def test_a_long_file_does_not_make_the_text_before_it_look_long():
    engine = Engine(SHADOW)
    for name in "ab":
        file = {"type": "document", "source": {"type": "url", "url": f"https://example.com/{name}"}}
        call = prepare(engine, claude(user([file]), system=text(3000)))
        record = answer(call, {"usage": {"input_tokens": 53_000, "cache_read_input_tokens": 0}})
    assert record.projected.cache_read == pytest.approx(3000, rel=0.2)


@pytest.mark.parametrize(("tokens", "doubted"), [(1000, True), (1050, True), (1300, False)])
def test_a_prefix_too_near_the_minimum_to_tell_counts_toward_the_error(tokens, doubted):
    engine, simulator = Engine(SHADOW), Simulator(bytes_per_token=4)
    for name in "abc":
        record = simulate(engine, simulator, claude(user(text(500, name)), system=text(tokens)))
    assert bool(record.model_error) == doubted


def test_a_model_with_no_minimum_is_projected_with_no_fault(caplog):
    settings = Settings(
        prompt_cache="shadow", models={claude()["model"]: {"rules": {"minimum": 0}}}
    )
    assert simulate(Engine(settings), Simulator(), claude()).projected.cache_write
    assert not caplog.records


def test_with_caching_off_nothing_is_projected():
    record = simulate(Engine(Settings(prompt_cache="off")), Simulator(), claude())
    assert (record.baseline_cost, record.projected_cost) == (record.cost, None)


def test_what_shadow_learns_is_used_from_the_first_call_that_is_on():
    clock = VirtualClock()
    watching, simulator = Engine(SHADOW, clock), Simulator(clock)
    for number in range(20):
        simulate(watching, simulator, claude(user(text(500, f"job {number}"))))
        clock.advance(1200)
    on = Engine(clock=clock)
    on.restore(watching.snapshot())
    assert markers(prepare(on, claude(user(text(500, "new")))).body) == {"system[0]": "1h"}
    record = simulate(on, simulator, claude(user(text(500, "new"))))
    assert record.estimated_read == 0  # the entries that it imagined are not taken for real


@pytest.mark.parametrize(("cap", "pings"), [(10, 3), (Decimal("0.0015"), 2), (0, 0)])
def test_pings_are_projected_under_their_cap_and_never_sent(monkeypatch, cap, pings):
    insist(monkeypatch, pings=3)
    clock = VirtualClock()
    settings = Settings(prompt_cache="shadow", keep_alive=True, keep_alive_daily_usd=cap)
    engine, simulator = Engine(settings, clock), Simulator(clock)
    first = simulate(engine, simulator, chat("a", 0))
    clock.advance(1000)
    assert (engine.next_ping_at(), engine.due_pings()) == (None, [])
    second = simulate(engine, simulator, chat("a", 1))
    each = first.usage.total_input * Decimal("0.3e-6")
    assert (second.projected_ping_cost or 0) == pytest.approx(pings * each, rel=Decimal("0.02"))
    assert bool(second.projected.cache_read) == (pings == 3)
    with pytest.raises(KeepwarmError, match="In shadow"):
        engine.prepare_warming(ANTHROPIC, KEY, json.dumps(claude()).encode())


@pytest.mark.parametrize("held", [False, True])
def test_parallel_calls_are_never_held_and_would_have_written_once_if_they_were(held):
    engine = Engine(Settings(prompt_cache="shadow", hold_parallel=held))
    calls = [prepare(engine, chat(name, 0)) for name in "abcd"]
    assert [call.hold(print) for call in calls] == [None] * 4
    reads = [bool(send(call, Simulator()).projected.cache_read) for call in calls]
    assert reads == [False, held, held, held]


@pytest.mark.parametrize(("words", "is_held"), [(300, False), (3000, True)])
def test_a_call_would_have_been_held_only_where_it_really_is(words, is_held):
    def overlapping(mode):
        engine, simulator = Engine(Settings(prompt_cache=mode, hold_parallel=True)), Simulator()
        opening, turns = chat("a", 0), [assistant("Yes?"), user(text(words))]
        simulate(engine, simulator, opening)
        longer = opening | {"messages": opening["messages"] + turns}
        return [prepare(engine, longer) for _ in range(2)], simulator

    calls, _ = overlapping("auto")
    assert [call.hold(print) is not None for call in calls] == [False, is_held]
    calls, simulator = overlapping("shadow")
    first, second = (send(call, simulator).projected.cache_read for call in calls)
    assert (second > first + words / 2) == is_held


def switched_on(engine, turns, names=range(300)):
    simulator = Simulator()
    records = {name: simulate(engine, simulator, chat(name, turns)) for name in names}
    return {name for name, record in records.items() if "shadow" not in record.flags}


def test_a_conversations_group_is_the_same_on_any_worker_and_at_any_turn():
    def worker(share, secret=b"fleet"):
        return Engine(Settings(rollout=share), secret=secret)

    tenth = switched_on(worker(0.1), turns=0)
    assert 15 < len(tenth) < 45
    assert switched_on(worker(0.1), turns=3) == tenth
    assert switched_on(worker(0.5), turns=1) > tenth
    assert switched_on(worker(0.1, b"another"), turns=0) != tenth


def test_a_session_keeps_its_group_whatever_its_messages():
    engine, groups = Engine(Settings(rollout=0.5)), {}
    for session in range(20):
        headers = KEY | {"x-keepwarm-session": str(session)}
        calls = [prepare(engine, chat(name, 0), headers=headers) for name in "abc"]
        groups[session] = {bool(markers(call.body)) for call in calls}
    assert set(map(frozenset, groups.values())) == {frozenset([True]), frozenset([False])}


def test_a_conversation_whose_first_message_is_edited_keeps_its_group():
    engine, simulator = Engine(Settings(rollout=0.5)), Simulator()
    for name in range(20):
        before, after = chat(name, 4), chat(name, 5)
        after["messages"][0] = user(f"Edited question of {name}")
        records = [simulate(engine, simulator, request) for request in (before, after)]
        assert len({"shadow" in record.flags for record in records}) == 1


@pytest.mark.parametrize("shares", [(0, 1, 0), (1, 0, 1), (0.001, 0.999), (0.999, 0.001)])
def test_a_change_of_share_leaves_signed_thinking_valid(shares):
    simulator, learned, history = Simulator(), None, [user("Think about it.")]
    rules = text(2000)
    headers = KEY | {"x-keepwarm-stable-prefix": rules}
    for share in shares:
        engine = Engine(Settings(rollout=share))  # as after a restart
        if learned:
            engine.restore(learned)
        request = claude(
            *history, model="claude-sonnet-5-5", system=f"{rules}Be brief.", thinking=THINKING
        )
        call = prepare(engine, request, headers=headers)
        system = json.loads(call.body)["system"]
        assert (isinstance(system, list) and len(system) == 2) == (shares[0] > 0.5)
        reply = simulator.respond(call.url, call.headers, call.body)
        assert reply.status == 200
        call.start(200, {})
        content = json.loads(reply.body)["content"]
        assert content[0]["type"] == "thinking"
        history += [assistant(content), user("And then?")]
        learned = engine.snapshot()


def signing_turn(engine, history, headers):
    """One turn with a provider that signs thinking over the system blocks. Returns the history."""
    request = claude(*history, model="claude-sonnet-5-5", system=f"{text(2000)}Be brief.")
    call = prepare(engine, request | {"thinking": THINKING}, headers=headers)
    while True:
        system = json.loads(call.body)["system"]
        form = "split" if isinstance(system, list) and len(system) == 2 else "whole"
        if all(turn["content"][0]["signature"] == form for turn in history[1::2]):
            break
        call.start(400, {})
        call = call.fallback()
    thinking = {"type": "thinking", "thinking": "Well.", "signature": form}
    answer(call, {"content": [thinking]})
    return [*history, assistant([thinking, {"type": "text", "text": "Yes."}]), user("And then?")]


@pytest.mark.parametrize(
    ("first", "then"), [("shadow", "auto"), ("auto", "shadow"), ("auto", "off"), ("off", "auto")]
)
def test_signed_thinking_survives_a_change_of_mode_with_nothing_remembered(first, then):
    headers = KEY | {"x-keepwarm-stable-prefix": text(2000)}
    history = signing_turn(Engine(Settings(prompt_cache=first)), [user("Hi")], headers)
    history = signing_turn(Engine(Settings(prompt_cache=then)), history, headers)
    signatures = [turn["content"][0]["signature"] for turn in history[1::2]]
    assert signatures == ["split" if first == "auto" else "whole"] * 2


def test_a_signed_conversation_that_is_always_rejected_runs_out_of_tries():
    headers = KEY | {"x-keepwarm-stable-prefix": text(2000)}
    history = signing_turn(engine := Engine(), [user("Hi")], headers)
    request = claude(*history, model="claude-sonnet-5-5", system=f"{text(2000)}Be brief.")
    call, bodies = prepare(engine, request, headers=headers), []
    while call is not None and len(bodies) < 9:
        bodies.append(call.body)
        call.start(400, {})
        call = call.fallback()
    assert len(bodies) == 2  # its form is known, so the fault is the caller's
    assert not markers(bodies[-1])


def test_sessions_that_open_alike_do_not_swap_groups():
    engine, simulator, groups = Engine(Settings(rollout=0.5)), Simulator(), {}
    for turns, sessions in (0, range(20)), (1, reversed(range(20))):
        for session in sessions:
            headers = KEY | {"x-keepwarm-session": str(session)}
            record = simulate(engine, simulator, chat("all", turns), headers=headers)
            groups.setdefault(session, set()).add("shadow" in record.flags)
    assert {len(each) for each in groups.values()} == {1}


def test_a_client_in_shadow_is_not_edited_by_its_proxy():
    body, relayed = json.dumps(claude()).encode(), Relayed(ANTHROPIC, edits=False)
    sent = Engine(SHADOW).prepare(ANTHROPIC, KEY, body, relayed=relayed)
    passed_on = Engine().prepare(sent.url, sent.headers, sent.body)
    assert (passed_on.body, passed_on.headers) == (body, KEY)


def test_nothing_is_projected_from_the_summed_usage_of_server_tools():
    engine = Engine(SHADOW)
    usage = {"input_tokens": 9000, "server_tool_use": {"web_search_requests": 2}}
    for turns in range(3):
        record = answer(prepare(engine, chat("a", turns)), {"usage": usage})
    assert (record.baseline_cost, record.projected_cost) == (record.cost, None)


def test_a_rejected_edit_counts_as_an_error_of_the_model():
    call = prepare(Engine(Settings(rollout=1 - 1e-9)), claude())
    call.start(400, {})
    assert send(call.fallback(), Simulator()).model_error > 0


def test_a_worker_counts_on_the_pings_of_another_that_is_idle(monkeypatch):
    insist(monkeypatch, pings=3)
    clock, settings = VirtualClock(), Settings(prompt_cache="shadow", keep_alive=True)
    idle, busy = (Engine(settings, clock, secret=b"fleet") for _ in range(2))
    simulate(idle, Simulator(clock), chat("a", 0))
    busy.learn(idle.take_lessons())
    clock.advance(1000)
    assert simulate(busy, Simulator(clock), chat("a", 1)).projected.cache_read
    clock.advance(5000)
    assert not simulate(busy, Simulator(clock), chat("b", 0)).projected.cache_read


def test_a_call_would_not_have_been_held_past_the_limit():
    clock = VirtualClock()
    engine = Engine(Settings(prompt_cache="shadow", hold_parallel=True), clock)
    calls = [prepare(engine, chat(name, 0)) for name in "ab"]
    clock.advance(35)
    assert [send(call, Simulator()).projected.cache_read for call in calls] == [0, 0]


def test_an_entry_that_shadowed_calls_let_expire_was_not_marked():
    clock = VirtualClock()
    on, simulator = Engine(clock=clock), Simulator(clock)
    simulate(on, simulator, chat("a", 0))
    watching, causes = Engine(SHADOW, clock), []
    watching.restore(on.snapshot())
    for name, gap in ("b", 200), ("c", 200), ("d", 400):
        clock.advance(gap)
        causes.append(simulate(watching, simulator, chat(name, 0)).miss.cause)
    assert causes == ["not_marked", "not_marked", "expired"]
