"""What each release stored opens whole, and gives the figures that the release itself gave."""

import gzip
import json
import pkgutil
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest

import keepwarm
from keepwarm.runtime.config import load_settings
from keepwarm.runtime.folders import data_dir
from keepwarm.runtime.process import Runtime
from keepwarm.simulator import Simulator, VirtualClock
from tests.released import asking
from tests.released.asking import BEGAN, MODELS, NOW, PAUSE, turn
from tests.support.calls import answer, prepare, simulate
from tests.support.upkeep import insist

FOLDER = Path(__file__).parent
FIGURES = {
    path.parent.name: json.loads(gzip.decompress(path.read_bytes()))
    for path in sorted(FOLDER.glob("*/figures.json.gz"))
}
SINCE_0_2_0 = pytest.mark.parametrize("release", [each for each in FIGURES if each != "0.1.0"])
PLACES = pytest.mark.parametrize("place", ["folder", "file"])
PICODOLLAR = Decimal("1e-12")
DOCUMENTED = {
    "keepwarm": "BudgetExceeded Call ConfigError Conversation Engine KeepwarmError "
    "LedgerReconciled Prompt Record Settings TokenUsage Usage "
    "flush hints instrument session_totals subscribe uninstrument warm wrap",
    "keepwarm.proxy": "Proxy",
    "keepwarm.simulator": "Bill Reply Simulator ToolCall Total VirtualClock cache",
    "keepwarm.simulator.translate": "from_chat",
    "keepwarm.testing": "Recorder assert_cacheable",
}


