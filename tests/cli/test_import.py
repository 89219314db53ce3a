import gzip
import json
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from keepwarm.accounting.record import Record
from keepwarm.formats.reply import Usage
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.rows import to_row
from keepwarm.tools.importing.files import zstd
from tests.support.data import need

START = 1_780_000_000
SECRET = "a private prompt"


def stamp(at):
    return datetime.fromtimestamp(START + at, UTC).isoformat()


def turn(name, at, read, write, output=50, *, ttl="5m", model="claude-sonnet-4-6", **more):
    usage = {
        "input_tokens": 3,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": write,
        "cache_creation": {f"ephemeral_{ttl}_input_tokens": write},
        "output_tokens": output,
    }
    common = {"sessionId": "one", "timestamp": stamp(at)} | more
    message = {"id": name, "model": model, "usage": usage, "content": [{"text": SECRET}]}
    return [
        common | {"type": "user", "message": {"content": SECRET}},
        common | {"type": "assistant", "uuid": name, "message": message},
    ]


def codex(kind, at, **payload):
    return {"type": kind, "timestamp": stamp(at), "payload": payload}


def counted(at, total, last=None):
    names = "input_tokens", "cached_input_tokens", "output_tokens", "reasoning_output_tokens"
    info = {"total_token_usage": dict(zip(names, total, strict=False))}
    info["last_token_usage"] = last and dict(zip(names, last, strict=False))
    return codex("event_msg", at, type="token_count", info=info)


OPENING = [codex("session_meta", 0, id="first"), codex("turn_context", 0, model="gpt-5.4")]


def ledger():
    return Path(os.environ["KEEPWARM_HOME"]) / "ledger.db"


