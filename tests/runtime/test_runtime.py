import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepwarm.engine.hinting import Hints
from keepwarm.errors import BudgetExceeded, KeepwarmError
from keepwarm.runtime import Runtime, flush, runtime_for, session_totals, subscribe
from keepwarm.runtime.folders import data_dir
from keepwarm.settings import Budgets, ProviderSettings, Settings
from keepwarm.sharing.secret import machine_secret
from tests.ledger.records import count, run_python

URL = "http://127.0.0.1:9"
MODEL = "claude-sonnet-4-6"


def settings(**more):
    return Settings(providers={"anthropic": ProviderSettings(base_url=URL)}, **more)


def send(runtime, session="s", uncached=500):
    body = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "PRIVATE"}]}
    call = runtime.engine.prepare(
        f"{URL}/v1/messages",
        {"x-api-key": "DUMMY-KEY"},
        json.dumps(body).encode(),
        hints=Hints(session=session),
    )
    usage = {"input_tokens": uncached, "cache_read_input_tokens": 18_000, "output_tokens": 7}
    call.start(200, {"content-type": "application/json"})
    call.feed(json.dumps({"type": "message", "model": MODEL, "usage": usage}).encode())
    return call.finish()


def test_one_runtime_for_each_settings_and_folder(monkeypatch, tmp_path):
    first = runtime_for(settings())
    assert runtime_for(settings()) is first
    assert runtime_for() is runtime_for(Settings()) is not first
    first.close()
    second = runtime_for(settings())
    assert second is not first
    monkeypatch.setenv("KEEPWARM_HOME", str(tmp_path / "elsewhere"))
    assert runtime_for(settings()) is not second


def test_the_ledgers_totals_equal_the_subscribers(tmp_path):
    present, events = runtime_for(settings()), []
    stops = [subscribe(lambda event: 1 / 0), subscribe(events.append)]
    runtimes = [present, runtime_for(settings(ledger=f"sqlite:///{tmp_path}/second.db"))]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: send(runtimes[n % 2], uncached=n), range(60)))
    for stop in stops:
        stop()
    send(present, session="unheard")
    heard = [event for event in events if event.type == "token_usage"]
    totals = session_totals("s")
    assert totals.calls == len(heard) == len(events) / 2 == 60
    assert totals.cost == sum(event.cost for event in heard)
    for bucket in ("uncached", "cache_read", "cache_write", "output", "total_input"):
        assert getattr(totals, bucket) == sum(getattr(event.usage, bucket) for event in heard)
    assert totals.total_input == 60 * 18_000 + sum(range(60))


def test_a_budget_is_shared_through_the_data_folder():
    one, other = (Runtime(settings(budgets=Budgets(session_tokens=18_500))) for _ in range(2))
    send(one)
    with pytest.raises(BudgetExceeded, match="18,507 of 18,500"):
        send(other)
    assert send(other, session="another").usage


def test_files_are_private_and_hold_no_prompt_or_key():
    runtime = Runtime(settings(budgets=Budgets(day_tokens=10**9)))
    send(runtime)
    runtime.close()
    files = list(data_dir().iterdir())
    assert {file.stem.split("-")[0] for file in files} == {"secret", "ledger", "budgets", "learned"}
    for file in files:
        assert file.stat().st_mode & 0o777 == 0o600
        assert b"PRIVATE" not in file.read_bytes()
        assert b"DUMMY-KEY" not in file.read_bytes()


def test_a_call_that_ends_after_close_is_recorded():
    runtime = Runtime(settings())
    runtime.close()
    send(runtime)
    assert count(runtime.ledger) == 1


def test_an_unwritable_folder_warns_once_and_fails_no_call(caplog):
    data_dir().write_text("a file, where a folder should be")
    runtime = Runtime(settings())
    for _ in range(3):
        assert send(runtime).usage.total_input == 18_500
        assert not runtime.flush()
    assert len(caplog.records) == 1


@pytest.mark.parametrize("ledger", ["stdout", "off"])
def test_with_no_ledger_file_or_shared_state_and_a_given_secret_no_file_is_made(ledger):
    runtime = runtime_for(settings(ledger=ledger, secret="the fleet's", shared_state="off"))
    send(runtime)
    flush()
    assert not data_dir().exists()
    with pytest.raises(KeepwarmError, match="subscribe"):
        session_totals("s")


def test_those_who_race_for_the_secret_agree(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(machine_secret, [tmp_path / "new"] * 32))) == 1
    assert machine_secret(tmp_path / "new") != machine_secret(tmp_path / "other")
    assert send(Runtime(settings())).account == send(Runtime(settings())).account


def test_building_a_runtime_loads_nothing_heavy_and_starts_no_thread():
    printed = run_python("""
        import sys, threading
        from keepwarm.runtime import flush, runtime_for
        runtime_for(), flush()
        heavy = {"sqlalchemy", "sqlite3", "alembic", "genai_prices"}
        print(heavy & set(sys.modules), threading.active_count())
    """)
    assert printed == "set() 1\n"
