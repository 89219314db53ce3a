import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from keepwarm.accounting.budgets import DAY
from keepwarm.accounting.counters import Change, Spent
from keepwarm.sharing import counters as counter_file
from keepwarm.sharing.counters import FILE, SharedCounters
from keepwarm.sharing.migrations import COPY
from keepwarm.sharing.secret import machine_secret
from tests.ledger.records import eventually, run_python, sql


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(counter_file, "LOCK_WAIT", 0.05)


def spend(folder, tokens, key="k"):
    """As a process would that then ends."""
    with closing(SharedCounters(folder)) as counters:
        return counters.add([Change(key, Spent(tokens), 9)], 0)[0].tokens


def locked(path):
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("BEGIN IMMEDIATE")
    return closing(database)


def test_forked_workers_and_their_threads_lose_no_count(tmp_path):
    run_python(
        """
        import multiprocessing, pathlib, sys, threading
        from keepwarm.accounting.counters import Change, Spent
        from keepwarm.sharing.counters import SharedCounters
        counters = SharedCounters(pathlib.Path(sys.argv[1]))
        def work():
            for _ in range(100):
                counters.add([Change("k", Spent(1, 2), 9)], 0)
        thread = threading.Thread(target=work)
        thread.start()
        workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(4)]
        for worker in workers: worker.start()
        for worker in [thread, *workers]: worker.join()
        """,
        tmp_path,
    )
    assert SharedCounters(tmp_path).read(["k"], 0) == [Spent(500, 1000)]


def test_expired_keys_start_afresh_and_are_pruned(tmp_path):
    counters, odd = SharedCounters(tmp_path), "reused\ud800\0"
    counters.add([Change("old", Spent(5), 10), Change(odd, Spent(5), 10)], 0)
    counters.add([Change(odd, Spent(1), 9 * DAY)], 2 * DAY)
    assert SharedCounters(tmp_path).read(["old", odd], 2 * DAY) == [Spent(), Spent(1)]
    eventually(lambda: sql(tmp_path / FILE, "SELECT count(*) FROM totals") == [(1,)])
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("budgets*")} == {0o600}


def test_absurd_amounts_saturate(tmp_path, caplog):
    assert [spend(tmp_path, 10**30) for _ in range(3)] == [2**62 - 1] * 3
    assert not caplog.records


def test_expired_totals_are_deleted_in_slices_and_by_no_call(tmp_path, monkeypatch):
    with closing(SharedCounters(tmp_path)) as earlier:
        earlier.add([Change(str(n), Spent(1), 9) for n in range(900)], 0)
    deletions, connect = [], sqlite3.connect

    def watched(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_trace_callback(
            lambda text: "DELETE" in text and deletions.append(threading.current_thread())
        )
        return database

    monkeypatch.setattr(sqlite3, "connect", watched)
    with closing(SharedCounters(tmp_path)) as later:
        later.read(["k"], 2 * DAY)
        eventually(lambda: sql(tmp_path / FILE, "SELECT count(*) FROM totals") == [(0,)])
    assert len(deletions) > 1
    assert threading.current_thread() not in deletions


def test_a_locked_file_is_still_read_and_takes_what_was_spent_afterwards(tmp_path, caplog):
    spend(tmp_path, 10)
    with closing(SharedCounters(tmp_path)) as counters:
        with locked(tmp_path / FILE):
            totals = [counters.add([Change("k", Spent(5), 9)], 0) for _ in "12"]
        assert totals == [[Spent(15)], [Spent(20)]]
        eventually(lambda: spend(tmp_path, 0) == 20)
    assert ["is locked" in message for message in caplog.messages] == [True]


def test_a_running_process_restores_what_it_knows_and_counts_nothing_twice(tmp_path):
    in_ledger = [Change("k", Spent(12), 9), Change("elsewhere", Spent(3), 9)]
    counters = SharedCounters(tmp_path, lambda _: in_ledger)
    counters.add([Change("k", Spent(10), 9), Change("held", Spent(7), 9)], 0)
    counters.close()
    (tmp_path / FILE).write_bytes(b"no database" * 500)
    assert counters.add([Change("k", Spent(2), 9)], 0) == [Spent(12)]
    assert [spend(tmp_path, 0, key) for key in ("k", "held", "elsewhere")] == [12, 7, 3]


def with_a_copy_that_is_ahead(folder):
    """As 0.2.0 left it after a write for which the first file was locked."""
    spend(folder, 10)
    (folder / COPY).unlink()
    sql(folder / FILE, f"VACUUM INTO '{folder / COPY}'")
    sql(folder / COPY, "UPDATE totals SET version = version + 1, tokens = 15")


def test_the_second_file_of_0_2_0_is_taken_in_and_then_leads_to_the_first(tmp_path):
    with_a_copy_that_is_ahead(tmp_path)
    assert spend(tmp_path, 1) == 16
    assert sql(tmp_path / COPY, "SELECT version, tokens FROM totals") == [(3, 16)]


def test_the_second_file_of_0_2_0_undoes_no_reset(tmp_path):
    with_a_copy_that_is_ahead(tmp_path)
    (tmp_path / FILE).unlink()
    assert spend(tmp_path, 1) == 1


@pytest.mark.parametrize("harm", [b"", b"\0" * 64])
def test_processes_share_whatever_became_of_the_secret(tmp_path, harm):
    (tmp_path / "secret").write_bytes(harm)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(machine_secret, [tmp_path] * 32))) == 1
    assert len(machine_secret(tmp_path).strip(b"\0")) >= 64
    assert [spend(tmp_path, 1), spend(tmp_path, 1)] == [1, 2]


def test_with_no_secret_to_share_under_a_warning_says_so(tmp_path, caplog):
    (tmp_path / "secret").mkdir()
    assert spend(tmp_path, 1) == 1
    assert "no secret can be kept" in caplog.text


def test_deleting_the_file_resets_the_budgets(tmp_path):
    spend(tmp_path, 10)
    (tmp_path / FILE).unlink()
    assert [spend(tmp_path, 1), spend(tmp_path, 1)] == [1, 2]


def test_with_no_folder_to_write_in_a_process_counts_by_itself(tmp_path, caplog):
    (tmp_path / "file").touch()
    counters = SharedCounters(tmp_path / "file" / "home")
    assert [counters.add([Change("k", Spent(2), 9)], 0) for _ in "12"] == [[Spent(2)], [Spent(4)]]
    assert "Cannot share budgets" in caplog.text


def test_a_newer_file_is_left_intact(tmp_path, caplog):
    path = tmp_path / FILE
    sql(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    spend(tmp_path, 1)
    assert path.read_bytes() == before
    assert "newer keepwarm" in caplog.text


def test_format_1_keeps_its_totals_and_loses_its_names(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE, isolation_level=None)) as running:
        running.executescript(
            """
            PRAGMA journal_mode = WAL; PRAGMA user_version = 1;
            CREATE TABLE counters (key BLOB PRIMARY KEY, tokens, picodollars, expiry) WITHOUT ROWID;
            INSERT INTO counters VALUES (CAST('tenant:0:acme-corp' AS BLOB), 12, 0, 9);
            """
        )
        SharedCounters(tmp_path).upgrade()
        assert spend(tmp_path, 1, "tenant:0:acme-corp") == 13
        assert not [file for file in tmp_path.iterdir() if b"acme-corp" in file.read_bytes()]
