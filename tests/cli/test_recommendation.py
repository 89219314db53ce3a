"""The commands give one recommendation, and applying it saves what it said."""

import gc
import json
import shlex
from decimal import Decimal
from weakref import WeakSet

import pytest

from benchmarks import advice, workloads
from benchmarks.prepare import HEADERS, URL
from keepwarm import Settings
from keepwarm.engine.memory import Memory
from keepwarm.formats.reply import Usage
from keepwarm.runtime import Runtime, ladder
from keepwarm.runtime.config import load_settings
from keepwarm.tools import recommending
from keepwarm.tools.replay.play import play
from tests.cli.test_explain import MODEL, clocked, run, save
from tests.cli.test_explain_fixes import stored
from tests.support.calls import claude, text, user

ON = {"prompt_cache": "auto"}
SPLIT = {"stabilize": "split"}


def marked(words):
    return [{"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}]


def marked_one_shots():
    return [claude(user(marked(text(4000, n))), system=marked(text(2000))) for n in range(60)]


def one_string(count=12):
    return [claude(user(f"{text(4000)}\nQuestion {n}")) for n in range(count)]


def recommended(command, *args, by=("report", "explain", "replay")):
    first, *others = (
        json.loads(command(name, *args, "--json")[1])["recommendation"] for name in by
    )
    assert all(other == first for other in others)
    return first


def recorded(rows, **settings):
    """By an engine alone, so that no step is priced, as in an older ledger."""
    records = []
    play(workloads.traffic_of(rows, MODEL)[0], Settings(**settings), keep=records.append)
    return records


def sliding_window():
    system, history = workloads.said("system", workloads.text(2500, "rules")), []
    for turn in range(30):
        history.append(workloads.said("user", workloads.text(60, "asked", turn)))
        yield turn * 20, "chat", {"messages": [system, *history[-11:]]}
        history.append(workloads.said("assistant", workloads.text(700, "answered", turn)))


def burst():
    return [(0, session, request) for _, session, request in workloads.one_shots(8, 0)]


@pytest.mark.parametrize(
    ("rows", "start", "settings"),
    [
        (lambda: workloads.one_shots(10, 20), "shadow", ON),
        (burst, "shadow", ON | {"hold_parallel": True}),
        (lambda: list(workloads.string_examples())[:20], "shadow", ON | SPLIT),
        (lambda: workloads.clock_chats()[:20], "shadow", ON | {"stabilize": True}),
        (lambda: workloads.clock_chats()[:20], "auto", {"stabilize": True}),
        (sliding_window, "shadow", ON | {"defer_trims": True}),
    ],
    ids=["defaults", "parallel", "one string", "clock", "clock, already on", "window"],
)
def test_applying_it_saves_what_it_said_and_leaves_nothing(rows, start, settings):
    checked = advice.check(workloads.traffic_of(rows(), MODEL)[0], prompt_cache=start)
    assert checked.settings == settings
    assert not checked.is_wrong, checked


def test_the_commands_agree_and_the_printed_ones_apply_it(command):
    run(one_string(), prompt_cache="shadow")
    it = recommended(command)
    assert it["settings"] == ON | SPLIT
    savings = [Decimal(step["saves_usd"]) for step in it["steps"]]
    assert 0 < sum(savings) == Decimal(it["saves_usd"]) < Decimal(it["input_usd"])
    for name in "report", "explain", "replay":
        lines = [line for line in command(name)[1].splitlines() if "config set" in line]
        assert len(lines) == 2
    assert not any(command(*shlex.split(line)[1:])[0] for line in lines)
    assert load_settings().stabilize == "split"


def test_advice_that_was_followed_is_not_given_again(command):
    first = run(one_string(), prompt_cache="shadow")
    run(one_string(), start=first[-1].at + 86_400, **SPLIT)
    assert recommended(command, by=["report"])["settings"] == {}
    assert "change nothing" in command("report")[1]


def test_a_rollout_is_told_to_finish(command):
    share = 1e-12  # so that the one session is in shadow, whatever its draw
    run([claude(user(f"Question {n}"), system=text(4000)) for n in range(12)], rollout=share)
    assert recommended(command, by=["report"])["settings"] == {"rollout": 1.0}


def test_markers_that_lose_money_are_replaced_in_a_ledger_and_in_a_log(command, tmp_path):
    run(marked_one_shots(), prompt_cache="shadow")
    live = recommended(command, by=["report"])
    timed = ({"at": n * 10, "request": each} for n, each in enumerate(marked_one_shots()))
    log = save(tmp_path / "log.jsonl", *timed)
    played = recommended(command, log, by=["explain", "replay"])
    assert live["settings"] == played["settings"] == ON | {"replace_markers": True}
    assert float(live["saves_usd"]) == pytest.approx(float(played["saves_usd"]), rel=0.05)


def test_a_stretch_of_calls_stands_for_all(command, monkeypatch):
    monkeypatch.setattr(ladder, "STRETCH", 15)
    records = run(one_string(40), prompt_cache="shadow")
    it = recommended(command, by=["report"])
    assert it["settings"] == ON | SPLIT
    assert float(it["saves_usd"]) > 0.6 * float(sum(each.cost for each in records))


def test_the_spare_engines_stay_small_and_go_with_their_stretch(monkeypatch):
    monkeypatch.setattr(ladder, "MOST_PREFIXES", 100)
    runtime, memories, sizes = Runtime(Settings(prompt_cache="shadow")), WeakSet(), []

    def remembered(secret):
        memories.add(memory := Memory(secret))
        return memory

    monkeypatch.setattr(ladder, "Memory", remembered)
    ladder.pricer.end_stretch()
    gc.disable()  # a program that makes few objects of its own seldom collects
    try:
        for n in range(40):
            request = claude(user([{"type": "text", "text": text(300, (n, i))} for i in range(20)]))
            call = runtime.engine.prepare(URL, HEADERS, json.dumps(request).encode())
            call.start(200, {})
            call.finish()
            ladder.pricer.flush()
            sizes.append(sum(len(each.planner.tree.nodes) for each in memories))
    finally:
        gc.enable()
        runtime.close()
    assert 100 < max(sizes) < 150 * (1 + len(ladder.STEPS))


@pytest.mark.parametrize("mode", ["off", "shadow"])
def test_rows_with_no_priced_steps_are_replayed_from_the_latest(command, monkeypatch, mode):
    monkeypatch.setattr(recommending, "REPLAYED_CALLS", 20)
    before, after = (recorded(workloads.one_shots(30, 20), prompt_cache=m) for m in (mode, "auto"))
    stored(before)
    it = recommended(command)
    saved = sum(each.cost for each in before) - sum(each.cost for each in after)
    assert it["settings"] == ON
    assert float(it["saves_usd"]) == pytest.approx(float(saved), rel=0.05)
    assert "rough" in it["notes"][0]


def daily(runs, calls, **settings):
    """Each run starts with nothing learned, and so wastes one cache write."""
    shots = list(workloads.one_shots(calls, workloads.DAY))
    return [record for _ in range(runs) for record in recorded(shots, **settings)]


def test_off_is_advised_where_it_is_cheapest(command):
    records = daily(30, 2)
    stored(records)
    it = recommended(command, by=["report"])
    assert it["settings"] == {"prompt_cache": "off"}
    lost = sum(each.cost - each.baseline_cost for each in records)
    assert float(it["saves_usd"]) == pytest.approx(float(lost), rel=0.001)


@pytest.mark.parametrize(("runs", "mode"), [(1, "auto"), (1, "shadow"), (8, "auto")])
def test_off_is_not_advised_while_the_verdict_cannot_tell(command, runs, mode):
    stored(daily(runs, 5, prompt_cache=mode))
    report = json.loads(command("report", "--json")[1])
    assert (report["verdict"], report["recommendation"]["settings"]) == ("cannot tell yet", {})
    assert "No setting is recommended yet" in command("report")[1]


def test_nothing_is_advised_where_the_model_is_far_from_the_bill(command):
    records = recorded(workloads.one_shots(10, 20), prompt_cache="shadow")
    for each in records:
        each.modelled = Usage(cache_read=each.usage.total_input)
    stored(records)
    it = recommended(command, by=["report"])
    assert (it["settings"], it["steps"]) == ({}, [])
    assert "keepwarm probe" in it["notes"][0]


def test_a_fault_in_pricing_costs_no_row(command, monkeypatch):
    monkeypatch.setattr(ladder, "plan", None)
    run(map(clocked, range(3)))
    assert json.loads(command("report", "--json")[1])["calls"] == 3
