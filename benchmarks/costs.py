"""Simulated input cost as a share of the uncached cost, starting with nothing learned.

Run with `python -m benchmarks.costs`. The method is in docs/replay.md.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import geometric_mean

from benchmarks import shadow, workloads
from benchmarks.references import references
from benchmarks.workloads import CLAUDE, GPT
from keepwarm import Engine, Settings
from keepwarm.runtime.config import from_text, put
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.play import HEADERS, Outcome, changed, pings_before, play, send

BASELINE = Path(__file__).with_name("costs_baseline.json")
BASELINE_SESSIONS = 40  # of the timing trace, to keep the check quick
CHEAP_READS = "claude-sonnet-5-5"
OTHER_MODELS = ("claude-opus-4-6", "claude-sonnet-4-5", "claude-opus-4-5", "claude-haiku-4-5")
TIMING, MEAN = "timing", "geometric mean over fixed markers"
TABLES = ("cold", "days", "workloads", "split", "stabilize", "trims", "timing", "shadow")
SPLIT = ("string-documents", "string-examples", "string-transcripts", "ragpulse")
STABILIZED = ("per-customer", "clock", "shuffled-tools", "first-line")
TRIMMED = ("strands", *workloads.TRIMMING)
AUTOMATIC = "deepseek-v4-flash"

# The limits on the real programs on Claude: on the mean, as a share of fixed markers' cost, and on
# each program, as a multiple of the cheaper of fixed markers and no caching.
MEAN_LIMITS = {f"{CLAUDE}, programs, cold": 0.83, f"{CLAUDE}, programs, three days": 0.825}
PROGRAM_LIMIT = 1.05
RISE_LIMIT = 1.02  # on each mean and each timing row, as a multiple of the baseline's
TRIM_LIMITS = {"strands": 0.205, "sliding-chats": 0.335, "last-five-results": 0.315}
TRIMS_SHADOW_LIMIT = 0.03
SHADOW_LIMIT = 0.02  # on shadow's worst error, as a share of the uncached cost


def play_workload(name, model, traffic, settings):
    """`play`, while the engine serves the workload's neighbour too, if it has one."""
    if name not in workloads.NEIGHBOURS:
        return play(traffic, settings)
    rows, same_key = workloads.NEIGHBOURS[name]
    neighbour = workloads.traffic_of(rows(), model)[0]
    clock, outcome = VirtualClock(), Outcome()
    engine = Engine(settings, clock)
    simulator, start = Simulator(clock, bytes_per_token=traffic.bytes_per_token), clock()
    calls = [(each, True) for each in traffic] + [(each, False) for each in neighbour]

    def ping_until(end):
        for ping in pings_before(end, engine, clock):
            bill = send(ping, simulator)[0].bill
            if ping.sender:
                outcome.add_ping(bill.units)

    for request, is_counted in sorted(calls, key=lambda call: call[0].at):
        ping_until(start + request.at)
        clock.set(start + request.at)
        headers = HEADERS if is_counted or same_key else HEADERS | {"x-api-key": "another"}
        call = engine.prepare(request.url, headers, request.body, sender=is_counted)
        bill = send(call, simulator)[0].bill
        if is_counted:
            outcome.add(bill.total_input, bill.cache_read, bill.units)
    ping_until(float("inf"))
    return outcome


