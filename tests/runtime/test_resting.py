"""A data folder that is out of use costs the process no thread and no descriptor."""

import threading

import psutil
import pytest

from keepwarm import background
from keepwarm.runtime import runtime_for
from tests.ledger.records import count
from tests.runtime.test_fleet import until
from tests.runtime.test_runtime import send, settings


@pytest.fixture
def use(monkeypatch, tmp_path):
    def call_in(folder):
        monkeypatch.setenv("KEEPWARM_HOME", str(tmp_path / folder))
        send(runtime := runtime_for(settings(budgets={"day_usd": 100})))
        return runtime

    return call_in


def folders_held(tmp_path):
    paths = [file.path for file in psutil.Process().open_files()]
    inside = [path.removeprefix(f"{tmp_path}/") for path in paths if str(tmp_path) in path]
    return {path.partition("/")[0] for path in inside}


def test_a_lull_closes_everything_and_the_next_call_opens_it(use, monkeypatch, tmp_path):
    before = set(threading.enumerate())

    def is_at_rest():
        started = {thread.name for thread in set(threading.enumerate()) - before}
        return started <= {"keepwarm-holds"} and not folders_held(tmp_path)

    for calls in 1, 2:
        monkeypatch.setattr(background, "IDLE_AFTER", 600)
        runtime = use("home")
        assert folders_held(tmp_path) == {"home"}
        monkeypatch.setattr(background, "IDLE_AFTER", 0)
        until(is_at_rest)
        assert count(tmp_path / "home" / "ledger.db") == calls
        assert runtime.flush()
        until(is_at_rest)


def test_many_folders_do_not_wait_for_a_lull(use, monkeypatch, tmp_path):
    monkeypatch.setattr(background, "IDLE_AFTER", 600)
    monkeypatch.setattr(background, "CROWD", 3)
    runtimes = [use(f"home-{number}") for number in range(8)]
    until(lambda: len(folders_held(tmp_path)) <= 3)
    assert all(runtime.flush() for runtime in runtimes)
    assert [count(runtime.ledger) for runtime in runtimes] == [1] * 8
