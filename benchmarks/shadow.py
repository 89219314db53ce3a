"""The saving that shadow and a rollout project, against the saving from really switching on.

Run with `python -m benchmarks.shadow [WORKLOAD...] [--model M] [--set NAME...]`. Every figure is
simulated, and is a share of the uncached input cost. `--recorded` gives instead the model's error
on the recorded exchanges.
"""

import argparse
import json
from collections import defaultdict
from decimal import Decimal

from msgspec.structs import replace

from benchmarks import workloads
from keepwarm import Engine, Settings
from keepwarm.formats import dialect_for
from keepwarm.formats.blocks import Section
from keepwarm.formats.document import Document
from keepwarm.formats.reader import Keyed, Reader
from keepwarm.providers.catalog import Catalog
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.play import HEADERS, pings_before, send
from tests.support.data import recorded, reply_bytes

TIMED_SESSIONS = 40
NAMES = (*workloads.EDITED, *workloads.WORKLOADS, "timing")


def with_fixed_markers(traffic):
    """As a caller would put them: on the tools, the system text and the last message."""
    reader, catalog = Reader(Keyed(b"")), Catalog(Settings())

    def marked(request):
        dialect, document = dialect_for(request.url), Document.parse(request.body)
        rules = catalog.rules(
            catalog.endpoint(request.url, dialect.name), dialect.name, document.model()
        )
        read = reader.read(dialect, document, rules)
        for section in reversed(Section):
            fit = [at for at in read.span(section) if dialect.accepts(read.blocks[at], rules)]
            document = dialect.mark(document, read, fit[-1], None, rules) if fit else document
        return workloads.TextRequest(request.at, request.url, document.encode())

    return replace(traffic, requests=[marked(request) for request in traffic])


def plain_and_marked(name, model, sessions=TIMED_SESSIONS):
    if name == "timing":
        traffic, _ = workloads.timing(model, sessions)
    else:
        traffic, _ = workloads.traffic(name, model)
    return (name, traffic), (f"{name}, marked", with_fixed_markers(traffic))


def records_of(traffic, simulator=Simulator, **settings):
    """Of every call and ping, from an engine that starts with nothing learned."""
    clock, records = VirtualClock(), []
    provider = simulator(clock, bytes_per_token=traffic.bytes_per_token)
    cap = Settings().keep_alive_daily_usd / traffic.shrink
    engine = Engine(Settings(keep_alive_daily_usd=cap, **settings), clock)
    start = clock() - traffic.requests[0].at

    def ping_until(end):
        records.extend(send(ping, provider)[1] for ping in pings_before(end, engine, clock))

    for request in traffic:
        ping_until(start + request.at)
        clock.set(start + request.at)
        records.append(send(engine.prepare(request.url, HEADERS, request.body), provider)[1])
    ping_until(float("inf"))
    return records


def total(records, figure):
    return sum((getattr(record, figure) or 0 for record in records), Decimal(0))


def savings(traffic, rollouts=(0.1,), **settings):
    """The true saving, and what shadow, each rollout and being fully on claim."""
    shadow = records_of(traffic, prompt_cache="shadow", **settings)
    on = records_of(traffic, **settings)
    uncached = total(shadow, "uncached_cost") - total(shadow, "output_cost")
    runs = shadow, *(records_of(traffic, rollout=share, **settings) for share in rollouts), on
    claimed = [total(run, "baseline_cost") - total(run, "projected_cost") for run in runs]
    true = total(shadow, "cost") - total(on, "cost")
    return [float(saving / uncached) for saving in (true, *claimed)]


def on_recordings():
    """A recording's first call may have found a cache that was warm from before."""
    by_file, groups = defaultdict(list), defaultdict(list)
    for exchange in recorded():
        by_file[exchange["recording"]].append(exchange)
    for exchanges in by_file.values():
        engine = Engine(Settings(prompt_cache="shadow"), clock := VirtualClock())
        for turn, exchange in enumerate(sorted(exchanges, key=lambda each: each["seq"])):
            clock.advance(1)
            call = engine.prepare(exchange["url"], {}, json.dumps(exchange["request"]).encode())
            call.start(exchange["status"], {"content-type": exchange["content_type"]})
            call.feed(reply_bytes(exchange))
            record = call.finish()
            if record.modelled_cost is not None and record.uncached_cost is not None:
                for group in "all", f"{record.dialect}, {'later' if turn else 'first'} calls":
                    groups[group].append(record)
    print(f"{'':<34}{'calls':>6}{'error':>9}   as a share of the uncached input cost")
    for group, records in sorted(groups.items()):
        error = sum(abs(record.modelled_cost - record.cost) for record in records)
        uncached = total(records, "uncached_cost") - total(records, "output_cost")
        print(f"{group:<34}{len(records):>6}{error / uncached:>9.3f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--model", default="claude-sonnet-4-6")
    parser.add_argument("--set", nargs="*", default=[], help="settings to turn on")
    parser.add_argument("--recorded", action="store_true")
    given = parser.parse_args()
    if given.recorded:
        on_recordings()
        return
    print(f"{'':<26}{'true saving':>12}   the error of shadow, of rollout 0.1, and fully on")
    for name in given.names:
        for label, sent in plain_and_marked(name, given.model):
            true, *claimed = savings(sent, **dict.fromkeys(given.set, True))
            errors = "".join(f"{claim - true:>+12.4f}" for claim in claimed)
            print(f"{label:<26}{true:>12.4f}{errors}", flush=True)


if __name__ == "__main__":
    main()
