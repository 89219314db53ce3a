"""The calls of a probe, and what their answers show."""

import time
from collections.abc import Callable
from decimal import Decimal
from os import urandom
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Flag, Record
from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.errors import KeepwarmError
from keepwarm.formats.reply import Usage
from keepwarm.providers.rules import Control
from keepwarm.tools.direct import REJECTIONS, send, without_key
from keepwarm.tools.probe.target import Target
from keepwarm.tools.replay.filler import prose
from keepwarm.tools.request_files import compact

PAUSE = 3.0  # seconds; some caches take a moment to store an entry
MOST_CALLS = 11  # three each when plain, marked and keyed, and two streams
OUTPUT_TOKENS = 16
_LEAST_TOKENS, _MOST_TOKENS = 300, 50_000

Effect = Literal["work", "accepted", "no effect", "rejected", "not needed", "not in this API"]
Reported = Literal["with cache counts", "without cache counts", "none", "rejected"]


class Variant(Struct, frozen=True, kw_only=True):
    marked: bool = False
    key: str | None = None
    streamed: bool = False
    asks_usage: bool = False


class Outcome(Struct, frozen=True):
    """Of checking one assumption, with the overrides that follow if it is wrong."""

    result: Literal["holds", "differs", "unknown"]
    seen: str
    rules: dict[str, Any] = {}  # for this model
    settings: dict[str, Any] = {}


class Billed(Struct, frozen=True, kw_only=True):
    input_tokens: int
    read_tokens: int
    input_usd: Decimal | None


class Conversation(Struct, frozen=True):
    turns: int
    without_keepwarm: Billed
    with_keepwarm: Billed


class Findings(Struct, kw_only=True):
    caches: bool | None = None  # None: its usage does not say
    automatic: bool = False
    markers: Effect = "not in this API"
    keys: Effect = "not in this API"
    usage: Reported = "none"
    stream_usage: Reported = "none"
    stream_options: Literal["accepted", "rejected"] | None = None
    read_tokens: int = 0
    prompt_tokens: int = 0
    checks: dict[str, Outcome] = {}
    conversation: Conversation | None = None


def prompt_size(target: Target, asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= _MOST_TOKENS:
        raise KeepwarmError(f"--tokens is from 1 to {_MOST_TOKENS:,}.")
    return asked or max(_LEAST_TOKENS, target.rules.minimum * 3 // 2)


def most_cost(target: Target, tokens: int, calls: int) -> Decimal | None:
    """If every call were made, and none read anything."""
    lifetime = target.rules.lifetimes[0]
    usage = Usage(uncached=tokens, output=OUTPUT_TOKENS)
    if lifetime.write > 1:
        usage = Usage(cache_write_by_ttl={lifetime.name: tokens}, output=OUTPUT_TOKENS)
    prices = PriceBook(target.settings)
    each = prices.cost(usage, profile=target.profile, model=target.model, at=time.time())
    return None if each is None else each * calls


class Probe:
    def __init__(self, target: Target, tokens: int, tell: Callable[[int], object]) -> None:
        self.records: list[Record] = []
        self.target, self._tell = target, tell
        self._engine = Engine(target.settings)
        self.size = round(tokens * target.rules.tokens.prose)  # in bytes
        self.found = Findings()
        self._system, self.variant, self.refusal = "", Variant(), ""

    def run(self) -> Findings:
        found, dialect = self.found, self.target.dialect
        plain = self._try(Variant(), patient=self.target.rules.control is not Control.MARKERS)
        if plain == "rejected":
            raise KeepwarmError(self.refusal)
        found.automatic = plain == "work"
        if dialect.probes_markers:
            found.markers = "not needed" if found.caches else self._try(Variant(marked=True))
        if dialect.key_field:
            keyed = replace(self.variant, key=f"kw-probe-{urandom(6).hex()}")
            if found.caches:
                found.keys = "accepted" if self._call(self._system, 4, keyed) else "rejected"
            else:
                found.keys = self._try(keyed)
        self._stream()
        return found

    def _try(self, variant: Variant, patient: bool = True) -> Effect:
        """Send a prefix that nobody has sent before, and then send it again."""
        found, system = self.found, new_text(self.size)
        self._system = self._system or system
        if (first := self._call(system, 1, variant)) is None:
            return "rejected"
        for turns in (2, 3) if patient else (2,):
            if turns == 3:
                time.sleep(PAUSE)
            if (record := self._call(system, turns, variant)) is None:
                return "rejected"
            if found.usage != "with cache counts":
                found.usage = _reported(record)
            if (usage := record.usage) is None:
                break
            found.prompt_tokens = usage.total_input
            if has_read(first.usage or Usage(), usage):
                found.caches, found.read_tokens = True, usage.cache_read
                self._system, self.variant = system, variant
                return "work"
        if found.usage != "with cache counts":
            return "accepted"
        found.caches = False
        return "no effect"

    def _stream(self) -> None:
        found, variant = self.found, replace(self.variant, streamed=True)
        record = None
        if self.target.dialect.usage_option:
            record = self._call(self._system, 5, replace(variant, asks_usage=True))
            found.stream_options = "accepted" if record else "rejected"
        record = record or self._call(self._system, 5, variant)
        found.stream_usage = _reported(record) if record else "rejected"

    def _call(self, system: str, turns: int, variant: Variant) -> Record | None:
        url, body = request_for(self.target, system, turns, variant)
        return self.send(self._engine.prepare(url, self.target.headers, body))

    def send(self, call: Call) -> Record | None:
        """None if the request was rejected. Any other failure raises `KeepwarmError`."""
        self._tell(len(self.records) + 1)
        answer = send(call).decode(errors="replace")
        self.records.append(record := call.finish())
        if record.status == 200 and not answer.lstrip().startswith("<"):  # not a web page
            return record
        self.refusal = (
            f"{call.url} gave status {record.status}: {without_key(answer, call.headers)[:300]}"
        )
        if record.status not in REJECTIONS:
            raise KeepwarmError(self.refusal)
        return None


def new_text(size: int) -> str:
    """About so many bytes, which no cache has seen."""
    name = urandom(8).hex()
    return f"{name} {prose(size, name)}"


def has_read(first: Usage, later: Usage) -> bool:
    """A server's own preamble may be cached already, which shows nothing about our prompt."""
    return later.cache_read - first.cache_read > (later.total_input - first.cache_read) / 4


def request_for(
    target: Target, system: str, turns: int, variant: Variant, opening: str = ""
) -> tuple[str, bytes]:
    """Each turn extends the last, so a gateway that stores whole replies cannot answer it."""
    dialect, model, url = target.dialect, target.model, target.url
    said = [("user", f"{opening}Say OK.")]
    said += [("assistant", "OK."), ("user", "Again.")] * (turns - 1)
    body = dialect.probe(system, [dialect.message(*turn) for turn in said], variant.marked)
    if body is None:
        raise KeepwarmError(f"keepwarm cannot probe in the {dialect.name} dialect.")
    body = dialect.with_limit(dialect.with_model(body, model), model, OUTPUT_TOKENS)
    if variant.key and dialect.key_field:
        body[dialect.key_field] = variant.key
    if variant.streamed:
        url, body = dialect.streamed(url, body)
    return url, compact(body | dialect.usage_option if variant.asks_usage else body)


def _reported(record: Record) -> Reported:
    if record.usage is None or not record.usage.total_input:
        return "none"
    return "without cache counts" if Flag.CACHE_UNREPORTED in record.flags else "with cache counts"
