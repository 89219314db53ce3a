"""Budget counters that a fleet shares. Calls use memory alone, and `trade` talks to Redis.

A process sends its whole share of a total, never an increment. So a share can be sent again after
a lost answer, or to a Redis that has lost its data, and still counts once.
"""

import os
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from itertools import islice
from threading import RLock

from msgspec import Struct, field, json

from keepwarm.accounting.budgets import Spent
from keepwarm.bounded import Bounded
from keepwarm.storage.redis_link import RedisLink

MAX_KEYS = 100_000
LATEST = 4096  # totals that a process is told of unasked: those that changed last
_AT_ONCE = 1000
_CEILING = 2**63 - 1

# Amounts stay text, because Lua's numbers are too short for picodollars. Changes are ranked by the
# server's clock, which a restart does not set back.
_TRADE = f"""
local changes, writer, prefix = KEYS[1], KEYS[2], ARGV[1]
local turn, since, now = tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local time, top = redis.call('TIME'), redis.call('ZRANGE', changes, -1, -1, 'WITHSCORES')
local stamp = string.format('%.0f', math.max(time[1] * 1e6 + time[2], (top[2] or 0) + 1))

local function replace(key, unit, old, new)
    if old and old ~= '0' then
        redis.call('HINCRBY', key, unit, old:sub(1, 1) == '-' and old:sub(2) or '-' .. old)
    end
    if type(redis.pcall('HINCRBY', key, unit, new)) == 'table' then
        redis.call('HSET', key, unit, '{_CEILING}')
    end
end

local had = tonumber(redis.call('GET', writer) or 0)
local shares = cjson.decode(ARGV[5])
if had >= tonumber(ARGV[7]) and turn > had and #shares > 0 then
    redis.call('SET', writer, turn)
    for _, share in ipairs(shares) do
        local name, owner, tokens, money, expiry = unpack(share)
        local key = prefix .. name
        local kept = tonumber(redis.call('HGET', key, 'expiry') or 0)
        if kept <= now then redis.call('DEL', key) end
        local old_tokens, old_money = (redis.call('HGET', key, owner) or ''):match('(.+) (.+)')
        replace(key, 'tokens', old_tokens, tokens)
        replace(key, 'money', old_money, money)
        expiry = math.max(expiry, kept)
        redis.call('HSET', key, owner, tokens .. ' ' .. money, 'expiry', expiry)
        redis.call('EXPIRE', key, math.ceil(expiry - now))
        redis.call('ZADD', changes, stamp, name)
    end
    redis.call('ZREMRANGEBYRANK', changes, 0, -{LATEST + 1})
    redis.call('EXPIRE', changes, 31 * 86400)
    top[2] = stamp
end
redis.call('EXPIRE', writer, 3600)

local totals = {{}}
local changed = redis.call('ZRANGEBYSCORE', changes, '(' .. since, '+inf')
for _, names in ipairs({{changed, cjson.decode(ARGV[6])}}) do
    for _, name in ipairs(names) do
        local total = redis.call('HMGET', prefix .. name, 'tokens', 'money', 'expiry')
        if total[3] then totals[#totals + 1] = name .. ' ' .. table.concat(total, ' ') end
    end
end
return {{had, top[2] or '0', table.concat(totals, ',')}}
"""


class _Total(Struct, gc=False):
    expiry: float
    own: Spent = Spent()
    told: Spent = Spent()  # `own`, when it was last sent
    others: Spent = Spent()
    # Not the process's name: if it forgets a total and begins again, that is another share.
    owner: str = field(default_factory=lambda: os.urandom(8).hex())


