"""The dashboard's server and command, with no browser."""

import asyncio
import re
import socket
import subprocess
import sys
import threading
from http.client import HTTPConnection

import pytest

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.cli import app
from keepwarm.dashboard import server, views
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.location import locate
from keepwarm.settings import ProxySettings, Settings
from tests.cli.test_explain import home, run
from tests.cli.test_recommendation import one_string
from tests.cli.test_report_verdict import on, shadowed
from tests.dashboard.crowd import miss
from tests.ledger.records import NOON, record, store

TOKEN = "a-dummy-token-for-tests"
DATA = ["/version", "/period", *(f"/views/{name}?session=s" for name in views.VIEWS)]


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture
async def serve(ledger):
    from aiohttp.test_utils import TestClient, TestServer

    clients = []

    async def start(database=ledger, **rules):
        settings = Settings(proxy=ProxySettings(**rules))
        app = server.application(database, settings, "127.0.0.1", lambda: NOON + 60)
        clients.append(client := TestClient(TestServer(app, host="127.0.0.1")))
        await client.start_server()

        async def get(path, **headers):
            async with client.get(path, headers=headers) as reply:
                assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
                return reply.status, await reply.text()

        return get

    yield start
    for client in clients:
        await client.close()


async def test_all_data_needs_the_token_and_the_page_holds_none(serve, ledger):
    store(ledger, record())
    get = await serve(token=TOKEN)
    for path in DATA:
        assert (await get(path))[0] == 401
        assert (await get(path, **{"x-keepwarm-token": "wrong"}))[0] == 401
        assert (await get(path, **{"x-keepwarm-token": TOKEN}))[0] == 200
    status, page = await get("/")
    assert status == 200
    assert "$0.0084" not in page


@pytest.mark.parametrize(
    "header",
    [
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
async def test_other_sites_are_refused(serve, header):
    get = await serve()
    assert {(await get(path, **header))[0] for path in ["/", *DATA]} == {403}


async def test_an_allowed_host_is_served(serve):
    get = await serve(allowed_hosts=("costs.example",))
    assert (await get("/version", Host="costs.example"))[0] == 200


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("since=soon", "since 'soon' is not a time"),
        ("since=2026-12-02&until=2026-12-01", "must end after it starts"),
        ("calls=all", '"real" or "simulated"'),
        ("Tenant=", "Did you mean 'tenant'?"),
        ("from=7d", "There are since, until, model"),
        ("model=a&model=b", "gives model twice"),
        ("cause=bad_luck", 'cause must be "expired" or'),
        ("place=tools", "need a cause"),
        *((f"page={text}", "page must be a number from 1") for text in ("0", "-1", "²", "9" * 30)),
    ],
)
async def test_a_bad_filter_is_named(serve, query, words):
    status, text = await (await serve())(f"/views/totals?{query}")
    assert status == 400
    assert words in text


async def test_an_absent_ledger_is_not_created_and_a_broken_one_is_named(serve, ledger):
    get = await serve()
    assert {(await get(path))[0] for path in DATA} == {200}
    assert not ledger.exists()
    ledger.write_text("This is no database. " * 99)
    status, text = await get("/views/totals")
    assert status == 503
    assert "Cannot use the ledger" in text


@pytest.mark.parametrize("view", [view for view in views.VIEWS if view != "no-calls"])
async def test_real_and_simulated_calls_stay_apart(serve, ledger, view):
    alike = {
        "tenant": "t",
        "label": "l",
        "site": "a.py:1",
        "miss": Miss(cause=Cause.EXPIRED, lost_tokens=9),
    }
    store(ledger, *(record(**alike, simulated=n > 0) for n in range(3)))
    get = await serve()
    _, real = await get(f"/views/{view}?session=s&cause=expired")
    _, simulated = await get(f"/views/{view}?session=s&cause=expired&calls=simulated")
    assert real
    assert "Simulated" not in real
    assert "Simulated" in simulated
    assert "$0.0252" not in real + simulated  # the three together
    if view == "calls":
        assert (real.count("<td>$0.0084"), simulated.count("<td>$0.0084")) == (1, 2)
    elif view not in ("advice", "causes", "cause"):
        assert "$0.0084" in real
        assert "$0.0168" in simulated


