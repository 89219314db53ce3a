"""Which files are read, which calls are one, and what a second import changes."""

import json
import re
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from msgspec import msgpack

from keepwarm.ledger import imports
from keepwarm.tools.importing import files, kept, loading, readings
from tests.cli.test_import import OPENING, SECRET, counted, ledger, load, logs, stored, turn
from tests.support.data import need

__all__ = ["load", "logs"]


def edit(statement):
    with closing(sqlite3.connect(ledger())) as database, database:
        database.execute(statement)


def relayed(session, start, count):
    """Every reply has one id, and two lines."""
    rows = []
    for n in range(count):
        at, size = start + 10 * n, 9000 + start + 100 * n
        rows += turn("same", at, 0, size, 1, sessionId=session)
        rows.append(turn("same", at + 1, 0, size, 90 - n, sessionId=session)[1])
    return rows


def test_a_relay_that_repeats_an_id_loses_no_call(load):
    load(relayed("one", 0, 1))
    assert load(relayed("one", 0, 3))["added"] == 2
    load(relayed("one", 0, 3) + relayed("two", 100, 1), "resumed.jsonl")
    assert stored("cache_write, output") == [(9000, 90), (9100, 89), (9200, 88), (9100, 90)]
    ids = [name for (name,) in stored("id")]
    assert [name for (name,) in stored("miss_against")] == [None, *ids[:-1]]
    assert load()["known"] == 4


@pytest.mark.parametrize("count", [1, 2])
def test_nor_when_its_logs_are_imported_one_by_one(load, logs, count):
    load(relayed("one", 0, count), "a.jsonl", logs / "a.jsonl")
    load(relayed("two", 500, count), "b.jsonl", logs / "b.jsonl")
    assert load()["known"] == len(stored("id")) == 2 * count


def test_a_row_that_held_all_of_a_relays_calls_becomes_the_first(load):
    load(relayed("one", 0, 1))
    edit("update keepwarm_calls set cache_write = 9200, output = 500")
    result = load(relayed("one", 0, 3))
    assert (result["added"], result["updated"]) == (2, 1)
    assert stored("cache_write") == [(9000,), (9100,), (9200,)]


def test_importing_again_corrects_rows_and_their_totals(load, command):
    load(turn("a", 0, 0, 9000) + turn("b", 900, 0, 9100))
    right, report = stored("*"), json.loads(command("report", "--json")[1])
    edit("update keepwarm_calls set miss_cause = null, miss_tokens = null, cost_micro = 1")
    result = load()
    assert (result["added"], result["updated"]) == (0, 2)
    assert stored("*") == right
    assert json.loads(command("report", "--json")[1])["cost"] == report["cost"]
    assert load()["known"] == 2


@pytest.mark.parametrize("change", ["model = 'other'", "cost_femto = 7", "miss_fix = null"])
def test_a_change_to_any_one_imported_column_is_corrected(load, change):
    load(turn("a", 0, 0, 9000) + turn("b", 900, 0, 9100))
    right = stored("*")
    edit(f"update keepwarm_calls set {change} where id = 'claude-code:b'")
    assert (load()["updated"], stored("*")) == (1, right)


def test_calls_are_known_across_batches_and_queries(load, monkeypatch):
    monkeypatch.setattr(loading, "_BATCH", 4)
    monkeypatch.setattr(imports, "_MOST_IDS", 3)
    assert load(relayed("one", 0, 6))["added"] == 6
    result = load(relayed("one", 0, 9))
    assert (result["known"], result["added"], len(stored("id"))) == (6, 3, 9)


def test_a_log_that_lacks_the_call_before_erases_no_miss(load):
    load(turn("a", 0, 0, 9000) + turn("b", 900, 0, 9100))
    assert load(turn("b", 900, 0, 9100, sessionId="two"))["known"] == 1
    assert stored("session, miss_cause")[1] == ("one", "expired")


def test_archived_sessions_come_with_the_others_and_count_once(load, logs):
    (logs / "sessions").mkdir()
    load([*OPENING, counted(1, (1000,))], "sessions/rollout.jsonl")
    (logs / "archived_sessions").mkdir()
    rows = [*OPENING, counted(1, (1000,)), counted(2, (3000,))]
    result = load(rows, "archived_sessions/rollout.jsonl", logs / "sessions")
    assert (result["files"], result["added"], result["known"]) == (2, 1, 1)


