"""The simulator against the real Claude API, on recorded traffic.

Run from the repository's root: python -m benchmarks.simulator_accuracy
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from keepwarm.providers.catalog import rules_for
from keepwarm.simulator import Bill, Simulator, VirtualClock
from tests.support.data import recorded

CLAUDE_API = "https://api.anthropic.com/v1/messages"
SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp")
TOLERANCE = 0.05


@dataclass
class Comparison:
    exchange: dict
    bill: Bill
    started_warm: bool  # the recording's first call already read from the cache
    sizes: list[tuple[int, int]]  # real and simulated prompt tokens, of this call and the last

    @property
    def real(self):
        return self.exchange["expected"]

    @property
    def real_hit(self):
        return self.real["cache_read"] > 0

    @property
    def same_outcome(self):
        return self.real_hit == (self.bill.cache_read > 0)

    @property
    def real_share(self):
        return self.real["cache_read"] / self.real["total_input"]

    @property
    def close(self):
        return abs(self.real_share - self.bill.hit_rate) <= TOLERANCE


def compare():
    """Replay each recording on an empty cache, and pair its later calls with the real usage."""
    recordings = defaultdict(list)
    for exchange in recorded():
        if exchange["url"].partition("?")[0] == CLAUDE_API and exchange["status"] == 200:
            recordings[exchange["recording"]].append(exchange)
    comparisons = []
    for exchanges in recordings.values():
        exchanges.sort(key=lambda exchange: exchange["seq"])
        calls = list(zip(exchanges, _play(exchanges), strict=True))
        warm = bool(exchanges[0]["expected"] and exchanges[0]["expected"]["cache_read"])
        for pair in pairwise(calls):
            exchange, bill = pair[1]
            if exchange["expected"] and not _has_server_tools(exchange["request"]):
                sizes = [
                    (e["expected"]["total_input"], b.total_input) for e, b in pair if e["expected"]
                ]
                comparisons.append(Comparison(exchange, bill, warm, sizes))
    return comparisons


def _play(exchanges):
    """Gaps are as recorded, or a second where the recorder kept no times."""
    clock = VirtualClock()
    simulator = Simulator(clock)
    bills, previous = [], None
    for exchange in exchanges:
        at = exchange["recorded_at"] and datetime.fromisoformat(exchange["recorded_at"])
        clock.advance(max((at - previous).total_seconds(), 0) if at and previous else 1)
        body = json.dumps(exchange["request"]).encode()
        bills.append(simulator.respond(exchange["url"], {}, body).bill)
        previous = at
    return bills


def _has_server_tools(request):
    kinds = [tool.get("type") or "" for tool in request.get("tools") or ()]
    return bool(request.get("mcp_servers")) or any(kind.startswith(SERVER_TOOLS) for kind in kinds)


def cause(comparison):
    """Why a call's outcome or share differs; None if neither does."""
    if comparison.same_outcome and comparison.close:
        return None
    real, bill = comparison.real, comparison.bill
    minimum = rules_for(bill.model).minimum
    if not comparison.same_outcome:
        if any(min(pair) < minimum <= max(pair) for pair in comparison.sizes):
            return "tokens counted on the other side of the minimum"
    elif real["cache_write"] == bill.cache_write == 0:
        return "both read to the last marker, but count the tokens around it differently"
    if comparison.started_warm and comparison.real_share > bill.hit_rate:
        return "read from before the recording"
    return "unexplained"


def summary(comparisons):
    hits = [c for c in comparisons if c.real_hit]
    misses = [c for c in comparisons if not c.real_hit]
    return {
        "Real hits that are simulated hits": (sum(c.same_outcome for c in hits), len(hits)),
        "Real misses that are simulated misses": (sum(c.same_outcome for c in misses), len(misses)),
        "Share read within 5 points": (sum(c.close for c in comparisons), len(comparisons)),
        "The same, of real hits alone": (sum(c.close for c in hits), len(hits)),
    }


def accepted():
    statuses = [
        Simulator().respond(each["url"], {}, json.dumps(each["request"]).encode()).status
        for each in recorded()
        if each["status"] == 200
    ]
    return f"{statuses.count(200):,} of {len(statuses):,}"


def main():
    comparisons = compare()
    warm = sum(c.started_warm for c in comparisons)
    print(f"{len(comparisons)} calls; {warm} in recordings that began warm; no priming")
    for name, (agreed, count) in summary(comparisons).items():
        print(f"{name}: {agreed} of {count} ({agreed / count:.1%})")
    errors = sorted(simulated / real - 1 for c in comparisons for real, simulated in c.sizes)
    print(f"Errors in a prompt's length: from {errors[0]:+.0%} to {errors[-1]:+.0%}")
    print(f"Requests that real providers accepted, and it accepts: {accepted()}")
    for c in filter(cause, comparisons):
        print(
            f"{c.exchange['id']}: read {c.real['cache_read']} of {c.real['total_input']}, "
            f"simulated {c.bill.cache_read} of {c.bill.total_input}: {cause(c)}"
        )


if __name__ == "__main__":
    main()