def stored(columns):
    with closing(sqlite3.connect(ledger())) as database:
        return database.execute(f"select {columns} from keepwarm_calls order by at, id").fetchall()


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def load(command, logs):
    def run(rows=None, name="log.jsonl", path=logs):
        if rows is not None:
            (logs / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        code, output, errors = command("import", path, "--json")
        assert code == 0, errors
        return json.loads(output)

    return run


def test_a_repeated_message_counts_once_with_its_final_usage_even_in_a_later_import(load):
    rows = turn("a", 0, 0, 9000, 1)
    assert load(rows)["added"] == 1
    assert (load()["added"], load()["known"]) == (0, 1)
    result = load([*rows, turn("a", 1, 0, 9000, 400)[1], *turn("b", 9, 9000, 100)])
    assert (result["added"], result["updated"]) == (1, 1)
    assert stored("id, output") == [("claude-code:a", 400), ("claude-code:b", 50)]
    assert stored("cost_micro")[0] == (3 * 3 + 9000 * 3.75 + 400 * 15,)
    assert load(rows)["updated"] == 0
    files = filter(Path.is_file, ledger().parent.rglob("*"))
    assert not any(SECRET.encode() in file.read_bytes() for file in files)


def test_a_resumed_session_goes_on_with_the_conversation_that_it_copied(load):
    load(turn("a", 0, 0, 9000), "z.jsonl")
    copy = turn("a", 0, 0, 9000, sessionId="two") + turn("b", 900, 0, 9100, sessionId="two")
    assert load(copy, "a.jsonl")["added"] == 1
    assert stored("session, conversation, miss_cause, miss_tokens, shared_tokens") == [
        ("one", "one", None, None, 0),
        ("two", "one", "expired", 9000, 9000),
    ]


def test_report_explain_and_replay_show_what_expiry_costs(command, load):
    rows = [row for n in range(12) for row in turn(f"m{n}", 420 * n, 0, 20_000 + 200 * n)]
    lost = Decimal(load(rows)["misses"]["expired"]["lost_usd"])
    assert lost == sum(20_000 + 200 * n for n in range(11)) * Decimal("3.45e-6")
    assert "subscription" in command("import", ledger().parents[1] / "logs")[1]
    totals = command("report")[1]
    assert "$0.00" in next(line for line in totals.splitlines() if "added by keepwarm" in line)
    assert f"${lost:.4f}" in command("explain")[1]
    rows = json.loads(command("replay", "--json")[1])["rows"]
    share = {row["policy"]: row["share"] for row in rows}
    assert share["LiteLLM"] == pytest.approx(1.25, abs=0.01)  # as it was really billed
    assert share["keepwarm: 1h"] < 0.35  # a 1h marker fits ahead of its own, which says 5m
    assert share["keepwarm: replace_markers, keep_alive"] < 0.6


def test_codex_totals_become_calls_and_a_fork_repeats_none(load):
    first = [counted(5, (9000, 0, 10), (9000, 0, 10)), counted(6, (9000, 0, 10), (9000, 0, 10))]
    load([*OPENING, *first, counted(20, (18_500, 8960, 40))])
    assert stored("uncached, cache_read, output") == [(9000, 0, 10), (540, 8960, 30)]
    fork = [codex("session_meta", 50, id="fork"), *OPENING, counted(50, (9000, 0, 10))]
    assert load([*fork, counted(60, (19_000, 8960, 20))], "fork.jsonl")["added"] == 1


def test_bad_lines_are_named_and_lose_nothing_else(load, logs):
    lines = [json.dumps(row) for n in range(3) for row in turn(f"m{n}", n, 0, 9000)]
    lines[1:1] = ["{" + SECRET, "[]", json.dumps(turn("bad", 0, 0, 9)[1] | {"timestamp": "soon"})]
    (logs / "log.jsonl").write_text("\n".join(lines)[:-30])
    result = load()
    assert result["added"] == 2
    assert [p.split("line ")[1][0] for p in result["problems"]] == ["2", "3", "4", "9"]
    assert result["problems"][-1].endswith("is cut short")
    assert SECRET not in str(result)
    (logs / "log.jsonl").write_text("\r\n\r\n".join(lines), encoding="utf-16")
    assert load()["added"] == 1


@pytest.mark.parametrize("value", ["text", 1, True, None, ["a"], {"message": "half \ud83d"}])
def test_a_tools_result_or_progress_of_any_shape_is_no_problem(load, value):
    result = load(turn("a", 0, 0, 9000, toolUseResult=value, data=value))
    assert (result["added"], result["problems"]) == (1, [])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16"])
def test_no_encoding_or_line_ending_loses_a_call(load, logs, encoding, newline):
    rows = turn("a", 0, 0, 9000, cwd="café") + turn("b", 9, 9000, 70, cwd="café")
    text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (logs / "log.jsonl").write_text(text, encoding, newline=newline)
    result = load()
    assert (result["added"], result["problems"]) == (2, [])


def test_a_call_that_keepwarm_metered_is_not_counted_again(load):
    usage = Usage(uncached=3, cache_write_by_ttl={"5m": 9000}, output=50)
    Ledger(ledger()).insert([to_row(Record(id="live", at=START + 1, usage=usage))], pytest.fail)
    result = load(turn("a", 0, 0, 9000) + turn("b", 9, 9000, 70))
    assert (result["added"], result["metered"]) == (1, 1)


def test_links_out_of_the_folder_are_not_followed(command, load, logs, tmp_path):
    load(turn("a", 0, 0, 9000))
    (given := tmp_path / "given").mkdir()
    (given / "file.jsonl").symlink_to(logs / "log.jsonl")
    (given / "folder").symlink_to(logs)
    code, _, errors = command("import", given)
    assert (code, "holds no calls" in errors) == (1, True)


def test_the_real_logs(load):
    result = load(path=need("transcripts"))
    assert (result["added"], result["sessions"], result["problems"]) == (111, 6, [])
    assert [row for row in stored("miss_cause, miss_path, miss_tokens") if row[0]] == [
        ("expired", None, 43_389),
        ("unexplained", None, 25_980),
        ("system_changed", "a resumed session", 110_974),
        ("compaction", None, 44_989),
        ("history_changed", "dropped reasoning", 6762),
    ]
    rows = stored("account, uncached + cache_read, cache_read, output")
    sums = [sum(column) for column in zip(*(r[1:] for r in rows if r[0] == "codex"), strict=True)]
    assert sums == [266_714, 230_656, 2958]  # the log's last running total
    assert [out for chat, out in stored("conversation, output") if "ac47f8c" in chat] == [3, 52]


def test_a_summary_and_the_sub_agents_own_log_tell_of_one_call(load, logs):
    shutil.copy(need("transcripts/claude-code-agent-progress.jsonl"), logs)
    calls = load()["calls"]
    own = turn("last", 0, 52_501, 279, 4, agentId="a1f8104", timestamp="2026-02-09T07:37:50Z")
    own[1]["message"]["usage"]["input_tokens"] = 0
    assert load(own)["added"] == 0
    assert len(stored("id")) == calls


def test_imported_calls_get_no_advice_about_keepwarms_settings(command, tmp_path):
    log, rows = tmp_path / "log.jsonl", turn("a", 0, 0, 9000) + turn("b", 900, 0, 9500)
    log.write_text("\n".join(map(json.dumps, rows)))
    assert command("import", log)[0] == 0
    (problem,) = json.loads(command("explain", "--json")[1])["problems"]
    assert problem["fix"].startswith("Set CLAUDE_CODE_PROMPT_CACHE_TTL=1h")
    assert problem["environment"] == {"CLAUDE_CODE_PROMPT_CACHE_TTL": "1h"}
    assert "keep_alive" not in problem["fix"]
    replayed = command("replay")[1]
    assert "2 of the calls are imported" in replayed
    assert "yours" not in replayed


def test_a_call_logged_before_its_end_makes_the_report_a_floor_until_it_ends(load, command):
    rows = turn("a", 0, 0, 9000, 1)
    load(rows)
    assert "At API prices, at least" in command("report")[1]
    ended = turn("a", 1, 0, 9000, 400)[1]
    ended["message"]["stop_reason"] = "end_turn"
    load([*rows, ended])
    report = command("report")[1]
    assert "at least" not in report
    assert "an estimate from list prices" in report


def test_an_advisors_turn_is_paid_for(load):
    rows = turn("a", 0, 0, 0, 0)
    advice = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 1000}
    rows[1]["message"]["usage"]["iterations"] = [advice | {"output_tokens": 10}]
    load(rows)
    assert stored("cost_micro") == [(3 * 3 + 1000 * 5 + 10 * 25,)]


