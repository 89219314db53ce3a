"""What the chat shows. Replies go to standard output, and all else to standard error."""

import time
import unicodedata
from decimal import Decimal
from typing import Any

from keepwarm.accounting.record import Flag, Record
from keepwarm.cli.chat_link import Answer
from keepwarm.cli.common import json_line, printable
from keepwarm.cli.display import counted, dollars, percent, plain_console

_LAYOUT = "\n\t\u200c\u200d"  # the joiners are part of Persian spelling and of emoji


def harmless(text: str) -> str:
    """Lines and spaces stay; whatever a terminal would obey is spelled out."""
    return "".join(
        c if c in _LAYOUT or unicodedata.category(c) == "Zs" else printable(c)
        for c in text.replace("\r", "")
    )


class View:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._console = plain_console(stderr=True)
        self._mid_line = False

    def stream(self, text: str) -> None:
        if text and not self._as_json:
            self._mid_line = not text.endswith("\n")
            print(harmless(text), end="", flush=True)

    def note(self, text: str, style: str = "dim") -> None:
        self._console.print(harmless(text), style=style, soft_wrap=True)

    def turn(self, number: int, kind: str, answer: Answer) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)
        if self._as_json:
            print(json_line({"turn": number, "kind": kind} | _facts(answer)), flush=True)
        elif answer.record.usage or not answer.error:
            self.status(answer)

    def status(self, answer: Answer) -> None:
        self.note(status_line(answer, time.time()), "cyan")
        if miss := answer.record.miss:
            where = f" at {miss.path}" if miss.path else ""
            price = "" if miss.lost_usd is None else f", {dollars(miss.lost_usd)}"
            lost = f"{miss.lost_tokens:,} tokens{price}"
            self.note(f"Miss: {miss.cause.value}{where} ({lost}). {miss.fix}", "yellow")

    def total(self, records: list[Record]) -> None:
        billed = [record for record in records if record.usage]
        if not billed:
            return
        costs, savings = [r.cost for r in billed], [saving(r) for r in billed]
        label = "simulated " * any(record.simulated for record in billed)
        calls = counted(len(billed), f"{label}call")
        text = f"{calls}: {_money(_sum(costs), _sum(savings), ', ')}"
        if short := sum(r.partial or (r.status == 200 and not r.usage) for r in records):
            text += f"; {short} cut short or without usage, so the bill may be higher"
        self.note(text + ".")


def saving(record: Record) -> Decimal | None:
    """Against no caching, net of the write premium. Unknown where reads are not reported."""
    if record.cost is None or record.uncached_cost is None or _hit_rate(record) is None:
        return None
    return record.uncached_cost - record.cost


def status_line(answer: Answer, now: float) -> str:
    record, usage = answer.record, answer.record.usage
    parts = ["simulated"] * record.simulated + ["stopped"] * answer.interrupted
    if usage is None:
        return " | ".join([*parts, "no usage was reported, so hits and cost are unknown"])
    if (hit_rate := _hit_rate(record)) is None:
        parts.append(f"hits not reported ({usage.total_input:,} tokens in)")
    else:
        parts.append(f"hit {percent(hit_rate)} of {usage.total_input:,}")
    if usage.cache_write:
        parts.append(f"wrote {usage.cache_write:,}")
    parts.append(_money(record.cost, saving(record), " | ", at_least=record.partial))
    if answer.expires_at is not None:
        minutes, seconds = divmod(int(answer.expires_at - now), 60)
        parts.append("expired" if minutes < 0 else f"expires in {minutes}m{seconds:02}s")
    return " | ".join(parts)


def _money(cost: Decimal | None, saved: Decimal | None, gap: str, at_least: bool = False) -> str:
    if cost is None:
        return "no price known"
    return f"cost {'at least ' * at_least}{dollars(cost)}{gap}saved {dollars(saved)}"


def _sum(amounts: list[Decimal | None]) -> Decimal | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known, Decimal(0)) if len(known) == len(amounts) else None


def _hit_rate(record: Record) -> float | None:
    unknown = Flag.CACHE_UNREPORTED in record.flags
    return None if record.usage is None or unknown else record.usage.hit_rate


def _facts(answer: Answer) -> dict[str, Any]:
    record, miss, expires_at = answer.record, answer.record.miss, answer.expires_at
    names = ("provider", "model", "simulated", "status", "usage", "partial", "cost")
    miss_names = ("cause", "path", "lost_tokens", "lost_usd", "fix")
    return {name: getattr(record, name) for name in names} | {
        "text": answer.assembly.text,
        "hit_rate": _hit_rate(record),
        "saved": saving(record),
        "expires_in": None if expires_at is None else max(0, int(expires_at - time.time())),
        "miss": miss and {name: getattr(miss, name) for name in miss_names},
        "interrupted": answer.interrupted,
        "error": answer.error,
    }
