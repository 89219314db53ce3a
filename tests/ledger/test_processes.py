"""Each row arrives once, however the program starts, forks and ends."""

import textwrap

import pytest

from tests.ledger.records import count, run_python

PRELUDE = """
import tests.support.quick_start
import atexit, multiprocessing, os, pathlib, sys, threading, time
from keepwarm.ledger.writer import LedgerWriter
from tests.ledger.records import record
writer = LedgerWriter(pathlib.Path(sys.argv[1]))
fork = multiprocessing.get_context("fork")
def work(calls=10):
    for _ in range(calls):
        writer.put(record())
def run_all(workers):
    for worker in workers: worker.start()
    for worker in workers: worker.join()
"""

PROGRAMS = {
    "exit": (10, "work()"),
    "threads": (4000, "run_all([threading.Thread(target=work, args=[500]) for _ in range(8)])"),
    "workers create it at once": (40, "run_all([fork.Process(target=work) for _ in range(4)])"),
    "a pool kills its workers": (30, "with fork.Pool(2) as pool: pool.map(work, [5] * 6)"),
    "a worker's thread outlives it": (
        20,
        """
        def worker():
            work()
            threading.Timer(0.1, work).start()
        run_all([fork.Process(target=worker)])
        """,
    ),
    "forks while the writer imports": (
        60,
        """
        for module in ["genai_prices", "sqlalchemy", "keepwarm.ledger.migrations"]:
            work()
            while module not in sys.modules: time.sleep(0.001)
            if (child := os.fork()) == 0:
                work()
                sys.exit()
            os.waitpid(child, 0)
        """,
    ),
}


def run(program, path):
    return run_python(PRELUDE + textwrap.dedent(program), path)


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_row_is_lost(name, tmp_path):
    rows, program = PROGRAMS[name]
    run(program, tmp_path / "ledger.db")
    assert count(tmp_path / "ledger.db") == rows


def test_a_call_in_a_later_exit_hook_is_recorded(tmp_path):
    run_python("import atexit; atexit.register(lambda: work())" + PRELUDE, tmp_path / "ledger.db")
    assert count(tmp_path / "ledger.db") == 10


def test_a_child_does_not_repeat_its_parents_rows(tmp_path):
    program = """
        from keepwarm.runtime.recording import Recorder, Settings
        writer = Recorder(Settings(ledger="stdout"), pathlib.Path(sys.argv[1]))
        work()
        run_all([fork.Process(target=work)])
        """
    lines = run(program, tmp_path / "unused").splitlines()
    assert len(lines) == len(set(lines)) == 20


def test_a_new_ledger_needs_no_alembic(tmp_path):
    program = "work(); print(writer.flush(), 'alembic' in sys.modules)"
    assert run(program, tmp_path / "ledger.db") == "True False\n"
