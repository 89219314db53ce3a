"""Checks what the planner assumes of a cache, and bills one conversation with and without it."""

import time
from collections.abc import Callable
from contextlib import suppress
from math import ceil

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.engine.hinting import Hints
from keepwarm.errors import KeepwarmError
from keepwarm.formats.base import MARKED
from keepwarm.formats.blocks import Request
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.formats.reply import Usage
from keepwarm.misses.loss import input_cost
from keepwarm.providers.rules import Control, Rules
from keepwarm.settings import Settings
from keepwarm.tools.probe.advice import tables_for
from keepwarm.tools.probe.trials import (
    MOST_CALLS,
    PAUSE,
    Billed,
    Conversation,
    Outcome,
    Probe,
    Variant,
    has_read,
    new_text,
    request_for,
)

TURNS = 4  # of the conversation
_SIZES = 5  # of prompt, that are tried in search of the minimum
_LEAST_MARGIN = 32  # tokens, since a prompt's size can be chosen only roughly
_PIECES = 4
# Shares of the default lifetime. An entry should outlast all but the last.
_AGES = (0.1, 0.5, 0.9, 1.2)
_EXPIRED = _AGES[-1]


class Bench:
    """Sends the calls of the checks, under the settings that the probe has found so far."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.target = probe, probe.target
        self._plain = self.engine("off")

    def settings(self, prompt_cache: str) -> Settings:
        target = self.target
        tables = tables_for(target, self.probe.found)
        entry = tables["providers"][target.name]
        own = tables["models"][target.model]["rules"] if "models" in tables else {}
        entry |= {"prompt_cache": prompt_cache, "rules": entry.get("rules", {}) | own}
        return Settings(models=target.settings.models, providers={target.name: entry})

    def engine(self, prompt_cache: str) -> Engine:
        return Engine(self.settings(prompt_cache), time.time)

    @property
    def rules(self) -> Rules:
        return replace(self.target, settings=self.settings("auto")).rules

    def text(self, tokens: int | None = None) -> str:
        """A new one. It is never longer than the size whose cost the user agreed to."""
        size, counted = self.probe.size, self.probe.found.prompt_tokens
        return new_text(size if tokens is None else min(size, size * tokens // counted))

    def cached(self, system: str, turns: int) -> bytes:
        """A request with the marker or the key that this endpoint was seen to need."""
        return request_for(self.target, system, turns, self.probe.variant)[1]

    def unmarked(self, system: str, turns: int, opening: str = "") -> bytes:
        return request_for(self.target, system, turns, Variant(), opening)[1]

    def parsed(self, body: bytes) -> Request:
        return Reader(Keyed(b"")).read(self.target.dialect, Document.parse(body), self.rules)

    def marked_for_longer(self, system: str, turns: int) -> bytes:
        """A request whose only marker is at its end, and asks for the second lifetime."""
        request, rules = self.parsed(self.unmarked(system, turns)), self.rules
        last, name = len(request.blocks) - 1, rules.lifetimes[1].name
        return self.target.dialect.mark(request.document, request, last, name, rules).encode()

    def send(self, body: bytes, engine: Engine | None = None, cache: bool | None = None) -> Usage:
        """As it is, unless an `engine` is given to edit it."""
        url, headers, hints = self.target.url, self.target.headers, Hints(cache=cache)
        return self._usage((engine or self._plain).prepare(url, headers, body, hints=hints))

    def ping(self, body: bytes) -> Usage:
        return self._usage(self._plain.prepare_warming(self.target.url, self.target.headers, body))

    def _usage(self, call: Call) -> Usage:
        if (record := self.probe.send(call)) is None:
            raise KeepwarmError(self.probe.refusal)
        if record.usage is None:
            raise KeepwarmError("A reply had no usage.")
        return record.usage

    def reads_back(self, turn: Callable[[int], Usage]) -> bool:
        """Whether a later turn reads the first. An automatic cache gets a second chance."""
        first = turn(1)
        if has_read(first, turn(2)):
            return True
        if self.rules.control is Control.MARKERS:
            return False
        time.sleep(PAUSE)
        return has_read(first, turn(3))

    def caches(self, tokens: int) -> bool:
        system = self.text(tokens)
        return self.reads_back(lambda turns: self.send(self.cached(system, turns)))

    def wait(self, since: float, lifetimes: float) -> int:
        """Until so many default lifetimes have passed, which it returns in seconds."""
        seconds = round(lifetimes * self.rules.lifetimes[0].seconds)
        time.sleep(max(0, since + seconds - time.time()))
        return seconds


def _minimum(bench: Bench) -> Outcome:
    """Try a little over the minimum and a little under. If either surprises, search by halves."""
    rules = bench.rules
    least = ceil(rules.minimum / rules.step) * rules.step  # less than a step is never reported
    margin = max(least // 10, _LEAST_MARGIN)
    over, under = least + margin, rules.minimum - margin
    if not bench.caches(over):
        uncached, cached, tried = over, max(over, bench.probe.found.prompt_tokens), 1
    elif under > margin and bench.caches(under):
        uncached, cached, tried = 0, under, 2
    else:
        return Outcome("holds", f"A prompt of about {over:,} tokens was cached.")
    for _ in range(_SIZES - tried):
        middle = (uncached + cached) // 2
        uncached, cached = (uncached, middle) if bench.caches(middle) else (middle, cached)
    seen = f"The minimum is between {uncached:,} and {cached:,} tokens, not {rules.minimum:,}."
    return Outcome("differs", seen, rules={"minimum": cached})


def _edits(bench: Bench) -> Outcome:
    """The long text is in a message, so it is read only if a marker can move along the history."""
    engine, opening = bench.engine("auto"), bench.text()
    if bench.reads_back(
        lambda turns: bench.send(bench.unmarked("Be brief.", turns, opening), engine, cache=True)
    ):
        return Outcome("holds", "With keepwarm's edits, a turn read the one before it.")
    return Outcome("differs", "With keepwarm's edits, a conversation's messages were not cached.")


def _split(bench: Bench) -> Outcome:
    system, dialect = bench.text(), bench.target.dialect
    request, lines = bench.parsed(whole := bench.unmarked(system, 1)), system.splitlines(True)
    each = ceil(len(lines) / _PIECES)
    pieces = ["".join(lines[at : at + each]) for at in range(0, len(lines), each)]
    cut = dialect.split(request.document, request, 0, pieces).encode()
    before, after = bench.send(whole).total_input, bench.send(cut).total_input
    seen = f"A prompt was {before:,} tokens whole, and {after:,} in {len(pieces)} blocks."
    if after <= before:
        return Outcome("holds", seen)
    return Outcome("differs", seen, settings={"stabilize": False})


def _lifetime(bench: Bench) -> Outcome:
    """A read renews an entry, so each age needs an entry of its own."""
    default, *longer = bench.rules.lifetimes
    systems = [bench.text() for _ in _AGES]
    written = [(time.time(), bench.send(bench.cached(system, 1))) for system in systems]
    lasted, read_at = 0, None
    for age, system, (since, first) in zip(_AGES, systems, written, strict=True):
        seconds = bench.wait(since, age)
        if has_read(first, bench.send(bench.cached(system, 2))):
            lasted, read_at = seconds, age
    if read_at is None:
        return Outcome("differs", "No entry lasted even a tenth of the lifetime.")
    seen = f"The oldest entry that was read had been idle for {lasted:,} seconds."
    if read_at == _AGES[-2]:
        return Outcome("holds", seen)
    lifetimes = to_builtins([replace(default, seconds=lasted), *longer])
    return Outcome("differs", seen, rules={"lifetimes": lifetimes})


def _ping(bench: Bench) -> Outcome:
    system, since = bench.text(), time.time()
    first = bench.send(body := bench.cached(system, 1))
    bench.wait(since, _EXPIRED / 2)
    pinged = bench.ping(body)
    seconds = bench.wait(since, _EXPIRED)
    if has_read(first, pinged) and has_read(first, bench.send(bench.cached(system, 2))):
        return Outcome("holds", f"With one ping, an entry was read after {seconds:,} seconds.")
    return Outcome("differs", "A ping did not renew an entry.", settings={"keep_alive": False})


def _longer_lifetime(bench: Bench) -> Outcome:
    system, since = bench.text(), time.time()
    default, longer, *_ = bench.rules.lifetimes
    first = bench.send(bench.marked_for_longer(system, 1))
    seconds = bench.wait(since, _EXPIRED)
    if has_read(first, bench.send(bench.marked_for_longer(system, 2))):
        return Outcome("holds", f"A {longer.name} entry was read after {seconds:,} seconds.")
    seen = f"A {longer.name} entry was gone after {seconds:,} seconds."
    return Outcome("differs", seen, rules={"lifetimes": to_builtins([default])})


def _longer_on_default(bench: Bench) -> Outcome:
    """The planner expects an entry to last no longer than the one that its call read."""
    system, (default, longer, *_) = bench.text(), bench.rules.lifetimes
    first, since = bench.send(bench.cached(system, 1)), time.time()
    if not has_read(first, bench.send(bench.marked_for_longer(system, 2))):
        return Outcome("unknown", f"The {default.name} base was not read.")
    bench.wait(since, _EXPIRED)
    entry = f"A {longer.name} entry on a {default.name} base"
    if has_read(first, bench.send(bench.marked_for_longer(system, 3))):
        return Outcome("differs", f"{entry} outlived the base, which is better than assumed.")
    return Outcome("holds", f"{entry} expired with the base.")


def _has_longer(rules: Rules) -> bool:
    return rules.control is Control.MARKERS and len(rules.lifetimes) > 1


class Check(Struct, frozen=True, kw_only=True):
    run: Callable[[Bench], Outcome]
    calls: int  # at the most
    waits: bool = False  # until an entry with the default lifetime has expired
    applies: Callable[[Rules], bool] = lambda _: True


# In this order, since each check runs under the overrides that the earlier ones found.
CHECKS = {
    "minimum": Check(run=_minimum, calls=3 * _SIZES),
    "edits": Check(run=_edits, calls=3),
    "split": Check(run=_split, calls=2, applies=lambda rules: rules.control in MARKED),
    "lifetime": Check(run=_lifetime, calls=2 * len(_AGES), waits=True),
    "ping": Check(run=_ping, calls=3, waits=True),
    "longer_lifetime": Check(run=_longer_lifetime, calls=2, waits=True, applies=_has_longer),
    "longer_on_default": Check(run=_longer_on_default, calls=3, waits=True, applies=_has_longer),
}


def most_calls(wait: bool) -> int:
    """Of a whole probe."""
    checking = sum(check.calls for check in CHECKS.values() if wait or not check.waits)
    return MOST_CALLS + checking + 2 * TURNS


def minutes_of_waiting(rules: Rules) -> int:
    waits = sum(check.waits and check.applies(rules) for check in CHECKS.values())
    return ceil(waits * _EXPIRED * rules.lifetimes[0].seconds / 60)


def check_assumptions(probe: Probe, wait: bool) -> None:
    """Add to the findings of a probe that saw caching. A call that fails loses none of them."""
    bench, found = Bench(probe), probe.found
    for name, check in CHECKS.items():
        if check.applies(bench.rules) and (wait or not check.waits):
            try:
                found.checks[name] = check.run(bench)
            except KeepwarmError as error:
                found.checks[name] = Outcome("unknown", str(error))
    with suppress(KeepwarmError):
        found.conversation = Conversation(TURNS, _talk(bench, "off"), _talk(bench, "auto"))


def _talk(bench: Bench, prompt_cache: str) -> Billed:
    """Each conversation has a text of its own, so that neither reads what the other wrote."""
    engine, system = bench.engine(prompt_cache), bench.text()
    usages = [bench.send(bench.unmarked(system, n), engine) for n in range(1, TURNS + 1)]
    return Billed(
        input_tokens=sum(usage.total_input for usage in usages),
        read_tokens=sum(usage.cache_read for usage in usages),
        input_usd=input_cost(bench.probe.records[-TURNS:]),  # output varies by chance
    )
