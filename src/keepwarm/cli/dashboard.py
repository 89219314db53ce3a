"""`keepwarm dashboard`: a page over the ledger, until a signal stops it."""

import secrets

import click
from aiohttp import web
from msgspec.structs import replace

from keepwarm.access import is_loopback, listen
from keepwarm.cli.common import current_settings, host_option, port_option
from keepwarm.dashboard.server import application
from keepwarm.runtime.recording import ledger_to_read


@click.command()
@host_option
@port_option(7412)
def dashboard(host: str, port: int) -> None:
    settings, host = current_settings(), host.strip("[]")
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
