"""A made-up team's ledger: seeded rows, and a quick way to load very many of them."""

import random
import sqlite3
from contextlib import closing
from itertools import accumulate, count
from pathlib import Path

from keepwarm.accounting.miss import Cause
from keepwarm.ledger import schema
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.rows import to_row
from keepwarm.ledger.schema import Trait
from tests.ledger.records import NOON, record

DAYS, TENANTS = 90, 400
# Nanodollars for an input token.
MODELS = {
    "claude-sonnet-4-6": 3000,
    "claude-haiku-4-5": 1000,
    "claude-opus-4-6": 5000,
    "gpt-5": 1250,
    "gpt-5-mini": 250,
    "gemini-2.5-pro": 1250,
}
_CAUSES = [Cause.SYSTEM_CHANGED, Cause.TOOLS_CHANGED, Cause.HISTORY_CHANGED, Cause.PROVIDER]
_FAILURE = Trait.FAILED | Trait.NO_USAGE | Trait.NO_COST | Trait.NO_UNCACHED_COST
_FAILURE |= Trait.NO_BASELINE_COST | Trait.NO_OUTPUT_COST
_PROJECTED = Trait.PROJECTED | Trait.CHECKED
_FIX = "Move the text that changes after the cached prefix, or set stabilize = true."
_USAGE = (
    '{"input_tokens":%d,"cache_read_input_tokens":%d,"cache_creation_input_tokens":%d,'
    '"output_tokens":%d,"service_tier":"standard"}'
)
# Each call that wrote to the cache made one entry, and seven in eight are read later.
ENTRIES = (
    """INSERT INTO keepwarm_writes
    (entry, call, at, expires_at, model, session, tenant, simulated, tokens, premium_nano)
    SELECT id, id, at, at + 300, model, session, tenant, simulated, cache_write, cache_write * 750
    FROM keepwarm_calls WHERE cache_write > 0""",
    """INSERT INTO keepwarm_reads (entry, at)
    SELECT entry, at + 25 FROM keepwarm_writes WHERE entry >= '2'""",
)


def generate(total, seed=0):
    """Sessions of about 20 rows, with pauses, pings, misses, failures and a second model."""
    chance, made = random.Random(seed), 0
    plain = dict.fromkeys(schema.calls.c.keys()) | schema.to_columns(to_row(record()))
    skew = list(accumulate(1 / rank for rank in range(1, TENANTS + 1)))
    for number in count():
        [tenant] = chance.choices(range(TENANTS), cum_weights=skew)
        start = NOON - DAYS * 86_400 * (1 - made / total)
        shared = plain | {
            "session": f"ticket-{chance.getrandbits(32):08x}-{number}",
            "tenant": f"tenant-{tenant}",
            "label": f"feature-{number % 8}",
            "site": f"shop/feature_{number % 8}.py:{10 + number % 24}",
        }
        for row in _session(chance, shared, start):
            if made == total:
                return
            made += 1
            yield row


def _session(chance, shared, at):
    [main] = chance.choices(list(MODELS), [8, 3, 1, 4, 3, 2])
    talk, aside = (f"{chance.getrandbits(64):016x}" for _ in "ab")
    held, pinged = 0, chance.random() < 0.5

    def row(read, written, output, model=main, conversation=talk, traits=0, **more):
        price, uncached = MODELS[model], chance.randrange(3, 300)
        whole = (uncached + read + written + 5 * output) * price * 10**6
        cost = (100 * uncached + 10 * read + 125 * written + 500 * output) * price * 10**4
        made = shared | {
            "id": f"{chance.getrandbits(128):032x}",
            "at": at,
            "hour": int(at // 3600),
            "day": int(at // 86_400),
            "traits": int(traits if traits & Trait.FAILED else traits | _PROJECTED),
            "model": model,
            "served_model": model,
            "conversation": conversation,
            "uncached": uncached,
            "cache_read": read,
            "cache_write": written,
            "output": output,
            "raw_usage": _USAGE % (uncached, read, written, output),
        }
        if traits & Trait.UPKEEP:
            whole = 0
        projection = cost, cost // 50, abs(whole - cost)
        amounts = (cost, whole, whole, 5 * output * price * 10**6, *projection)
        for name, femto in zip(schema.MONEY, amounts, strict=True):
            made[f"{name}_micro"], made[f"{name}_femto"] = divmod(femto, 10**9)
        return made | more

    def pings(number):
        nonlocal at
        for _ in range(number):
            at += 285
            yield row(held, 0, 1, traits=Trait.UPKEEP, kind="ping")

    for _ in range(1 + int(chance.lognormvariate(2.3, 1))):
        luck, cause = chance.random(), None
        if luck < 0.08 and held:  # someone stepped away
            if pinged:
                yield from pings(chance.randrange(1, 4))
            else:
                at, cause = at + 300 + chance.expovariate(1 / 1800), Cause.EXPIRED
        elif luck < 0.12 and held:
            cause = chance.choice(_CAUSES)
        elif luck < 0.14:
            yield row(0, 0, 40, model="claude-haiku-4-5", conversation=aside)
        elif luck < 0.15:
            yield row(0, 0, 0, traits=_FAILURE, status=529) | dict.fromkeys(schema.SUMMED)
        at += chance.expovariate(1 / 25)
        new, output = chance.randrange(200, 3000) if held else 8000, chance.randrange(20, 900)
        if cause:
            lost = divmod(held * MODELS[main] * 115 * 10**4, 10**9)
            miss = {"cause": cause.value, "path": "system[0]", "fix": _FIX, "tokens": held}
            miss |= {"cost_micro": lost[0], "cost_femto": lost[1]}
            yield row(0, held + new, output, **{f"miss_{key}": v for key, v in miss.items()})
        else:
            yield row(held, new, output)
        held += new
    yield from pings(chance.randrange(1, 4) if pinged else 0)


def load(location, total):
    """With the ledger's own migration, indexes and triggers in place throughout."""
    Ledger.at(location).insert([to_row(record(at=NOON))], print)
    names = schema.calls.c.keys()
    rows = ([row[name] for name in names] for row in generate(total - 1))
    target = f"keepwarm_calls ({', '.join(names)})"
    if isinstance(location, Path):
        with closing(sqlite3.connect(location)) as database, database:
            database.execute("PRAGMA cache_size = -1000000")
            database.executemany(
                f"INSERT INTO {target} VALUES ({','.join('?' * len(names))})", rows
            )
            for statement in ENTRIES:
                database.execute(statement)
        return
    import psycopg

    with psycopg.connect(location.reveal(), autocommit=True) as database:
        with database.cursor().copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        for statement in ENTRIES:
            database.execute(statement)
        database.execute("VACUUM ANALYZE")  # as autovacuum would have, over 90 days
