"""The ledger as a user sees it, to compare with what a server says that it billed."""

import json
import subprocess
from itertools import pairwise

import keepwarm
from tests.support import preloaded

BUCKETS = ("uncached", "cache_read", "cache_write", "output")


def report(*options):
    """`keepwarm report --json`, from another process, once this one has flushed."""
    assert keepwarm.flush()
    command = [preloaded.python(), "-m", "keepwarm", "report", "--json", *options]
    return json.loads(subprocess.check_output(command, timeout=60))


def assert_ledger_equals(bills):
    """The ledger has one whole row for each bill, and the same tokens in each bucket."""
    expected = {name: sum(getattr(bill, name) for bill in bills) for name in BUCKETS}
    expected |= {"calls": len(bills), "partial": 0, "failed": 0, "unreported": 0}
    ledger = report()
    assert {name: ledger[name] for name in expected} == expected


def assert_later_turns_are_read(bills, share):
    """Each turn reads at least `share` of the turn before it from the cache."""
    assert len(bills) > 1
    for before, bill in pairwise(bills):
        assert bill.cache_read >= share * before.total_input > 0, bills
