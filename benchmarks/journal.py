"""What journaling a row adds to a call, beside a bare write of the same line.

Run with `python -m benchmarks.journal`. The ledger's thread is at work throughout.
"""

import os
import time
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from keepwarm import Engine, Settings
from keepwarm.ledger.journal import to_line
from keepwarm.runtime.recording import Recorder
from keepwarm.simulator import Simulator
from tests.support.calls import claude, simulate, text, user

# Calls, and the seconds between them. After a pause the processor's caches are cold.
PACES = {"back to back": (5000, 0), "500 a second": (1000, 0.002), "3 a second": (30, 0.33)}


def milliseconds(job, arguments, pause):
    times = []
    for argument in arguments:
        if pause:
            time.sleep(pause)
        began = time.perf_counter()
        job(argument)
        times.append((time.perf_counter() - began) * 1000)
    return times


def main(folder):
    request = claude(user("Hello"), system=text(3000))
    record = simulate(Engine(Settings()), Simulator(), request)
    recorder = Recorder(Settings(), folder)
    recorder.put(record)
    assert recorder.flush(30)
    print(f"{'':14} median ms   p99 ms   bare write ms")
    with (folder / "bare").open("ab", buffering=0) as bare:
        for name, (count, pause) in PACES.items():
            records = [replace(record, id=os.urandom(16).hex()) for _ in range(count)]
            times = milliseconds(recorder.put, records, pause)
            assert recorder.flush(30)
            least = median(milliseconds(bare.write, map(to_line, records), pause))
            worst = quantiles(times, n=100, method="inclusive")[-1]
            print(f"{name:14} {median(times):9.3f} {worst:8.3f} {least:15.3f}")
    recorder.close()


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
