"""`keepwarm dashboard`: a page over the ledger, until a signal stops it."""

from keepwarm.cli.common import ConfigOption, HostOption, PortOption


def dashboard(
    host: HostOption = "127.0.0.1",
    port: PortOption = 7412,
    config: ConfigOption = None,
) -> None:
    """Serve a page that shows spend, savings, misses and sessions as calls arrive."""
    import secrets

    from aiohttp import web
    from msgspec.structs import replace

    from keepwarm.access import is_loopback, listen
    from keepwarm.dashboard.server import application
    from keepwarm.runtime.config import load_settings
    from keepwarm.runtime.recording import ledger_to_read

    settings, host = load_settings(config), host.strip("[]")
    ledger = ledger_to_read(settings, "no ledger is kept to show.")
    rules, fragment = settings.proxy, ""
    if not rules.token and is_loopback(host):
        # The ledger is its owner's alone, but every user of the machine can reach loopback.
        rules = replace(rules, token=secrets.token_urlsafe(32))
        fragment = f"/#token={rules.token}"  # which a browser sends to no server
    app = application(ledger, replace(settings, proxy=rules), host)
    listener, url = listen(host, port)
    ready = f"The dashboard is at {url}{fragment} (Ctrl-C stops it)"
    web.run_app(
        app,
        sock=listener,
        access_log=None,
        shutdown_timeout=1,
        print=lambda _: print(ready, flush=True),
    )
