"""`keepwarm dashboard` as a team runs it: on PostgreSQL, behind nginx, over TLS."""

import html
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from decimal import Decimal
from urllib.parse import urlencode, urljoin

import pytest
from click.testing import CliRunner

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.cli import app
from keepwarm.cli.display import dollars, percent
from keepwarm.dashboard.views import VIEWS
from keepwarm.formats.reply import Usage
from keepwarm.ledger.location import locate
from tests.ledger.records import NOON, record, store
from tests.support.nginx import NAME, need_nginx, tls_proxy
from tests.support.postgres import PASSWORD

TOKEN = "a-dummy-token-for-tests"
SIGNED_IN = {"x-keepwarm-token": TOKEN}
PORTAL = "https://portal.example"
TENANT = "Zoë & Co/東京 #1+%"
DATA = ["/version", *(f"/views/{name}?session=s1" for name in VIEWS)]
LOCATIONS = """
location / {{ proxy_pass {url}; proxy_set_header Host $http_host; }}
location /costs/ {{ proxy_pass {url}/; proxy_set_header Host $http_host; }}
location /no-port/ {{ proxy_pass {url}/; proxy_set_header Host $host; }}
location /no-host/ {{ proxy_pass {url}/; }}
"""


def calls():
    miss = Miss(cause=Cause.SYSTEM_CHANGED, path="system", lost_tokens=9000, fix="Keep it fixed.")
    for n in range(24):
        missed = n % 4 == 3
        yield record(
            at=NOON - 9000 * n,
            session=f"s{n % 3}",
            tenant=(TENANT, "acme")[n % 2],
            label="search" if n < 9 else None,
            model="claude-haiku-4-5" if n % 5 == 0 else "claude-sonnet-4-6",
            usage=Usage(uncached=9000 * missed + n, cache_read=18_000, output=100 * n),
            miss=miss if missed else None,
        )


@contextmanager
def deployed(folder, settings):
    need_nginx()
    command = [sys.executable, "-m", "keepwarm", "dashboard", "--port", "0"]
    env = {"KEEPWARM_HOME": str(folder), "XDG_CONFIG_HOME": str(folder), **settings}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://[\d.:]+", process.stdout.readline())[0]
            with tls_proxy(folder, LOCATIONS.format(url=url)) as front:
                yield front
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def ledger(postgres_cluster, tmp_path_factory):
    postgres_cluster.start()
    url = postgres_cluster.new_database()
    store(locate(url, tmp_path_factory.mktemp("writer")), *calls())
    postgres_cluster.new_database()  # for the next test's fixture to drop
    return url


@pytest.fixture(scope="module")
def front(ledger, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    (config := folder / "keepwarm.toml").write_text(
        f'ledger = "{ledger}"\n[proxy]\ntoken = "{TOKEN}"\n'
        f'allowed_hosts = ["{NAME}"]\nallowed_origins = ["{PORTAL}"]\n'
    )
    with deployed(folder, {"KEEPWARM_CONFIG": str(config)}) as front:
        yield front


def figures(front, **filters):
    status, page, _ = front.get(f"/views/totals?{urlencode(filters)}", SIGNED_IN)
    assert status == 200, page
    return dict(re.findall(r'data-figure="(\w+)"[^>]*>([^<]*)<', page))


def written(value):
    if isinstance(value, int):
        return f"{value:,}"
    return percent(value) if isinstance(value, float) else dollars(value and Decimal(value))


def links(page):
    return [html.unescape(link) for link in re.findall(r'(?:href|src)="([^"]*)"', page)]


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ({}, 24),
        ({"tenant": TENANT}, 12),
        ({"session": "s1", "label": "search"}, 3),
        ({"model": "claude-haiku-4-5"}, 5),
        ({"since": "2026-12-30", "until": "2026-12-31"}, 10),
    ],
)
def test_the_figures_equal_the_report(front, ledger, filters, count):
    options = [f"--{name}={value}" for name, value in filters.items()]
    done = CliRunner().invoke(app, ["report", "--json", *options], env={"KEEPWARM_LEDGER": ledger})
    report, shown = json.loads(done.stdout), figures(front, **filters)
    assert report["calls"] == count
    assert shown.keys() >= {"calls", "cost", "saved", "hit_rate", "cache_read"}
    assert shown == {name: written(report[name]) for name in shown}


def test_all_data_needs_the_token_which_no_cookie_or_address_carries(front):
    for path in DATA:
        for headers in {}, {"x-keepwarm-token": TOKEN[:-1]}, {"Cookie": f"token={TOKEN}"}:
            assert front.get(path, headers)[0] == 401
        status, _, headers = front.get(path, SIGNED_IN | {"Cookie": "sso=another-programs"})
        assert (status, headers["Set-Cookie"], headers["Cache-Control"]) == (200, None, "no-store")
    status, page, headers = front.get("/")
    assert (status, headers["Set-Cookie"], "acme" in page) == (200, None, False)
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert TOKEN not in front.log.read_text()


def test_its_public_name_must_be_allowed(front, ledger, tmp_path):
    assert front.get("/version", SIGNED_IN | {"Host": "other.example"})[0] == 403
    with deployed(tmp_path, {"KEEPWARM_LEDGER": ledger, "KEEPWARM_PROXY__TOKEN": TOKEN}) as unnamed:
        for path in "/", "/version":
            status, reason, _ = unnamed.get(path, SIGNED_IN)
            assert (status, "allowed_hosts" in reason) == (403, True)


def test_only_its_own_and_allowed_origins_are_served(front):
    for origin, status in (front.origin, 200), (PORTAL, 200), ("https://other.example", 403):
        assert front.get("/version", SIGNED_IN | {"Origin": origin})[0] == status
    for site, status in ("same-origin", 200), ("none", 200), ("cross-site", 403):
        assert front.get("/version", SIGNED_IN | {"Sec-Fetch-Site": site})[0] == status


@pytest.mark.parametrize("base", ["/", "/costs/", "/no-port/", "/no-host/"])
def test_every_link_stays_behind_the_proxy(front, base):
    """With the headers of a browser, which names the origin when it loads a module."""
    browser = {"Sec-Fetch-Site": "same-origin"}
    pages = [front.get(base)[1]]
    for name in VIEWS:
        for query in "", "?session=s1":
            status, page, _ = front.get(f"{base}views/{name}{query}", SIGNED_IN | browser)
            assert status == 200, page
            pages.append(page)
    found = {urljoin(front.origin + base, link) for page in pages for link in links(page)}
    assert any(urlencode({"tenant": TENANT}) in url for url in found)
    for url in found:
        assert url.startswith(front.origin + base)
        headers = browser | ({"Origin": front.origin} if url.endswith(".js") else {})
        assert front.get(url.removeprefix(front.origin), headers)[0] == 200, url


def test_it_follows_new_calls_and_outlives_a_restart_of_the_database(postgres, tmp_path):
    store(database := locate(postgres.url, tmp_path), record())
    settings = {"KEEPWARM_LEDGER": postgres.url, "KEEPWARM_PROXY__TOKEN": TOKEN}
    with deployed(
        tmp_path, settings | {"KEEPWARM_PROXY__ALLOWED_HOSTS": json.dumps([NAME])}
    ) as front:
        before = front.get("/version", SIGNED_IN)[1]
        store(database, record())
        assert front.get("/version", SIGNED_IN)[1] != before
        postgres.stop(abruptly=True)
        status, reason, _ = front.get("/views/totals", SIGNED_IN)
        assert (status, PASSWORD in reason) == (503, False)
        postgres.start()
        assert figures(front)["calls"] == "2"