def test_every_file_that_is_skipped_is_named(load, logs, command):
    names = ["old.jsonl.gz", "rollout-1.json", *(f"empty{n}.jsonl" for n in range(30))]
    for name in [*names, "notes.txt"]:
        (logs / name).write_text("{}\n")
    (logs / "link.jsonl").symlink_to(logs / "log.jsonl")
    assert len(load(turn("a", 0, 0, 9000))["problems"]) == len(names) + 1
    errors = command("import", logs)[2]
    assert [name for name in [*names, "link.jsonl"] if name not in errors] == []


@pytest.fixture
def opened(monkeypatch):
    """The names of the logs that this process reads."""
    names, read_log = [], readings.read_log
    monkeypatch.setattr(
        readings, "read_log", lambda log, *more: names.append(log.name) or read_log(log, *more)
    )
    return names


def test_only_a_log_that_has_changed_is_read_again(load, opened):
    load([*turn("a", 0, 0, 9000), *turn("b", 900, 0, 9100), "no object"], "old.jsonl")
    first = load(turn("c", 0, 0, 7000, sessionId="two"))
    assert load() == first | {"added": 0, "known": 3}
    assert opened == ["old.jsonl", "log.jsonl"]
    grown = turn("c", 0, 0, 7000, sessionId="two") + turn("d", 9, 7000, 50, sessionId="two")
    assert load(grown)["added"] == 1
    assert opened[2:] == ["log.jsonl"]


@pytest.fixture
def work(monkeypatch):
    """How many lines were parsed, and how many calls priced, since it was last cleared."""
    counts = Counter()

    def count(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: counts.update([name]) or real(*args))

    count(files, "_read_line")
    count(loading, "to_row")
    return counts


def test_only_new_lines_are_parsed_and_only_new_calls_are_priced(load, work):
    rows = ["no object", *turn("a", 0, 0, 9000), *turn("b", 900, 0, 9100)]
    first = load(rows)
    work.clear()
    assert load() == first | {"added": 0, "known": 2}
    assert not work
    result = load(rows + turn("c", 910, 9100, 50))
    assert work == {"_read_line": 2, "to_row": 1}
    assert (result["misses"], result["problems"]) == (first["misses"], first["problems"])


def test_a_log_whose_start_has_changed_is_read_from_there(load):
    load(turn("a", 0, 0, 9000, 1))
    assert load(turn("a", 0, 0, 9000, 2) + turn("b", 9, 9000, 50))["updated"] == 1


def test_new_prices_reach_calls_that_were_imported(load, command):
    load(turn("a", 0, 0, 9000))
    assert command("config", "set", "models.claude-sonnet-4-6.prices.multiplier", 2)[0] == 0
    [(cost,)] = stored("cost_micro")
    assert (load()["updated"], stored("cost_micro")) == (1, [(2 * cost,)])


def test_a_log_that_cannot_be_kept_is_read_each_time(load):
    load(turn("half \ud83d", 0, 0, 9000))
    assert load(turn("half \ud83d", 0, 0, 9000, 60))["updated"] == 1
    assert load()["known"] == 1


@pytest.mark.parametrize("name", ["claude-code-agent-progress.jsonl", "rollout-codex-tui.jsonl"])
def test_a_real_log_reads_the_same_however_it_grew(tmp_path, name):
    whole, log, reading = need("transcripts") / name, tmp_path / name, files.Reading()
    content = whole.read_bytes()
    for end in (line.end() for line in re.finditer(b"\n", content)):
        log.write_bytes(content[: end - 5 * (end % 17 == 0)])  # at times within a line
        reading = msgpack.decode(kept.packed(files.read_log(log, reading)), type=files.Reading)
    log.write_bytes(content)
    assert files.read_log(log, reading) == files.read_log(whole, files.Reading())


def test_what_is_kept_of_a_log_has_no_text_and_may_be_damaged_or_pruned(load, command):
    rows = turn("a", 0, 0, 9000)
    rows[1]["message"]["content"] = [{"type": "thinking", "signature": SECRET}]
    load(rows)
    folder = ledger().parent / "imported"
    for file in folder.iterdir():
        content = file.read_bytes()
        assert SECRET.encode() not in content
        file.write_bytes(content.replace(b"claude-code:a", b"claude-code:b"))
    assert load()["known"] == 1
    assert command("prune", "--before", "9000-01-01", "--yes")[0] == 0
    assert not folder.exists()
    assert load()["added"] == 1


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_workers_and_kept_readings_give_the_rows_of_a_plain_reading(load, opened, monkeypatch):
    def rows():
        edit("delete from keepwarm_calls")
        return load(path=need("transcripts")), stored("*")

    plain = load(path=need("transcripts")), stored("*")
    opened.clear()
    assert rows() == plain
    kept.forget(ledger().parent)
    monkeypatch.setattr(readings, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(readings.os, "cpu_count", lambda: 2)
    assert rows() == plain
    assert not opened
