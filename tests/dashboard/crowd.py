"""A ledger with more of everything than one screen holds."""

from decimal import Decimal

from keepwarm.accounting.miss import Cause, Change, Miss
from keepwarm.formats.reply import Usage
from tests.ledger.records import NOON, record, store

FIX = "Move the clock to the newest message."
LONG, DEAREST_MISS, LESSER_MISS = 2500, 40, 1300  # the long session's calls, and two of their rows
# Wide spaces, a family, a flag, an emoji newer than Python's tables, Persian, and two spaces.
NAMES = [
    "山田\u3000太郎",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 home",
    "\U0001f3f4\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f \U0001fa77",
    "\u0645\u06cc\u200c\u0631\u0648\u0645",
    "a  b\u00a0c",
]
_HUGE = Usage(uncached=9_000_000_000, cache_read=90_000_000_000, output=100)


def miss(cause, usd, **more):
    return Miss(cause=cause, lost_tokens=18_000, price=lambda: Decimal(usd), **more)


def clock(usd):
    return miss(Cause.SYSTEM_CHANGED, usd, path="system[2]", kind=Change.CLOCK, fix=FIX)


def fill(home):
    misses = {DEAREST_MISS: clock("5"), LESSER_MISS: clock("2"), 2400: miss(Cause.EXPIRED, "1")}
    misses[2450] = miss(Cause.COMPACTION, "90")
    long = [
        record(session="long", tenant="acme", at=NOON - 90_000 + 10 * row, miss=misses.get(row))
        for row in range(1, LONG + 1)
    ]
    many = [
        record(
            session=f"ticket-{n:02}",
            tenant=f"Client {n:02}",
            usage=Usage(uncached=1000 * (40 - n)),
            miss=clock("0.01"),
        )
        for n in range(30)
    ]
    # Busy on one model while the other waits, and then one true pause of 20 minutes.
    turns = [(0, "opus"), *((60 * n, "sonnet") for n in range(1, 10)), (600, "opus")]
    mixed = [
        record(session="mixed", model=f"claude-{model}-4-6", at=NOON + second)
        for second, model in (*turns, (1800, "opus"))
    ]
    odd = [record(session=name, label=name, tenant="odd", usage=_HUGE) for name in NAMES]
    store(home / "ledger.db", *long, *many, *mixed, *odd)