async def test_postgresql_gives_the_same_views(serve, ledger, postgres, tmp_path):
    records = [
        record(
            tenant="t", label="l", site="a.py:1", at=NOON - 4000 * n, simulated=n == 3, miss=lost
        )
        for n, lost in enumerate([None, Miss(cause=Cause.EXPIRED, lost_tokens=9)] * 3)
    ]
    more = "", "&cause=expired&show=misses", "&search=S&page=9", "&until=9999-12-31T23:59:59"
    pages = []
    for database in ledger, locate(postgres.url, tmp_path):
        store(database, *records)
        get = await serve(database)
        pages.append([await get(path) for path in (a + b for a in DATA[2:] for b in more)])
    assert pages[0] == pages[1]
    assert {status for status, _ in pages[1]} == {200}
    assert sum(not text for _, text in pages[1]) == len(more)  # those of "no-calls"


async def test_a_label_filters_every_view_and_the_answer_is_the_reports(serve, ledger):
    store(ledger, *shadowed(40, label="<b>"), *on(3, label="search"))
    get = await serve()
    pages = {view: await get(f"/views/{view}?label=%3Cb%3E") for view in views.VIEWS}
    assert {status for status, _ in pages.values()} == {200}
    assert "Switching fully on would save a projected $10.80 (90.0%)" in pages["totals"][1]
    assert "<td>$10.80</td>" in pages["labels"][1]
    assert not any("<b>" in text or "search" in text for _, text in pages.values())


async def test_a_projected_cost_says_which_calls_it_covers(serve, ledger):
    store(ledger, *shadowed(40), record())
    get = await serve()
    _, text = await get("/views/totals")
    assert " on the 40 calls with a projection</dd>" in text


async def test_an_unpriced_call_is_not_shown_as_free(serve, ledger):
    store(ledger, record(model="nobody-knows"), record(usage=None))
    get = await serve()
    assert {(await get(path))[0] for path in DATA} == {200}
    _, text = await get("/views/totals")
    assert 'data-figure="cost">n/a' in text
    assert "1 unpriced" in text
    assert "1 unreported" in text


async def test_figures_that_may_be_too_low_say_so(serve, ledger):
    store(ledger, record())
    get = await serve()
    _, whole = await get("/views/totals")
    assert ("at least" in whole, "an estimate from list prices" in whole) == (False, True)
    store(ledger, record(partial=True))
    assert "Paid, at least" in (await get("/views/totals"))[1]
    assert "More may have been lost" not in (await get("/views/causes"))[1]
    store(ledger, record(flags=("server_tools",)))
    assert "More may have been lost" in (await get("/views/causes"))[1]


async def test_a_slow_view_holds_up_no_other(serve, monkeypatch):
    started, done = threading.Event(), threading.Event()

    def slow(_):
        started.set()
        assert done.wait(20)

    monkeypatch.setitem(views.VIEWS, "trend", ("trend.html", slow))
    get = await serve()
    waiting = asyncio.create_task(get("/views/trend"))
    await asyncio.to_thread(started.wait, 20)
    assert (await get("/views/totals"))[0] == 200
    done.set()
    assert await waiting == (200, "")


def test_with_no_token_set_all_data_needs_the_one_in_the_link(ledger, tmp_path):
    store(ledger, record())
    command = [sys.executable, "-m", "keepwarm", "dashboard", "--port", "0"]
    env = {"KEEPWARM_HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            [(port, token)] = re.findall(r":(\d+)/#token=(\S{43}) ", process.stdout.readline())
            for path in DATA:
                for given, status in (None, 401), ("", 401), (token[:-1], 401), (token, 200):
                    connection = HTTPConnection("127.0.0.1", int(port), timeout=30)
                    headers = {} if given is None else {"x-keepwarm-token": given}
                    connection.request("GET", path, headers=headers)
                    assert connection.getresponse().status == status
                    connection.close()
        finally:
            process.terminate()
        assert token not in process.stdout.read()


def dashboard(**options):
    app(["dashboard", *(f"--{name}={value}" for name, value in options.items())])


def test_another_address_needs_a_token():
    with pytest.raises(KeepwarmError, match="KEEPWARM_PROXY__TOKEN"):
        dashboard(host="0.0.0.0", port=0)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(server, "find_spec", lambda _: None)
    with pytest.raises(KeepwarmError, match=r"install .*'jinja2>=.* 'plotly"):
        dashboard(port=0)


def test_it_needs_a_ledger(monkeypatch):
    monkeypatch.setenv("KEEPWARM_LEDGER", "off")
    with pytest.raises(KeepwarmError, match="no ledger is kept"):
        dashboard(port=0)


def test_a_port_in_use_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as ours,
        pytest.raises(KeepwarmError, match="--port"),
    ):
        dashboard(port=ours.getsockname()[1])


