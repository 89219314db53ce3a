"""`python -m keepwarm.simulator` serves the simulator until it is interrupted."""

import argparse
import threading

from keepwarm.simulator import Simulator


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m keepwarm.simulator", description="Serve simulated providers on loopback."
    )
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--bytes-per-token", type=float, help="default: the model family's rates")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds until a reply begins")
    parser.add_argument("--chunk-delay", type=float, default=0.0, help="seconds between chunks")
    options = parser.parse_args()
    try:
        simulator = Simulator(bytes_per_token=options.bytes_per_token, latency=options.latency)
        with simulator.serve(options.port, chunk_delay=options.chunk_delay) as url:
            print(url, flush=True)
            threading.Event().wait()
    except (OSError, OverflowError, ValueError) as error:
        parser.exit(1, f"Cannot start the simulator: {error}\n")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
