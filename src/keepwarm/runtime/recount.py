"""Works out the budgets' totals from the ledger, for when their own database is damaged."""

import json
import logging
import sys

from sqlalchemy import select

from keepwarm.accounting.budgets import DAY, Payer, Spending
from keepwarm.accounting.counters import Change, MemoryCounters, Spent
from keepwarm.accounting.record import Flag
from keepwarm.engine.once import KEPT, claim_for
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database, lock_for
from keepwarm.ledger.rows import budgeted_in
from keepwarm.ledger.schema import calls
from keepwarm.settings import Budgets, Settings

# Other processes may have set other budgets than this one has.
_EVERY_BUDGET = Settings(budgets=Budgets(session_tokens=1, tenant_tokens=1, day_tokens=1))
_ROWS = select(*calls.c["id", "flags", "raw_usage", "kind", "account", "tenant", "session"])


def recount(location: Database, now: float) -> list[Change]:
    """Counts each recent row again, a day at a time, as the budgets first counted it."""
    totals = MemoryCounters(limit=sys.maxsize)
    spending = Spending(_EVERY_BUDGET, totals)
    try:
        for day in range(int(now - KEPT), int(now) + DAY, DAY):
            query = _ROWS.where(calls.c.at >= day, calls.c.at < day + DAY).order_by(calls.c.at)
            with lock_for(location):
                rows = Ledger.at(location).fetch(query)
            for row_id, listed, raw_usage, kind, account, tenant, session in rows:
                budgeted, flags = budgeted_in(raw_usage), json.loads(listed)
                if budgeted is None or Flag.PENDING in flags:
                    continue
                payer = Payer(account, tenant, session, is_ping=kind == "ping")
                cost, at = Spent(budgeted.tokens, budgeted.picodollars), budgeted.at
                totals.add(spending.bill(payer, cost, at), at)
                if Flag.BATCH in flags or Flag.BACKGROUND in flags:  # which can be read again
                    totals.add([claim_for(row_id, at)], at)
    except KeepwarmError as error:
        logging.getLogger("keepwarm").warning("%s So it cannot restore the budgets.", error)
    return totals.live(now)
