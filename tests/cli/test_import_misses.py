"""Every dollar that a logged call lost has a cause, and no cause is claimed without evidence."""

import json
from decimal import Decimal

import pytest

from tests.cli.test_import import OPENING, codex, counted, load, logs, stamp, stored, turn
from tests.support.data import need

__all__ = ["load", "logs"]
UNEXPLAINED = "unexplained", None


def line(kind, **fields):
    return {"sessionId": "one", "timestamp": stamp(20), "type": kind} | fields


def said(content):
    return line("user", message={"content": content})


def changed(rows, **fields):
    rows[1]["message"] |= fields
    return rows


def used(rows, **fields):
    rows[1]["message"]["usage"] |= fields
    return rows


def diagnosed(rows, reason):
    found = {"type": reason, "cache_missed_input_tokens": 17}
    return changed(rows, diagnostics={"cache_miss_reason": found})


def missed(at=30, read=0, total=50_100, **more):
    return turn("c", at, read, total - read, **more)


def misses():
    return [row[:-1] for row in stored("miss_cause, miss_path, miss_tokens") if row[0]]


COMPACTED = line("system", subtype="compact_boundary")
RESUMED = line("progress", data={"type": "hook_progress", "hookName": "SessionStart:resume"})
MORE_TOOLS = line("attachment", attachment={"type": "deferred_tools_delta"})
OPUS = "claude-opus-4-6"
CASES = {
    "no sign": (missed(), UNEXPLAINED),
    "a hit": ([RESUMED, *missed(400, 50_000, 90_000, version="2")], None),
    "a pause": (missed(400), ("expired", None)),
    "a pause of retries": (
        [missed()[0], line("system", subtype="api_error", timestamp=stamp(400)), missed(410)[1]],
        ("expired", None),
    ),
    "a machine that slept": ([missed()[0], missed(9000)[1]], ("expired", None)),
    "resume, by its filler": (
        [turn("x", 20, 0, 0, model="<synthetic>")[1], *missed()],
        ("system_changed", "a resumed session"),
    ),
    "model": (missed(400, model=OPUS), ("model_changed", "model")),
    "model, when cold anyway": (missed(9000, model=OPUS), ("expired", None)),
    "a sub-agent": (missed(agentId="x", model=OPUS), None),
    "a new start": (missed(total=9000, parentUuid=None), None),
    "compaction": ([COMPACTED, *missed(9000, total=20_000, parentUuid=None)], ("compaction", None)),
    "upgrade": (missed(version="2"), ("system_changed", "an upgraded agent")),
    "effort": (missed(effort="low"), ("settings_changed", "effort")),
    "effort, by its command": (
        [said("<local-command-stdout>Set effort level to low"), *missed()],
        ("settings_changed", "effort"),
    ),
    "thinking": (
        missed(thinkingMetadata={"disabled": True}),
        ("settings_changed", "thinking mode"),
    ),
    "speed": (used(missed(), speed="fast"), ("settings_changed", "speed")),
    "login": (
        [said("<command-name>/login</command-name>"), *missed()],
        ("settings_changed", "login"),
    ),
    "talk of a command": ([said("Try <command-name>/login<"), *missed()], UNEXPLAINED),
    "resume": ([RESUMED, *missed()], ("system_changed", "a resumed session")),
    "resume after a pause": ([RESUMED, *missed(400)], ("expired", None)),
    "tools": ([MORE_TOOLS, *missed()], ("tools_changed", "tools")),
    "tools, which were read": (
        [MORE_TOOLS, *missed(read=20_000)],
        ("history_changed", "earlier messages"),
    ),
    "image": ([said([{"type": "image"}]), *missed()], ("settings_changed", "first image")),
    "cleared": (
        [line("system", subtype="microcompact_boundary"), *missed(total=40_000)],
        ("history_changed", "cleared tool results"),
    ),
    "shorter": (missed(read=5000, total=45_000), ("history_changed", "earlier messages")),
    "a rewind that missed": (missed(total=21_000, parentUuid="a"), ("history_changed", "a rewind")),
    "a rewind that hit": (missed(read=20_000, total=29_000, parentUuid="a"), None),
    "a branch that undid nothing": (missed(parentUuid="a"), UNEXPLAINED),
    "the provider's reason": (
        diagnosed(missed(400), "messages_changed"),
        ("history_changed", "messages"),
    ),
    "its reason over a sign": (
        diagnosed(missed(version="2"), "tools_changed"),
        ("tools_changed", "tools"),
    ),
    "its reason, with no loss": (diagnosed(missed(read=50_000), "tools_changed"), None),
    "its lack of one": (diagnosed(missed(), "unavailable"), UNEXPLAINED),
}


