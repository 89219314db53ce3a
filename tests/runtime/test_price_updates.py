"""Prices that are newer than the bundled table. The fetch itself is replaced: nothing is sent."""

from copy import copy
from decimal import Decimal

import pytest
from genai_prices import UpdatePrices, types
from genai_prices.data_snapshot import DataSnapshot, get_snapshot, set_custom_snapshot

from keepwarm import Engine, Settings
from keepwarm.runtime import price_updates
from keepwarm.runtime.process import Runtime
from tests.support.calls import SONNET, answer, claude, prepare

NEW = "claude-sonnet-9-1"


def cost(engine, model=NEW):
    return answer(prepare(engine, claude(model=model)), {"usage": {"input_tokens": 1000}}).cost


@pytest.fixture
def newer():
    maker = copy(next(each for each in get_snapshot().providers if each.id == "anthropic"))
    prices = types.ModelPrice(input_mtok=Decimal(7), output_mtok=Decimal(9))
    maker.models = [types.ModelInfo(id=NEW, match=types.ClauseEquals(equals=NEW), prices=prices)]
    yield DataSnapshot(providers=[maker], from_auto_update=True)
    set_custom_snapshot(None)
    price_updates._fetch_once.cache_clear()


def test_a_running_engine_follows_the_table_in_force(newer):
    engine = Engine()
    assert cost(engine) is None
    set_custom_snapshot(newer)
    assert cost(engine) == Decimal("0.007")


@pytest.mark.parametrize("is_asked", [False, True])
def test_prices_are_fetched_only_when_asked_for(newer, monkeypatch, is_asked):
    monkeypatch.setattr(UpdatePrices, "fetch", lambda _: newer)
    monkeypatch.setattr(price_updates, "start_thread", lambda _, work: work())
    runtime = Runtime(Settings(ledger="off", shared_state="off", update_prices=is_asked))
    assert (cost(runtime.engine) is not None) == is_asked
    runtime.close()


def test_a_failed_fetch_keeps_the_old_prices(monkeypatch, caplog):
    def fail(_):
        raise OSError

    monkeypatch.setattr(UpdatePrices, "fetch", fail)
    price_updates.fetch_prices()
    assert cost(Engine(), SONNET) == Decimal("0.003")
    assert "could not be fetched" in caplog.text
