"""Budget counters that a fleet shares, in Redis.

A process sends its whole share of a total, never an increment. So a share can be sent again after
a lost answer, or to a Redis that has lost its data, and still counts once.
"""

import math
import os
from collections.abc import Mapping

from msgspec import json

from keepwarm.accounting.counters import Spent
from keepwarm.sharing.redis_link import RedisLink
from keepwarm.sharing.trading import Stored, Total, Traded, TradingCounters

LATEST = 4096  # totals that a process is told of unasked: those that changed last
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
local taken = had >= tonumber(ARGV[7]) and turn > had
if taken then redis.call('SET', writer, turn) end
if taken and #shares > 0 then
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


class RedisCounters(TradingCounters):
    """Its thread never rests, so that a replica with no calls still refills an emptied Redis."""

    _DRIVER = "redis"

    def __init__(self, link: RedisLink, key: bytes) -> None:
        self._link = link
        super().__init__(key, lull=math.inf)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._link.close()
        self._writer = f"{self._link.prefix}counted:{os.urandom(8).hex()}"
        self._turn = self._confirmed = 0
        self._since = b"0"

    def _exchange(
        self, sending: Mapping[str, Total], wanted: set[str], now: float
    ) -> Traded | None:
        shares = [
            (name, each.owner.hex(), str(each.own.tokens), str(each.own.picodollars), each.expiry)
            for name, each in sending.items()
            if each.expiry > now
        ]
        self._turn += 1
        had, since, found = self._link.run(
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
        if had < self._confirmed:
            self._confirmed = had
            self._send_all_again()
            return None
        self._confirmed, self._since, totals = self._turn, since, {}
        for line in filter(None, found.decode().split(",")):
            name, tokens, picodollars, expiry = line.split()
            totals[name] = Stored(Spent(int(tokens), int(picodollars)), float(expiry))
        return Traded(totals)

    def _send_all_again(self) -> None:
        with self._lock:
            for name, total in self._totals.items():
                total.floor = total.others
                if total.own != Spent():
                    self._unsent.put(name, total)

    def _let_go(self) -> None:
        self._link.close()