@pytest.mark.parametrize(("then", "found"), CASES.values(), ids=list(CASES))
def test_a_cause_needs_evidence(load, then, found):
    settings = {"version": "1", "effort": "high", "thinkingMetadata": {"disabled": False}}
    load(turn("a", 0, 0, 20_000, **settings) + turn("b", 10, 20_000, 30_000) + then)
    assert misses() == ([found] if found else [])


def test_a_reply_of_one_line_keeps_the_pause_after_it(load):
    first, second = turn("a", 0, 0, 9000), turn("b", 900, 0, 9100)
    second[0] |= {"uuid": "asked", "parentUuid": "a"}
    second[1] |= {"parentUuid": "asked"}
    load(first + second)
    assert stored("miss_cause, miss_tokens, miss_gap")[1] == ("expired", 9000, 900)


def test_lines_that_are_written_again_do_not_hide_a_compaction(load):
    first = turn("a", 0, 0, 20_000)
    load([*first, *turn("b", 9, 20_000, 900), COMPACTED, first[1], *missed(total=9000)])
    assert misses() == [("compaction", None)]


@pytest.mark.parametrize(
    ("at", "read", "cause", "lost", "lasted"),
    [
        (400, 90_000, "expired", 2500, "5 minutes"),
        (400, 0, "unexplained", 92_500, ""),
        (4000, 0, "expired", 92_500, "60 minutes"),
    ],
)
def test_a_lapsed_tail_does_not_hide_the_entry_behind_it(load, at, read, cause, lost, lasted):
    both = {"ephemeral_1h_input_tokens": 90_000, "ephemeral_5m_input_tokens": 2000}
    first = used(turn("a", 0, 0, 92_000), cache_creation=both)
    load(first + turn("b", 9, 92_000, 500) + missed(at, read, 93_000))
    [(*found, fix)] = stored("miss_cause, miss_tokens, miss_fix")[2:]
    assert (*found, lasted in fix) == (cause, lost, True)


def test_the_sum_of_inner_turns_is_not_taken_for_a_prompt(load):
    def inner(read, write):
        usage = turn("", 0, read, write)[1]["message"]["usage"]
        return usage | {"type": "message"}

    advised = used(turn("b", 9, 40_100, 600), iterations=[inner(20_000, 100), inner(20_100, 500)])
    opening = turn("b", 8, 20_000, 100, 1)  # a tool's result comes between the reply's lines
    result = load(turn("a", 0, 0, 20_000) + opening + advised + turn("c", 20, 20_600, 30_000))
    assert (result["calls"], misses()) == (3, [])


@pytest.mark.parametrize(("read", "lost"), [(0, []), (9000, [UNEXPLAINED])])
def test_an_unknown_model_loses_only_what_it_is_seen_to_cache_and_has_no_lifetime(load, read, lost):
    def call(name, at, total, read):
        return used(turn(name, at, read, 0, model="some-model"), input_tokens=total - read)

    load(call("a", 0, 9000, 0) + call("b", 9, 9500, read) + call("c", 900, 9900, 0))
    assert misses() == lost


def rollout(*steps, model="gpt-5.4"):
    """A step is a line, or a call: its time, input, read and reasoning."""
    rows, total = [OPENING[0], codex("turn_context", 0, model=model, effort="high")], 0
    for step in steps:
        if isinstance(step, dict):
            rows.append(step)
            continue
        at, size, read, thought = step
        total += size
        rows.append(codex("response_item", at, type="function_call_output"))
        rows.append(counted(at, (total,), (size, read, thought + 10, thought)))
    return rows


