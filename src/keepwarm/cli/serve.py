"""`keepwarm serve`: the proxy, until a signal stops it."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from keepwarm.cli.common import ConfigOption, HostOption, PortOption

if TYPE_CHECKING:
    from keepwarm.proxy import Proxy


def serve(
    host: HostOption = "127.0.0.1",
    port: PortOption = 7411,
    settings_file: ConfigOption = None,
) -> None:
    """Run the proxy. Give a program URL/anthropic or URL/openai/v1 as its base URL."""
    import asyncio
    import logging

    from keepwarm.proxy import Proxy
    from keepwarm.runtime.config import load_settings

    proxy = Proxy(load_settings(settings_file), host=host, port=port)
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


async def _until_signalled(proxy: "Proxy") -> None:
    import asyncio
    import gc
    import signal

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
