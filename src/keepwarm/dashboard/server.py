"""The dashboard's web application."""

import asyncio
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from keepwarm.access import Access
from keepwarm.cli.common import WRAP_LINE
from keepwarm.cli.display import moment
from keepwarm.dashboard.filters import BadFilter, read_filters
from keepwarm.dashboard.views import VIEWS, Query
from keepwarm.dashboard.wording import FILTERS
from keepwarm.errors import KeepwarmError, install_command
from keepwarm.ledger.database import Ledger
from keepwarm.ledger.location import Database
from keepwarm.ledger.views import version
from keepwarm.settings import Settings

_STATIC = Path(__file__).parent / "static"
_ASSETS = ("page.js", "charts.js", "filters.js", "place.js", "page.css", "icon.svg")
# Plotly adds its rules to an empty <style> element, and this is the hash of no text. Its one
# other style sheet is for maps, and stays blocked.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def application(
    ledger: Database, settings: Settings, host: str, clock: Callable[[], float] = time.time
) -> web.Application:
    """`host` is the address that it will be served on."""
    files = {"": _STATIC / "index.html", "plotly.js": _plotly_bundle()}
    files |= {name: _STATIC / name for name in _ASSETS}
    rules = settings.proxy
    access = Access(
        host, token=rules.token, hosts=rules.allowed_hosts, origins=rules.allowed_origins
    )
    render = _renderer()

    async def file(request: web.Request) -> web.StreamResponse:
        return web.FileResponse(files[request.path[1:]], headers={"Cache-Control": "no-cache"})

    async def stamp(_: web.Request) -> web.Response:
        return web.Response(text=await asyncio.to_thread(version, ledger))

    async def period(request: web.Request) -> web.Response:
        """The days that the filters begin and end on, which only our clock can tell of a span."""
        chosen = read_filters(request.query.items(), clock()).selection
        ends = {"since": chosen.since, "until": chosen.until}
        return web.json_response(
            {name: moment(at, "%Y-%m-%d") for name, at in ends.items() if at is not None}
        )

    async def view(request: web.Request) -> web.Response:
        now = clock()
        query = Query(Ledger.at(ledger), read_filters(request.query.items(), now), settings, now)
        html = await asyncio.to_thread(render, request.match_info["name"], query)
        return web.Response(text=html, content_type="text/html")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = request.headers.copy()
        if request.match_info.handler is file and headers.get("sec-fetch-site") == "same-origin":
            # A script is asked for with its origin, which a proxy's Host header may not match.
            headers.popall("origin", None)
        denial = access.denial(headers)
        # A browser cannot send the token as it navigates. So the page's own files, which hold no
        # data, need none; the page asks for it, and sends it with each request for data.
        if denial and not (denial.status == 401 and request.match_info.handler is file):
            return web.Response(status=denial.status, text=denial.reason)
        try:
            return await handler(request)
        except KeepwarmError as error:
            return web.Response(status=400 if type(error) is BadFilter else 503, text=str(error))

    app = web.Application(middlewares=[guard])
    app.add_routes(web.get(f"/{name}", file) for name in files)
    app.router.add_get("/version", stamp)
    app.router.add_get("/period", period)
    app.router.add_get(f"/views/{{name:{'|'.join(VIEWS)}}}", view)
    app.on_response_prepare.append(_protect)
    return app


async def _protect(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


def _plotly_bundle() -> Path:
    """Found without importing plotly, none of whose Python is used."""
    plotly = find_spec("plotly")
    if plotly is None or plotly.origin is None or find_spec("jinja2") is None:
        raise KeepwarmError(f"The dashboard needs its extra: {install_command('dashboard')}")
    return Path(plotly.origin).parent / "package_data" / "plotly.min.js"


def _renderer() -> Callable[[str, Query], str]:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("keepwarm.dashboard"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(FILTERS)
    templates.globals["wrap_line"] = WRAP_LINE

    def render(name: str, query: Query) -> str:
        template, gather = VIEWS[name]
        if (facts := gather(query)) is None:
            return ""
        return templates.get_template(template).render({"filters": query.filters} | facts)

    return render
