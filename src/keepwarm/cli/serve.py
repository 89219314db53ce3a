"""`keepwarm serve`: the proxy, until a signal stops it."""

import asyncio
import gc
import logging
import signal
import sys
from contextlib import suppress
from importlib import import_module

import click

from keepwarm.cli.common import current_settings, host_option, port_option
from keepwarm.proxy import Proxy


@click.command()
@host_option
@port_option(7411)
def serve(host: str, port: int) -> None:
    proxy = Proxy(current_settings(), host=host, port=port)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("keepwarm.proxy").setLevel(logging.INFO)
    _tune_process()
    _load_ledger_code()
    new_loop = asyncio.new_event_loop
    with suppress(ImportError):  # it has no build for Windows
        from uvloop import new_event_loop as new_loop
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(_until_signalled(proxy))


def _load_ledger_code() -> None:
    """Under load these imports take seconds, which calls would feel."""
    for name in "ledger.database", "accounting.price_table":
        import_module(f"keepwarm.{name}")


def _tune_process() -> None:
    # The loop waits this long for its turn whenever the ledger's thread is at work.
    sys.setswitchinterval(0.0005)
    if sys.platform == "win32":
        return
    with suppress(ValueError, OSError):
        import resource

        # A stream takes two sockets, and the usual limit is 256 or 1,024 files.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 10_240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


async def _until_signalled(proxy: Proxy) -> None:
    loop, signals = asyncio.get_running_loop(), asyncio.Semaphore(0)
    for number in signal.SIGINT, signal.SIGTERM:
        try:
            loop.add_signal_handler(number, signals.release)
        except NotImplementedError:  # Windows
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(signals.release))

    async def hurry() -> None:
        await signals.acquire()
        await proxy.stop(drain_seconds=0)

    await proxy.start()
    proxy.runtime.resume()
    gc.freeze()  # a full collection stalls every stream, and need not walk the modules
    out = sys.stderr if proxy.runtime.ledger == "stdout" else sys.stdout
    print(f"keepwarm is listening on {proxy.url}", file=out, flush=True)
    await signals.acquire()
    second_signal = asyncio.create_task(hurry())
    await proxy.stop()
    second_signal.cancel()
