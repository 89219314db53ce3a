"""How often a miss gets the right cause and path.

Run with `python -m benchmarks.diagnosis [SEEDS]`.
One cause is injected into each real conversation, at a random turn, and billed by the simulator.
"""

import sys
from collections import Counter

from tests.support.injections import TARGETS, Trial

WORKLOADS = ("tau-airline", "swe-bash")


def main(seeds=3):
    tried, right, alarms, calls = Counter(), Counter(), Counter(), 0
    for target in TARGETS:
        for workload in WORKLOADS:
            for miss in Trial(target).untouched(workload):
                calls += 1
                alarms.update([(target, workload, miss.cause.value)] if miss else [])
            for seed in range(seeds):
                for cause, is_right, miss in Trial(target, seed).injected(workload):
                    tried[cause] += 1
                    right[cause] += is_right
                    if not is_right:
                        print(f"{target} {workload} seed {seed}: {cause} gave {miss}")
    for cause, count in tried.items():
        print(f"{cause:<18}{right[cause]:>5} of {count}")
    print(f"{right.total()} of {tried.total()} right: {right.total() / tried.total():.1%}")
    print(f"{alarms.total()} misses in {calls:,} untouched calls", *alarms.items(), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
