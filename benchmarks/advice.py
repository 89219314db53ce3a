"""What the recommendation says after plain shadow, against the simulator's bill once it is applied.

Run with `python -m benchmarks.advice [PROGRAM...] [--model M] [--start auto]`. Every figure is
simulated, and is a share of the first run's bill for input.
"""

import argparse
import os
import sys
import tempfile
from collections import deque
from functools import partial
from heapq import heappop, heappush
from itertools import count

from msgspec import Struct

from benchmarks import workloads
from keepwarm import Engine, Settings
from keepwarm.engine.sending import Head, Wait, sending
from keepwarm.ledger.selection import Selection
from keepwarm.runtime.ladder import QUIET, STEPS, pricer
from keepwarm.runtime.process import Runtime
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.recommending import recommend
from keepwarm.tools.replay.play import HEADERS, pings_before, send

TOLERANCE = 0.05
LATENCY = 2.0  # seconds until a reply begins, so that parallel calls overlap
EVERY_SETTING = {step.setting: step.value for step in STEPS}


class Checked(Struct, frozen=True):
    settings: dict
    said: float
    saved: float
    unsaved: float  # what every setting on would have saved besides

    @property
    def is_wrong(self):
        return abs(self.saved - self.said) > TOLERANCE or self.unsaved > TOLERANCE


def input_bill(traffic, engine):
    """In dollars, pings included. The program ends with its last call."""
    clock, records, due, order = engine.clock, [], [], count()
    provider = Simulator(clock, bytes_per_token=traffic.bytes_per_token, latency=LATENCY)

    def after(seconds, work):
        heappush(due, (clock() + seconds, next(order), work))

    def make(request):
        call, waits = engine.prepare(request.url, HEADERS, request.body), deque()

        def end_wait(is_woken):
            if waits:
                waits.clear()
                go_on(is_woken)

        def go_on(answer=None, reply=None):
            step = steps.send(answer)
            if step is None:
                for chunk in reply.chunks:
                    call.current.feed(chunk)
                records.append(call.current.finish())
            elif isinstance(step, Wait):
                waits.append(step)
                after(step.seconds, partial(end_wait, False))
            else:
                reply = provider.respond(step.call.url, step.call.headers, step.call.body)
                after(LATENCY, partial(go_on, Head(reply.status, reply.headers), reply))

        steps = sending(call, lambda: after(0, partial(end_wait, True)))
        go_on()

    for request in traffic:
        after(request.at - traffic.requests[0].at, partial(make, request))
    while due:
        at, _, work = heappop(due)
        if (idle := at - clock() - QUIET) > 0:
            pricer.flush(idle)  # its thread would work through this pause, which takes no time here
        records += (send(ping, provider)[1] for ping in pings_before(at, engine, clock))
        clock.set(at)
        work()
    return float(sum(record.cost - record.output_cost for record in records))


def check(traffic, **first):
    """It uses the data folder in force, which should be empty."""
    runtime = Runtime(Settings(**first), VirtualClock())
    paid = input_bill(traffic, runtime.engine)
    runtime.close()
    advice = recommend(runtime.ledger, Selection(), runtime.settings)
    advised, every = (
        input_bill(traffic, Engine(Settings(**settings), VirtualClock())) / paid
        for settings in (first | advice.settings, EVERY_SETTING)
    )
    return Checked(advice.settings, float(advice.saves_usd) / paid, 1 - advised, advised - every)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--model", default=workloads.CLAUDE)
    parser.add_argument("--start", default="shadow", help="prompt_cache in the first run")
    options, wrong = parser.parse_args(), 0
    print(f"{'':<20}{'Said':>8}{'Saved':>8}{'Unsaved':>8}  Settings")
    for name in options.names or workloads.programs(options.model):
        with tempfile.TemporaryDirectory() as os.environ["KEEPWARM_HOME"]:
            it = check(workloads.traffic(name, options.model)[0], prompt_cache=options.start)
        wrong += it.is_wrong
        shares = "".join(f"{share:8.3f}" for share in (it.said, it.saved, it.unsaved))
        settings = " ".join(f"{key}={value}" for key, value in it.settings.items())
        print(f"{name:<20}{shares}  {settings}{'  WRONG' * it.is_wrong}", flush=True)
    sys.exit(f"{wrong} recommendations were off by more than {TOLERANCE:.0%}." if wrong else 0)


if __name__ == "__main__":
    main()
