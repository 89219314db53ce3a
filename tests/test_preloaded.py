"""Other tests trust `preloaded.python` to run a program, and to fail, as Python itself does."""

import os
import subprocess
import sys

import pytest

from tests.support import preloaded

PROGRAM = """
import atexit, os, sys, threading, beside
atexit.register(print, "at exit")
threading.Timer(0.01, print, [input()]).start()
print(__name__, sys.argv[1:], os.getcwd(), os.environ["GIVEN"], file=sys.stderr)
print("keepwarm" in sys.modules, "KEEPWARM_HOME" in os.environ, file=sys.stderr)
sys.exit(7)
"""


@pytest.mark.parametrize("start", [["-c", PROGRAM], ["-m", "program"], ["program.py"]])
def test_a_program_runs_as_it_does_in_a_new_interpreter(start, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "beside.py").touch()

    def outcome(python):
        options = {"env": {"PATH": os.defpath, "GIVEN": "yes"}, "cwd": tmp_path, "input": b"typed"}
        done = subprocess.run([python, *start, "a b"], capture_output=True, timeout=60, **options)
        return done.returncode, done.stdout, done.stderr

    assert (real := outcome(sys.executable))[:2] == (7, b"typed\nat exit\n")
    assert outcome(preloaded.python()) == real


@pytest.mark.parametrize("code", ["assert False", "import os; os.kill(os.getpid(), 9)"])
def test_a_program_that_fails_is_seen_to(code):
    assert subprocess.run([preloaded.python(), "-c", code], timeout=60).returncode
