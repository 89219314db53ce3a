from keepwarm.accounting.budgets import DAY, Spent
from keepwarm.storage.counters import SharedCounters
from tests.storage.records import run_python, sql


def test_forked_workers_and_their_threads_lose_no_count(tmp_path):
    run_python(
        """
        import multiprocessing, pathlib, sys, threading
        from keepwarm.accounting.budgets import Spent
        from keepwarm.storage.counters import SharedCounters
        counters = SharedCounters(pathlib.Path(sys.argv[1]))
        def work():
            for _ in range(100):
                counters.add({"k": 9}, Spent(1, 2), 0)
        thread = threading.Thread(target=work)
        thread.start()
        workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(4)]
        for worker in workers: worker.start()
        for worker in [thread, *workers]: worker.join()
        """,
        tmp_path / "budgets.db",
    )
    assert SharedCounters(tmp_path / "budgets.db").read(["k"], 0) == [Spent(500, 1000)]


def test_expired_keys_start_afresh_and_are_pruned(tmp_path):
    path = tmp_path / "budgets.db"
    counters = SharedCounters(path)
    counters.add({"old": 10, "reused\ud800\0": 10}, Spent(5), 0)
    counters.add({"reused\ud800\0": 9 * DAY}, Spent(1), 2 * DAY)
    assert SharedCounters(path).read(["old", "reused\ud800\0"], 2 * DAY) == [Spent(), Spent(1)]
    assert sql(path, "SELECT count(*) FROM counters") == [(1,)]
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("budgets.db*")} == {0o600}


def test_absurd_amounts_saturate(tmp_path, caplog):
    for _ in range(3):
        SharedCounters(tmp_path / "b.db").add({"k": 9}, Spent(10**30, 10**30), 0)
    assert SharedCounters(tmp_path / "b.db").read(["k"], 0)[0].tokens == 2**62 - 1
    assert not caplog.records


def test_a_broken_file_warns_once_and_counting_goes_on_from_the_last_total(tmp_path, caplog):
    path = tmp_path / "budgets.db"
    other, counters = SharedCounters(path), SharedCounters(path)
    other.add({"k": 9}, Spent(10), 0)
    counters.read(["k"], 0)
    other.close()
    counters.close()
    path.write_bytes(b"not a database" * 100)
    for _ in range(3):
        counters.add({"k": 9}, Spent(1), 0)
    assert counters.read(["k"], 0) == [Spent(13)]
    assert len(caplog.records) == 1


def test_a_newer_file_is_left_intact(tmp_path, caplog):
    path = tmp_path / "budgets.db"
    sql(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    SharedCounters(path).add({"k": 9}, Spent(1), 0)
    assert path.read_bytes() == before
    assert "newer keepwarm" in caplog.text