class RedisCounters:
    def __init__(self, link: RedisLink, key: bytes) -> None:
        self._link, self._key = link, key
        self._totals: Bounded[str, _Total] = Bounded(MAX_KEYS)
        self.after_fork()

    def after_fork(self) -> None:
        """What was spent before the fork is the parent's to send."""
        self._lock = RLock()
        self._writer = f"{self._link.prefix}counted:{os.urandom(8).hex()}"
        self._turn = self._confirmed = 0
        self._since = b"0"
        self._unsent: Bounded[str, _Total] = Bounded(MAX_KEYS)
        self._wanted: Bounded[str, None] = Bounded(LATEST)
        for name, total in list(self._totals.items()):
            self._totals[name] = _Total(total.expiry, others=_sum(total.own, total.others))

    def read(self, keys: Sequence[str], now: float) -> list[Spent]:
        found = []
        with self._lock:
            for name in map(self._name, keys):
                self._wanted.put(name, None)
                total = self._live(name, now)
                found.append(_sum(total.own, total.others) if total else Spent())
        return found

    def add(self, expiries: Mapping[str, float], spent: Spent, now: float) -> None:
        with self._lock:
            for key, expiry in expiries.items():
                name = self._name(key)
                total = self._kept_until(name, expiry, now)
                total.own = _sum(total.own, spent)
                self._unsent.put(name, total)

    def trade(self, now: float) -> None:
        """Send this process's shares, and take the fleet's totals. Raises `StoreError`."""
        while self._trade_some(now):
            pass

    def _trade_some(self, now: float) -> bool:
        with self._lock:
            sending = list(islice(self._unsent.items(), _AT_ONCE))
            shares = []
            for name, total in sending:
                total.told = own = total.own
                if total.expiry > now:
                    shares.append(
                        (name, total.owner, str(own.tokens), str(own.picodollars), total.expiry)
                    )
            wanted = list(self._wanted)
            self._wanted.clear()
        self._turn += 1
        had, self._since, totals = self._link.run(
            _TRADE,
            [f"{self._link.prefix}changes", self._writer],
            f"{self._link.prefix}total:",
            self._turn,
            self._since,
            now,
            json.encode(shares),
            json.encode(wanted),
            self._confirmed,
        )
        # Redis then took nothing, so that a lost answer cannot hide what it has forgotten.
        forgotten = had < self._confirmed
        with self._lock:
            if forgotten:
                self._unsent.update(each for each in self._totals.items() if each[1].own != Spent())
            for name, total in () if forgotten else sending:
                if total.own == total.told and self._unsent.get(name) is total:
                    del self._unsent[name]
        self._confirmed = self._turn if shares and not forgotten else had
        for line in filter(None, totals.decode().split(",")):
            name, tokens, picodollars, expiry = line.split()
            self._take(name, Spent(int(tokens), int(picodollars)), float(expiry), now)
        return forgotten or len(sending) == _AT_ONCE

    def _take(self, name: str, fleet: Spent, expiry: float, now: float) -> None:
        if expiry <= now:
            return
        with self._lock:
            total = self._kept_until(name, expiry, now)
            # It never falls, so that a Redis that comes back empty opens no spent budget.
            total.others = Spent(
                max(total.others.tokens, fleet.tokens - total.told.tokens),
                max(total.others.picodollars, fleet.picodollars - total.told.picodollars),
            )

    def _live(self, name: str, now: float) -> _Total | None:
        total = self._totals.get(name)
        return self._totals.put(name, total) if total and total.expiry > now else None

    def _kept_until(self, name: str, expiry: float, now: float) -> _Total:
        total = self._live(name, now) or self._totals.put(name, _Total(expiry))
        total.expiry = max(total.expiry, expiry)
        return total

    def _name(self, key: str) -> str:
        """A key holds a session's or a tenant's name, which stays in this process."""
        text = key.encode(errors="surrogatepass")
        return blake2b(text, key=self._key, person=b"counter", digest_size=12).hexdigest()


def _sum(a: Spent, b: Spent) -> Spent:
    return Spent(min(a.tokens + b.tokens, _CEILING), min(a.picodollars + b.picodollars, _CEILING))
