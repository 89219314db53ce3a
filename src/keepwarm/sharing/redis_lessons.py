"""The lesson store of a fleet: one Redis hash, so that it is kept or lost whole.

Field `N` is the log's Nth batch of lessons. Field `@N` is its label: the number of bytes appended
up to there, and a checksum. A reader's cursor includes a label, so the reader notices if the log
has since been emptied or restored from a backup.
"""

import os

from keepwarm.sharing.lesson_file import OVERLAP
from keepwarm.sharing.lessons import News
from keepwarm.sharing.redis_link import RedisLink

KEPT_SECONDS = 90 * 86_400  # after the last lesson

_HEAD = """
local log = KEYS[1]
local head = redis.call('HMGET', log, 'trimmed', 'covered', 'last')
local trimmed, covered = tonumber(head[1] or 0), tonumber(head[2] or 0)
local last = tonumber(head[3] or 0)
local function label(n) return redis.call('HGET', log, '@' .. n) or '0' end
local function bytes(n) return tonumber(string.match(label(n), '^%d+')) end
local function cursor_at(n) return n .. ':' .. label(n) end
local function place_of(cursor)
    local n = cursor == '' and 0 or tonumber(string.match(cursor, '^%d+') or -1)
    if n >= trimmed and n <= last and (cursor == '' or cursor == cursor_at(n)) then return n end
end
"""
_APPEND = f"""{_HEAD}
if tonumber(ARGV[2]) > tonumber(redis.call('GET', KEYS[2]) or 0) then
    local name = string.format('%.0f-%.8s', bytes(last) + #ARGV[1], redis.sha1hex(ARGV[1]))
    last = last + 1
    redis.call('HSET', log, last, ARGV[1], '@' .. last, name, 'last', last)
    redis.call('EXPIRE', log, {KEPT_SECONDS})
    redis.call('SET', KEYS[2], ARGV[2], 'EX', 3600)
end
return bytes(last) - bytes(covered)
"""
_READ = f"""{_HEAD}
if last == 0 then return false end
local place, batches = place_of(ARGV[1]), {{}}
for n = (place or covered) + 1, last do batches[#batches + 1] = redis.call('HGET', log, n) end
return {{cursor_at(last), batches, not place, not place and redis.call('HGET', log, 'snapshot')}}
"""
_COMPACT = f"""{_HEAD}
local place = place_of(ARGV[1])
if place and place > covered then
    redis.call('HSET', log, 'snapshot', ARGV[2], 'covered', place)
    while trimmed < place and bytes(place) - bytes(trimmed + 1) >= tonumber(ARGV[3]) do
        redis.call('HDEL', log, trimmed + 1, '@' .. trimmed)
        trimmed = trimmed + 1
    end
    redis.call('HSET', log, 'trimmed', trimmed)
end
"""


class RedisLessons:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._log = f"{link.prefix}lessons"
        self.after_fork()

    def after_fork(self) -> None:
        self._writer = f"{self._link.prefix}appended:{os.urandom(8).hex()}"
        self._latest, self._number = b"", 0

    def append(self, batch: bytes) -> int:
        # A batch whose answer was lost comes again under the same number, and is added once.
        if batch != self._latest:
            self._latest, self._number = batch, self._number + 1
        return int(self._link.run(_APPEND, [self._log, self._writer], batch, self._number))

    def read(self, cursor: str | None) -> News:
        found = self._link.run(_READ, [self._log], "none" if cursor is None else cursor)
        if found is None:
            return News("", restart=cursor is None)
        after, batches, restart, snapshot = found
        return News(after.decode(), batches, bool(restart), snapshot)

    def compact(self, snapshot: bytes, cursor: str, *, erase: bool = False) -> None:
        self._link.run(_COMPACT, [self._log], cursor, snapshot, 0 if erase else OVERLAP)

    def discard(self) -> None:
        self._link.run("redis.call('DEL', KEYS[1])", [self._log])

    def close(self) -> None:
        self._link.close()