def row(name, *cells):
    print(f"{name:<40}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


class Benchmark:
    """Prints each table beside the baseline, and keeps keepwarm's figures and its failures."""

    def __init__(self, baseline):
        self.baseline, self.figures, self.failures = baseline, {}, []

    def table(self, title, model, names, settings, days=1):
        if not names:
            return
        title, ratios = f"{model}, {title}", []
        self.heading(title)
        for name in names:
            traffic = workloads.daily(workloads.traffic(name, model)[0], days)
            as_sent, fixed, foresight = references(traffic)
            ours = play_workload(name, model, traffic, settings).share
            self.show(title, name, ours, as_sent, fixed, foresight)
            ratios.append(ours / fixed)
            if title in MEAN_LIMITS:
                self.limit(title, name, PROGRAM_LIMIT * min(fixed, 1))
        self.show(title, MEAN, geometric_mean(ratios))
        self.limit_rise(title, MEAN)
        if title in MEAN_LIMITS:
            self.limit(title, MEAN, MEAN_LIMITS[title])

    def timing(self, model, sessions, settings):
        traffic, sessions = workloads.timing(model, sessions)
        title = f"{model}, timing, {sessions} sessions"
        self.heading(title)
        others = references(traffic)
        for name, keep_alive in ("without pings", False), ("keep_alive", True):
            ours = play(traffic, changed(settings, keep_alive=keep_alive))
            self.show(title, name, ours.share, *others)
            self.limit_rise(title, name)
        if model == CLAUDE:
            name = "five models in turn"
            traffic = workloads.timing(model, sessions, OTHER_MODELS)[0]
            self.show(title, name, play(traffic, settings).share, *references(traffic))
            self.limit_rise(title, name)

    def trims(self, model, names, settings):
        """With `defer_trims`. Every share is of the program's own, shorter requests."""
        if not names:
            return
        title = f"{model}, trims"
        print()
        row(title, "Without", "With", "Shadow error", "Vs baseline")
        for name in names:
            traffic, key = workloads.traffic(name, model)[0], f"{title}: {name}"
            without = play(traffic, settings).share
            ours = play(traffic, changed(settings, defer_trims=True)).share
            true, projected, _ = shadow.savings(traffic, rollouts=(), defer_trims=True)
            self.figures[key] = round(ours, 4)
            change = f"{ours / self.baseline[key] - 1:+.1%}" if key in self.baseline else ""
            row(name, f"{without:.4f}", f"{ours:.4f}", f"{projected - true:+.4f}", change)
            self.limit(title, name, min(without, TRIM_LIMITS.get(name, 1)))
            self.limit_rise(title, name)
            if abs(projected - true) > TRIMS_SHADOW_LIMIT:
                self.failures.append(f"{key} is projected {projected - true:+.4f} off in shadow")

    def shadow(self, model, names, sessions):
        """The saving that shadow projects, less the saving from switching on."""
        if not names:
            return
        title, errors = f"{model}, shadow", []
        print()
        row(title, "True saving", "Error")
        for name in names:
            for label, traffic in shadow.plain_and_marked(name, model, sessions):
                true, projected, _ = shadow.savings(traffic, rollouts=())
                errors.append(abs(projected - true))
                row(label, f"{true:.4f}", f"{projected - true:+.4f}")
        worst = self.figures[f"{title}: worst error"] = round(max(errors), 4)
        row("worst error", "", f"{worst:.4f}")
        self.limit(title, "worst error", SHADOW_LIMIT)

    def heading(self, title):
        print()
        row(title, "As sent", "Fixed markers", "keepwarm", "Foresight", "Vs baseline")

    def show(self, title, name, ours, as_sent=None, fixed=None, foresight=None):
        key = f"{title}: {name}"
        ours = self.figures[key] = round(ours, 4)
        cells = (
            "" if cost is None else f"{cost:.4f}" for cost in (as_sent, fixed, ours, foresight)
        )
        row(name, *cells, f"{ours / self.baseline[key] - 1:+.1%}" if key in self.baseline else "")

    def limit(self, title, name, limit):
        key = f"{title}: {name}"
        if self.figures[key] > limit:
            self.failures.append(f"{key} is {self.figures[key]:.4f}, and its limit {limit:.4f}")

    def limit_rise(self, title, name):
        key = f"{title}: {name}"
        if key in self.baseline:
            self.limit(title, name, RISE_LIMIT * self.baseline[key])
        else:
            self.failures.append(f"{key} is not in the baseline; add it with --save")


def run(benchmark, options, settings):
    def chosen(names):
        return [name for name in names if not options.only or name in options.only]

    def models(table, *usual):
        if table not in options.tables:
            return ()
        return [options.model] if options.model else usual

    for model in models("cold", CLAUDE, GPT):
        benchmark.table("programs, cold", model, chosen(workloads.programs(model)), settings)
    for model in models("days", CLAUDE, GPT):
        programs = chosen(workloads.programs(model))
        benchmark.table("programs, three days", model, programs, settings, days=3)
    for model in models("workloads", CLAUDE, GPT):
        benchmark.table("workloads", model, chosen(workloads.WORKLOADS), settings)
    for model in models("split", CLAUDE, CHEAP_READS, GPT):
        benchmark.table("split", model, chosen(SPLIT), changed(settings, stabilize="split"))
    for model in models("stabilize", CLAUDE):
        benchmark.table("stabilize", model, chosen(STABILIZED), changed(settings, stabilize=True))
    for model in models("trims", CLAUDE, GPT, AUTOMATIC):
        benchmark.trims(model, chosen(TRIMMED), settings)
    for model in models("timing", CLAUDE, CHEAP_READS, GPT) if chosen([TIMING]) else ():
        benchmark.timing(model, options.sessions, settings)
    for model in models("shadow", CLAUDE) if not options.set else ():
        benchmark.shadow(model, chosen(shadow.NAMES), options.sessions)


def settings_from(pairs):
    values = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        key = tuple(name.split("."))
        put(values, key, from_text(key, value))
    return Settings(**values)


def main(arguments=None):
    names = [*workloads.programs(GPT), *workloads.TRIMMING, *shadow.NAMES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME")
    parser.add_argument("--model", help=f"one model, in place of {CLAUDE}, {CHEAP_READS} and {GPT}")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--sessions", type=int, default=BASELINE_SESSIONS, help="of `timing`")
    parser.add_argument("--check", action="store_true", help="fail if a cost is too high")
    parser.add_argument("--save", action="store_true", help="write these figures to the baseline")
    options = parser.parse_args(arguments)
    if (options.only or options.set) and (options.check or options.save):
        parser.error("the baseline is for whole tables and the default settings")

    baseline = json.loads(BASELINE.read_text())
    # The mean of a few rows cannot be compared with that of the whole table.
    comparable = {k: v for k, v in baseline.items() if not (options.only and k.endswith(MEAN))}
    benchmark = Benchmark(comparable)
    print("Simulated input cost, pings included, as a share of the uncached cost.")
    run(benchmark, options, settings_from(options.set))
    if options.save:
        BASELINE.write_text(json.dumps(baseline | benchmark.figures, indent=2) + "\n")
    elif options.check and benchmark.failures:
        sys.exit("\n".join(benchmark.failures))


if __name__ == "__main__":
    main()
