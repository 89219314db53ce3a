"""A program's start with much learned state to load, as a ratio to `import anthropic`.

    python benchmarks/learned_start.py [--calls 20000] [--starts 7]

The state comes from simulated chats of several applications. Each start is timed as in
wrapped_sdk.py, with nothing learned and then with all of that.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path

from wrapped_sdk import CLAUDE, PROVIDER_VARIABLES, time_start

URL = "http://127.0.0.1:9"
APPLICATIONS, TURNS = 50, 3


def learn(calls):
    from keepwarm import Settings
    from keepwarm.runtime import Runtime
    from keepwarm.simulator import VirtualClock

    clock, rng = VirtualClock(), random.Random(0)
    settings = Settings(ledger="off", providers={"anthropic": {"base_url": URL}})
    runtime = Runtime(settings, clock)
    for number in range(calls):
        if number % TURNS == 0:
            system, history = f"Follow rule {rng.randrange(APPLICATIONS)}. " * 400, []
        history.append({"role": "user", "content": f"Question {number}. " * 100})
        body = {"model": CLAUDE, "max_tokens": 9, "system": system, "messages": history}
        call = runtime.engine.prepare(
            f"{URL}/v1/messages", {"x-api-key": "dummy"}, json.dumps(body).encode()
        )
        call.start(200, {})
        call.finish()
        history.append({"role": "assistant", "content": "An answer."})
        clock.advance(1)
    runtime.sync()
    runtime.close()
    return len(runtime.engine.snapshot())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--starts", type=int, default=7)
    options = parser.parse_args()
    for name in list(os.environ):
        if name.startswith(PROVIDER_VARIABLES) or name.lower().endswith("_proxy"):
            del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KEEPWARM_HOME=folder, XDG_CONFIG_HOME=folder)
        print("With nothing learned:", end="")
        time_start(URL, options.starts, folder)
        snapshot = learn(options.calls)
        stored = sum(file.stat().st_size for file in Path(folder).glob("learned-*"))
        print(f"With a snapshot of {snapshot / 1e6:.1f} MB, in {stored / 1e6:.1f} MB:", end="")
        time_start(URL, options.starts, folder)
        # A state that fails to load is dropped, and would have made for a quick start.
        assert learn(0) > snapshot / 2, "the learned state was not loaded"


if __name__ == "__main__":
    main()