def test_calls_through_a_reseller_are_named(load):
    notes = load(turn("msg_bdrk_1", 0, 0, 9000) + turn("msg_2", 9, 9000, 10))["notes"]
    assert [note[-2:] for note in notes if "Bedrock" in note] == ["1."]


@pytest.mark.parametrize("later", [9, 180 * 86_400], ids=["before it was listed", "since"])
def test_codex_is_priced_at_its_service_tier(load, later):
    def applied(at, tier):
        settings = {"service_tier": tier}
        return codex("event_msg", at, type="thread_settings_applied", thread_settings=settings)

    first, second = counted(later, (1000,)), counted(later + 9, (2000,))
    load([*OPENING, applied(0, "priority"), first, applied(later, None), second])
    [(dear,), (usual,)] = stored("cost_micro")
    assert dear == 2 * usual


@pytest.mark.parametrize("is_totalled", [False, True])
def test_a_codex_compaction_counts_once_from_its_own_record(load, is_totalled):
    def used(at, response, tokens):
        return codex("token_usage_record", at, response_id=response, usage={"input_tokens": tokens})

    total = 9000 + 9500 * is_totalled
    rows = [
        *OPENING,
        *(used(1, "a", 9000), counted(1, (9000,), (9000,))),
        *(used(2, "b", 9500), codex("compacted", 2, compaction_response_id="b")),
        counted(2, (total,), (total - 9000,)),
        *(used(3, "c", 700), counted(3, (total + 700,), (700,))),
    ]
    load(rows)
    assert load()["added"] == 0
    assert sorted(stored("uncached")) == [(700,), (9000,), (9500,)]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_named_as_one(command, logs, indent):
    (logs / "log.jsonl").write_text(json.dumps(turn("a", 0, 0, 9000), indent=indent))
    code, _, errors = command("import", logs)
    assert (code != 0, errors.count("Skipped"), "one JSON array" in errors) == (True, 1, True)