@pytest.fixture(params=FIGURES)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def home(release, isolated, caplog):
    """The release's data folder. Nothing in it may be found damaged, or give any other warning."""
    stored = FOLDER / release / "home"
    for file in filter(Path.is_file, stored.rglob("*")):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        path = data_dir() / str(file.relative_to(stored)).removesuffix(".gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    yield data_dir()
    assert [record.getMessage() for record in caplog.get_records("call")] == []


@contextmanager
def started(release=None, place="folder", clock=lambda: NOW, **settings):
    """An engine that has learned from the data folder, from a shipped file, or from `None`."""
    if place != "folder":
        settings["shared_state"] = "off"
    if place == "file":
        settings["learned_file"] = str(FOLDER / release / "keepwarm.learned")
    with closing(Runtime(keepwarm.Settings(ledger="off", **settings), clock)) as runtime:
        runtime.sync()
        yield runtime.engine


def assert_holds(found, released, path=""):
    """`found` has all that `released` has, and maybe more keys."""
    if isinstance(released, dict):
        assert released.keys() <= found.keys(), path
        for key, value in released.items():
            assert_holds(found[key], value, f"{path}.{key}")
    elif isinstance(released, list):
        assert len(found) == len(released), path
        for index, value in enumerate(released):
            assert_holds(found[index], value, f"{path}[{index}]")
    else:
        assert found == released, path


def test_the_ledger_and_its_journal_give_the_same_reports_and_keep_every_row(release, home):
    assert_holds(asking.reports(), FIGURES[release]["reports"])
    assert_holds(asking.tables(home / "ledger.db"), FIGURES[release]["tables"])


@PLACES
def test_learned_state_knows_the_same_conversations_and_lifetimes(release, place):
    with started(release, place) as restarted, started(place=None) as blank:
        for asked, released in FIGURES[release][place]["turns"]:
            found = asking.next_turn(restarted, *asked)
            unlearned = asking.next_turn(blank, *asked)
            assert found["lifetimes"] == released["lifetimes"] == ["1h"] != unlearned["lifetimes"]
            if asked[1] != "new":  # a new conversation's id was never stored
                assert (
                    found["conversation"] == released["conversation"] != unlearned["conversation"]
                )


@pytest.mark.parametrize(
    ("place", "application", "live_at"),
    [("file", "travel", BEGAN + 14 * PAUSE), ("folder", "bank", BEGAN + 24 * PAUSE + 60)],
)
def test_an_entry_is_expected_to_be_read_while_it_lives(release, place, application, live_at):
    def expected_read(now):
        reads = []
        with started(release, place, lambda: now) as engine:
            engine.subscribe(lambda e: e.type == "ledger_reconciled" and reads.append(e))
            simulate(engine, Simulator(), turn(application, "eve", 4))
        return reads[0].estimated_read

    assert expected_read(live_at) > 3000
    assert expected_read(live_at + 3600) == 0


@SINCE_0_2_0
@PLACES
@pytest.mark.parametrize("settings", [{}, {"stabilize": True}, {"prompt_cache": "off"}], ids=str)
def test_a_signed_conversation_goes_on_in_the_form_that_it_was_signed_in(release, place, settings):
    with started(release, place, **settings) as engine:
        for request, headers, released in FIGURES[release][place]["signed"]:
            assert released != asking.as_read(json.dumps(request))
            assert asking.as_read(prepare(engine, request, headers=headers).body) == released


@SINCE_0_2_0
@PLACES
def test_a_text_is_cut_at_first_sight_where_the_release_learned_to_cut_it(release, place):
    with started(release, place, stabilize="split") as engine:
        for request, released in FIGURES[release][place]["cuts"]:
            assert released != asking.as_read(json.dumps(request))
            assert asking.as_read(prepare(engine, request).body) == released


@SINCE_0_2_0
def test_a_batch_is_counted_once_and_for_the_tenant_who_began_it(release):
    read, unread = FIGURES[release]["batches"]
    with started(budgets={"day_usd": 10**9}) as engine:
        assert asking.batch_read(engine, *read) == []
        assert asking.batch_read(engine, *unread) == ["acme", "acme"]


@pytest.mark.parametrize("unit", ["tokens", "usd"])
@pytest.mark.parametrize("who", ["session", "tenant", "day"])
def test_a_budget_has_been_spent_to_the_last_token_and_picodollar(release, who, unit):
    tokens, picodollars = FIGURES[release]["budgets"][who]
    least = 1 if unit == "tokens" else PICODOLLAR
    spent = tokens if unit == "tokens" else picodollars * least

    def call(limit):
        with (
            started(budgets={f"{who}_{unit}": limit}) as engine,
            keepwarm.hints(session="bank-eve", tenant="Zoë & Co"),
        ):
            answer(prepare(engine, turn("bank", "eve", 5)), status=429)

    with pytest.raises(keepwarm.BudgetExceeded):
        call(spent)
    call(spent + least)


def test_the_days_pings_still_count_toward_their_cap(release, caplog, monkeypatch):
    insist(monkeypatch)

    def is_pinged(cap):
        clock = VirtualClock()
        clock.set(NOW)
        settings = {"keep_alive": True, "keep_alive_daily_usd": cap, "prompt_cache_ttl": "5m"}
        with started(clock=clock, **settings) as engine:
            simulate(engine, Simulator(clock), turn("bank", str(cap), 1))
            clock.set(engine.next_ping_at() or NOW)
            return bool(engine.due_pings())

    spent = FIGURES[release]["budgets"]["pings"][1] * PICODOLLAR
    assert not is_pinged(spent)
    assert "keep_alive_daily_usd" in caplog.text
    caplog.clear()
    assert is_pinged(2 * spent)


@pytest.mark.parametrize("dialect", MODELS)
def test_a_saved_conversation_goes_on_with_the_same_bytes(release, dialect):
    found = asking.resumed(FOLDER / release / f"conversation-{dialect}.json")
    assert found == FIGURES[release]["conversations"][dialect]


def test_every_setting_keeps_its_value(release):
    settings = load_settings(FOLDER / release / "keepwarm.toml")
    found = json.loads(msgspec.json.encode(settings, enc_hook=dict))
    assert_holds(found, FIGURES[release]["settings"])


@SINCE_0_2_0
@pytest.mark.parametrize("module", DOCUMENTED)
def test_every_documented_name_is_where_the_manual_showed_it(module):
    for name in DOCUMENTED[module].split():
        assert pkgutil.resolve_name(f"{module}.{name}")