@pytest.mark.parametrize("only", ["tenant=acme", "model=claude-haiku-4-5", "until=2026-12-31"])
async def test_call_by_call_shows_the_calls_that_the_totals_count(serve, ledger, monkeypatch, only):
    monkeypatch.setattr(views, "SESSION_ROWS", 3)
    wanted = record(at=NOON - 86_400, tenant="acme", model="claude-haiku-4-5")
    store(ledger, wanted, *(record(tenant="zed") for _ in range(4)))
    _, page = await (await serve())(f"/views/calls?session=s&{only}")
    assert (page.count('<th scope="row">'), "claude-haiku-4-5" in page) == (1, True)
    assert "Previous" not in page


@pytest.mark.parametrize("name", ["since", "until"])
async def test_no_date_breaks_a_view(serve, ledger, postgres, tmp_path, name):
    dates = ["9999-12-31T23:59:59.9999999", "9999-12-31T23:59-23:00", "0001-01-01", "275760-09-13"]
    for database in ledger, locate(postgres.url, tmp_path):
        store(database, record())
        get = await serve(database)
        for date in (*dates, "999999999999w"):
            for path in "/period", *(f"/views/{view}" for view in views.VIEWS):
                assert (await get(f"{path}?session=s&{name}={date}"))[0] in (200, 400)


@pytest.mark.parametrize("flag", ["floor", "unmetered", "pending"])
async def test_the_cost_is_at_least_where_the_report_says_so(serve, ledger, flag):
    store(ledger, record(), record(flags=(flag,), **{} if flag == "floor" else {"usage": None}))
    get = await serve()
    _, text = await get("/views/totals")
    assert "Paid at least $" in text
    assert "Paid, at least" in text
    assert "Paid, at least" in (await get("/views/trend"))[1]


async def test_a_causes_fix_follows_its_dollars_and_not_its_latest_miss(serve, ledger):
    store(
        ledger,
        record(miss=miss(Cause.MODEL_CHANGED, "4.20", fix="Do this.")),
        record(miss=miss(Cause.MODEL_CHANGED, "1.91", fix="Do that."), at=NOON + 1),
    )
    get = await serve()
    for view in "causes", "cause":
        _, text = await get(f"/views/{view}?cause=model_changed")
        assert ("Do this." in text, "Do that." in text) == (True, False)


async def test_a_cause_with_too_many_misses_keeps_its_total_and_says_what_it_left_out(
    serve, ledger, monkeypatch
):
    monkeypatch.setattr(views, "LATEST_MISSES", 2)
    lost = miss(Cause.EXPIRED, "1")
    store(ledger, *(record(session=f"s{n}", at=NOON + 60 * n, miss=lost) for n in range(3)))
    _, text = await (await serve())("/views/cause?cause=expired")
    assert "<span data-lost>$3.00" in text
    assert "only those since 2026-12-31 12:01" in text
    assert re.findall('data-session="(.*?)"', text) == ["s1", "s2"]


async def test_a_search_ignores_case_and_reads_no_wildcards(serve, ledger):
    store(ledger, *(record(tenant=name) for name in ("ÉCOLE", "a_b", "axb", "50%", None)))
    get = await serve()
    for text, found in ("éco", ["ÉCOLE"]), ("_", ["a_b"]), ("%25", ["50%"]), ("zz", []):
        _, page = await get(f"/views/tenants?search={text}")
        assert re.findall('data-tenant="(.*?)"', page) == found
    assert "(none)" in (await get("/views/tenants"))[1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"usage": None}, "No usage was read"),
        ({"partial": True}, "may be incomplete"),
        ({"fees": {"unheard_of": 1}}, "at least this"),
    ],
)
async def test_a_call_says_why_its_cost_is_missing_or_low(serve, ledger, fields, words):
    store(ledger, record(session="odd", **fields), record())
    get = await serve(token=TOKEN)
    for session in "odd", "s":
        _, page = await get(f"/views/calls?session={session}", **{"x-keepwarm-token": TOKEN})
        assert (words in page) == (session == "odd")


async def test_the_overview_has_the_recommendation(serve):
    run(one_string(), prompt_cache="shadow")
    get = await serve(home() / "ledger.db")
    _, page = await get("/views/advice")
    assert "keepwarm config set stabilize split" in page