ASKED = codex("response_item", 9, type="message", role="user")
ENDED = codex("event_msg", 9, type="task_complete")
TURN = (1, 20_000, 0, 500), (5, 30_000, 19_968, 500)
SQUEEZED = codex("compacted", 9, message="")
CODEX_CASES = {
    "whole blocks": ([(20, 31_000, 29_440, 0)], []),
    "no sign": ([(20, 31_000, 2048, 0)], [("unexplained", None, 27_952)]),
    "reasoning": (
        [ASKED, (900, 31_000, 19_968, 0)],
        [("history_changed", "dropped reasoning", 10_032)],
    ),
    "reasoning that was kept": ([ASKED, (20, 31_000, 29_952, 0)], []),
    "more to a pause than to reasoning": (
        [ASKED, (2000, 29_500, 0, 0)],
        [("expired", None, 29_500)],
    ),
    "effort": (
        [codex("turn_context", 9, model="gpt-5.4", effort="low"), (20, 31_000, 0, 0)],
        [("settings_changed", "effort", 30_000)],
    ),
    "the call that writes a summary": (
        [(8, 31_000, 0, 0), SQUEEZED, (20, 9000, 2048, 0)],
        [("compaction", None, 30_000), ("compaction", None, 6952)],
    ),
    "the call before a compaction": (
        [(8, 31_000, 0, 0), ENDED, SQUEEZED, (20, 9000, 2048, 0)],
        [("unexplained", None, 30_000), ("compaction", None, 6952)],
    ),
    "a turn that was undone": (
        [
            *(ASKED, (10, 60_000, 29_952, 0)),
            *(codex("event_msg", 11, type="thread_rolled_back", num_turns=1), ASKED),
            (20, 40_000, 29_952, 0),
        ],
        [],
    ),
}


@pytest.mark.parametrize(("then", "found"), CODEX_CASES.values(), ids=list(CODEX_CASES))
def test_a_cause_needs_evidence_in_codex_too(load, then, found):
    load(rollout(*TURN, *then))
    assert [row for row in stored("miss_cause, miss_path, miss_tokens") if row[0]] == found


@pytest.mark.parametrize("counts_first", [False, True])
def test_codex_calls_begin_when_they_were_asked_for(load, counts_first):
    def call(at, total, **asked):
        reply = [codex("response_item", at + 1, type="reasoning"), counted(at + 2, (total,))]
        return [codex("response_item", at, **asked), *reply[:: -1 if counts_first else 1]]

    person, tool = {"type": "message", "role": "user"}, {"type": "function_call_output"}
    broken_off = codex("response_item", 500, type="reasoning")
    first = [*call(0, 9000, **person), *call(400, 19_000, **tool), broken_off]
    load([*OPENING, *first, *call(7600, 30_000, **person)])
    assert stored("miss_gap") == [(None,), (400,), (7200,)]


def test_writes_that_codex_does_not_report_were_still_cached(load):
    result = load(rollout((1, 100_000, 0, 0), (7200, 101_000, 0, 0), model="gpt-5.6-sol"))
    assert Decimal(result["misses"]["expired"]["lost_usd"]) == Decimal("0.45")
    assert "`keepwarm replay` says" in stored("miss_fix")[-1][0]  # explain does not price it


def test_a_read_in_whole_blocks_is_no_miss_where_writes_go_unreported(load):
    load(rollout((1, 20_090, 0, 0), (9, 21_000, 19_968, 0), model="gpt-5.6-sol"))
    assert misses() == []


def lost_by_usage(path):
    """In dollars, from nothing but the counts of each call and of the one before it."""
    calls, per_million = {}, {"opus": 5, "haiku": 1}
    for row in map(json.loads, path.read_text("utf-8").splitlines()):
        if info := row.get("payload", {}).get("info"):
            size, read = map(info["last_token_usage"].get, ("input_tokens", "cached_input_tokens"))
            calls[str(info["total_token_usage"])] = size, size, read, 2.5 * 0.9
        elif row["type"] == "assistant" and (message := row["message"])["model"] != "<synthetic>":
            usage = message["usage"]
            read, write = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
            premium = 1.9 if usage["cache_creation"]["ephemeral_1h_input_tokens"] else 1.15
            rate = per_million[message["model"].split("-")[1]] * premium
            calls[message["id"]] = read + write, read + write + usage["input_tokens"], read, rate
    pairs = zip(calls.values(), list(calls.values())[1:], strict=False)
    return sum(max(0, min(a[0], b[1]) - b[2]) * b[3] for a, b in pairs) / 1e6


def test_explain_accounts_for_what_the_real_logs_lost(load, command):
    folder = need("transcripts")
    load(path=folder)
    result = json.loads(command("explain", "--json")[1])
    faults = {problem["cause"]: float(problem["lost_usd"]) for problem in result["problems"]}
    dollars = sum(faults.values()) + float(result["compaction"][0]["lost_usd"])
    assert dollars == pytest.approx(sum(map(lost_by_usage, folder.rglob("*.jsonl"))), rel=0.02)
    assert 0 < faults["unexplained"] < sum(faults.values()) / 4