@pytest.mark.parametrize(("suffix", "compress"), [("zst", zstd.compress), ("gz", gzip.compress)])
def test_a_compressed_log_is_read_and_a_damaged_one_is_named(load, logs, suffix, compress):
    rows = [*OPENING, counted(1, (1000,))]
    packed = compress("".join(json.dumps(row) + "\n" for row in rows).encode())
    files = {"whole": packed, "cut": packed[:20], "other": b"not compressed"}
    for name, content in files.items():
        (logs / f"{name}.jsonl.{suffix}").write_bytes(content)
    result = load()
    assert result["calls"] == 1
    assert ["damaged" in problem for problem in result["problems"]] == [True, True]


@pytest.mark.parametrize(
    "name",
    [
        "",
        "claude-code-1h-ttl-idle.jsonl",
        "claude-code-5m-ttl-idle.jsonl",
        "claude-code-agent-progress.jsonl",
        "claude-code-compaction.jsonl",
        "rollout-codex-tui.jsonl",
    ],
)
def test_real_logs_replay_to_their_bill(load, command, name):
    load(path=need("transcripts") / name)
    result = json.loads(command("replay", "--json")[1])
    paid = float(result["billed"]["input_usd"])
    for row in result["replayed"], result["defaults"]:
        assert float(row["input_usd"]) == pytest.approx(paid, rel=0.02)


def test_logged_calls_are_billed_for_fallbacks_refusals_regions_and_searches(load):
    def reply(name, at, model, content, output, more, **fields):
        usage = {"input_tokens": 100_000, "output_tokens": output} | more
        message = {"id": name, "model": model, "content": content, "usage": usage} | fields
        return {"sessionId": "one", "timestamp": stamp(at), "type": "assistant", "message": message}

    fable, opus = "claude-fable-5", "claude-opus-4-8"
    seam = {"type": "fallback", "from": {"model": fable}, "trigger": {"category": "bio"}}
    attempts = [
        {"type": "message", "model": fable, "input_tokens": 100_000, "output_tokens": 0},
        {"type": "fallback_message", "model": opus, "input_tokens": 100_000, "output_tokens": 2000},
    ]
    extras = {"inference_geo": "us", "server_tool_use": {"web_search_requests": 2}}
    load(
        [
            reply("a", 0, fable, [seam], 1, {}),
            reply("a", 1, fable, [{"type": "text"}], 2000, {"iterations": attempts}),
            reply("b", 2, fable, [], 0, {}, stop_reason="refusal"),
            reply("c", 3, opus, [{"type": "text"}], 0, extras),
        ]
    )
    assert stored("model, cost_micro") == [(opus, 1_550_000), (fable, 0), (opus, 570_000)]


def test_a_search_in_a_codex_log_has_its_fee(load):
    search = codex("response_item", 1, type="web_search_call", action={"type": "search"})
    page = codex("response_item", 1, type="web_search_call", action={"type": "open_page"})
    load([*OPENING, search, page, counted(2, (1000, 0, 0)), counted(3, (2000, 0, 0))])
    assert stored("cost_micro") == [(12_500,), (2500,)]
