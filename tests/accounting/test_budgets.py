from decimal import Decimal

import pytest

from keepwarm.accounting.budgets import DAY, SESSION_IDLE, MemoryCounters, Spending, Spent
from keepwarm.errors import BudgetExceeded
from keepwarm.settings import Budgets
from tests.storage.records import NOON, record


def refusal(spending, session="s", tenant=None, now=NOON):
    try:
        spending.check(session=session, tenant=tenant, now=now)
    except BudgetExceeded as error:
        return str(error)
    return None


@pytest.mark.parametrize(("limit", "refused"), [(18_600, True), (18_601, False)])
def test_cached_input_and_output_count(limit, refused):
    spending = Spending(Budgets(session_tokens=limit), None)
    spending.add(record())
    assert bool(refusal(spending)) == refused
    assert refusal(spending, session="other") is None


def test_a_refusal_names_the_budget_and_the_spend():
    spending = Spending(Budgets(tenant_usd=Decimal("0.01")), None)
    spending.add(record(tenant="acme"))
    assert refusal(spending, tenant="acme") is None
    spending.add(record(tenant="acme", session="other"))
    assert "Tenant 'acme' has used $0.0168 of $0.01 (budgets.tenant_usd)" in refusal(
        spending, tenant="acme"
    )
    assert refusal(spending, tenant="zeta") is None
    assert refusal(spending) is None


@pytest.mark.parametrize(
    ("budget", "lasts"),
    [("day_tokens", DAY / 2), ("tenant_tokens", DAY / 2), ("session_tokens", SESSION_IDLE)],
)
def test_when_a_budget_renews(budget, lasts):
    spending = Spending(Budgets(**{budget: 1}), None)
    spending.add(record(tenant="acme"))
    assert refusal(spending, tenant="acme", now=NOON + lasts - 1)
    assert refusal(spending, tenant="acme", now=NOON + lasts) is None


def test_a_budget_of_zero_refuses_the_first_call():
    assert refusal(Spending(Budgets(day_usd=Decimal(0)), None))


def test_only_a_budget_touches_counters_and_only_dollars_touch_prices():
    untouchable = object()
    free = Spending(Budgets(), untouchable)
    free.add(record(prices=untouchable))
    assert refusal(free) is None
    in_tokens = Spending(Budgets(day_tokens=1), None)
    in_tokens.add(record(prices=untouchable))
    assert refusal(in_tokens)


def test_an_unpriced_call_warns_once_and_counts_its_tokens(caplog):
    spending = Spending(Budgets(day_usd=Decimal(1), day_tokens=30_000), None)
    for _ in range(2):
        spending.add(record(model="no-such-model"))
    assert len(caplog.records) == 1
    assert "day_tokens" in refusal(spending)


def test_memory_forgets_the_key_used_longest_ago():
    counters = MemoryCounters(limit=2)
    counters.add({"a": 9, "b": 9}, Spent(1), 0)
    counters.read(["a"], 0)
    counters.add({"c": 9}, Spent(1), 0)
    assert counters.read(["a", "b", "c"], 0) == [Spent(1), Spent(), Spent(1)]
