"""`keepwarm dashboard` in real Chromium."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import psutil
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.cli import app
from keepwarm.cli.display import dollars, percent
from tests.cli.test_report_verdict import on, shadowed
from tests.dashboard import crowd
from tests.dashboard.sample import fill
from tests.ledger.records import NOON, record, store

SERIES = "chart => chart.data.map(trace => ({x: trace.x, y: trace.y}))"
POLL_NOW = "document.dispatchEvent(new Event('visibilitychange'))"
CLOCK = {"cause": "system_changed", "place": "system[2]", "kind": "clock"}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := os.environ.get("TEST_CHROMIUM")):
        pytest.skip("needs Chromium at TEST_CHROMIUM: see `bash .ci/run dashboard`")
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        pytest.skip("a browser can call its maker, so it runs only with no network but loopback")
    home = {"HOME": str(tmp_path_factory.mktemp("browser")), "PATH": os.defpath}
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, env=home)


@contextmanager
def serving(home, port=0, **settings):
    command = [sys.executable, "-m", "keepwarm", "dashboard", "--port", str(port)]
    env = {"KEEPWARM_HOME": str(home), "XDG_CONFIG_HOME": str(home), **settings}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def sample(browser, tmp_path_factory):
    fill(home := tmp_path_factory.mktemp("sample"))
    with serving(home) as url:
        yield home, url


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, a breach of the policy, or a request elsewhere."""
    page, faults, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert len({url.split("/")[2] for url in urls}) == 1
    # Each time that Plotly loads, its style sheet for maps is blocked.
    assert len(faults) <= sum(url.endswith("plotly.js") for url in urls), faults
    assert all(fault.startswith("Applying inline style") for fault in faults), faults


@pytest.fixture
def ask(sample):
    def run(*args):
        done = CliRunner().invoke(app, [*args, "--json"], env={"KEEPWARM_HOME": str(sample[0])})
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="module")
def crowded(browser, tmp_path_factory):
    crowd.fill(home := tmp_path_factory.mktemp("crowd"))
    with serving(home) as url:
        yield url


def loaded(page, url=None):
    if url:
        page.goto(url)
    page.wait_for_function("() => views.dataset.loaded === location.search")


def follow(page, url, /, **filters):
    """As the back button does, which spares loading the chart library again."""
    if page.url == "about:blank":
        return loaded(page, urlsplit(url)._replace(query=urlencode(filters)).geturl())
    go = "to => { history.pushState(null, '', to); dispatchEvent(new Event('popstate')) }"
    page.evaluate(go, f"/?{urlencode(filters)}")
    return loaded(page)


def choose(page, link, within="body"):
    page.locator(within).get_by_role("link", name=link, exact=True).first.click()
    loaded(page)


def names(page, view):
    return [row[0] for row in rows(page, view)]


def asked_for(page):
    return dict(parse_qsl(urlsplit(page.url).query))


def rows(page, view):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.locator(f"#{view} tbody tr").evaluate_all(cells)


def written(value):
    if isinstance(value, int):
        return f"{value:,}"
    return percent(value) if isinstance(value, float) else dollars(value and Decimal(value))


def as_row(group):
    names = "cost", "added_by_keepwarm", "saved", "hit_rate", "calls"
    return [written(group[name]) for name in names]


@pytest.mark.parametrize("kind", ["real", "simulated"])
def test_the_figures_equal_the_report(page, sample, ask, kind):
    narrowed = {
        "real": [{"model": "gpt-5.4"}, {"since": "2026-02-01"}],
        "simulated": [{"tenant": "aider"}, {"label": "coding"}, {"since": "2026-12-30T12:10"}],
    }
    for filters in {}, *narrowed[kind]:
        follow(page, sample[1], calls=kind, **filters)
        options = [f"--{name}={value}" for name, value in filters.items()]
        for by in "model", "session", "tenant", "label":
            report = ask("report", "--by", by, "--limit", "12", *options)
            if report["simulated"] != (kind == "simulated"):
                report = report["simulation"]
            groups = [[group[by], *as_row(group)] for group in report["groups"] if group[by]]
            assert rows(page, f"{by}s") == groups
        read = "all => Object.fromEntries(all.map(x => [x.dataset.figure, x.textContent]))"
        figures = page.locator("[data-figure]").evaluate_all(read)
        assert len(figures) >= 11
        assert figures == {name: written(report[name]) for name in figures}
        bars = page.locator("[data-chart=cost]").evaluate(SERIES)
        for series, name in zip(bars, ("cost", "baseline_cost", "uncached_cost"), strict=True):
            assert sum(series["y"]) == pytest.approx(float(report[name]))
        assert bool(page.locator(".badge").count()) == (kind == "simulated")


def test_each_day_equals_the_report(page, sample, ask):
    follow(page, sample[1])
    days = ask("report")["groups"]
    assert rows(page, "trend") == [[day["day"], *as_row(day)] for day in days]
    rates = page.locator("[data-chart=hitRate]").evaluate(SERIES)[0]["y"]
    assert [rate for rate in rates if rate is not None] == [day["hit_rate"] for day in days]


def test_a_session_shows_its_causes_calls_pings_and_pauses(page, sample, ask):
    follow(page, sample[1], session="aider-1")
    report = ask("report", "--session", "aider-1")
    problems = ask("explain", "--session", "aider-1")["problems"]
    assert len(problems) > 1
    assert page.locator(".lost strong").all_text_contents() == [
        written(problem["lost_usd"]) for problem in problems
    ]
    changed = next(problem for problem in problems if problem["cause"].endswith("_changed"))
    expect(page.locator("#causes")).to_contain_text(changed["fix"].replace("`", ""))
    chart = page.locator("[data-chart=calls]")
    *bars, misses, pings = chart.evaluate(SERIES)
    assert [sum(bar["y"]) for bar in bars] == [
        report[name] for name in ("cache_read", "cache_write", "uncached")
    ]
    assert len(misses["x"]) == sum(problem["calls"] for problem in problems)
    assert len(pings["x"]) == report["pings"]
    listed = rows(page, "calls")
    assert len(listed) == report["calls"] + report["pings"]
    pauses = sum("After a pause" in row[6] for row in listed)
    assert chart.locator(".shapelayer path").count() == pauses > 0
    sessions = ask("report", "--by", "session")["simulation"]["groups"]
    pinged = max(sessions, key=lambda group: group["pings"])
    follow(page, sample[1], session=pinged["session"])
    assert len(chart.evaluate(SERIES)[-1]["x"]) == pinged["pings"] > 0


def test_filters_work_by_keyboard_and_live_in_the_url(page, sample):
    loaded(page, sample[1])
    everything = rows(page, "sessions")
    for _ in range(4):
        page.keyboard.press("Tab")
    page.keyboard.type("gpt-5.4\n")
    expect(page).to_have_url(re.compile(r"\?model=gpt-5.4$"))
    loaded(page)
    [[session, *_]] = rows(page, "sessions")
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.locator("#sessions a:focus").count():
            break
    page.keyboard.press("Enter")
    expect(page.locator("#calls")).to_be_focused()
    page.reload()
    expect(page.locator("#calls")).to_contain_text(session)
    expect(page.get_by_label("Model", exact=True)).to_have_value("gpt-5.4")
    page.get_by_role("link", name="Clear filters").press("Enter")
    loaded(page)
    assert rows(page, "sessions") == everything
    page.locator("select").select_option("custom")
    page.get_by_label("Before").fill("2020-01-01")
    expect(page.locator("#totals")).to_contain_text("No calls match")
    page.go_back()
    expect(page.locator("#sessions tbody tr")).to_have_count(len(everything))


def test_it_fits_a_phone_and_follows_the_colour_scheme(page, sample):
    page.set_viewport_size({"width": 375, "height": 700})
    too_wide = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
    for filters in {}, {"session": "aider-1"}:
        follow(page, sample[1], **filters)
        assert page.locator("html, .scroll").evaluate_all(too_wide) == 0
    label = page.locator(".ytick text").first
    expect(label).to_have_css("fill", "rgb(88, 97, 112)")
    page.emulate_media(color_scheme="dark")
    expect(label).to_have_css("fill", "rgb(160, 169, 182)")


def test_a_token_an_empty_ledger_live_traffic_and_a_lost_server(page, tmp_path):
    token, asked = "a-dummy-token-for-tests", []
    with serving(tmp_path, KEEPWARM_PROXY__TOKEN=token) as url:
        loaded(page, url)
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
        page.keyboard.type(f"{token}\n")
        expect(page.locator("#totals")).to_contain_text("No calls are recorded yet")
        assert token not in page.url
        assert not page.context.cookies()

        store(tmp_path / "ledger.db", record())
        page.get_by_text("Show as a table").press("Enter")
        store(tmp_path / "ledger.db", record())
        expect(page.locator("#trend tbody")).to_contain_text("$0.0168")
        expect(page.locator("#trend details[open] summary")).to_be_focused()

        page.get_by_label("Live updates").uncheck()
        follow(page, url)
        page.on("request", lambda request: asked.append(request.url.split("/")[-1]))
        page.evaluate("delete views.dataset.loaded")
        page.get_by_label("Live updates").check()  # which polls at once
        loaded(page)
        assert set(asked) == {"version"}
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.locator("[data-figure=cost]")).to_have_text("$0.0168")


def test_names_stay_text(page, tmp_path):
    name = "<b id=odd>'R&D' \"%{y}\" {{ 1 }}</b> #1+2=3\u202e\n"
    shown = name[:-2] + r"\u202e\n"
    miss = Miss(cause=Cause.SYSTEM_CHANGED, path=name, lost_tokens=9, fix=f"Mend `{name}`.")
    store(
        tmp_path / "ledger.db", record(session=name, model=name, tenant=name, label=name, miss=miss)
    )
    with serving(tmp_path) as url:
        loaded(page, url)
        for view in "sessions", "models", "tenants", "labels":
            assert rows(page, view)[0][0] == shown
        assert not page.locator("#odd").count()
        page.locator("#sessions a").click()
        loaded(page)
        assert rows(page, "calls")[0][-1] == shown
        assert not page.locator("#odd").count()
        page.locator("[data-chart=calls] .bars .point").first.hover(force=True)
        expect(page.locator(".hovertext")).to_contain_text("The system prompt changed")
        assert "odd" not in page.locator("[data-series]").get_attribute("data-series")


def test_the_links_token_is_dropped_and_reload_back_and_bookmarks_work(browser, tmp_path):
    store(tmp_path / "ledger.db", record(tenant="acme"), record(tenant="zed"))
    context, sent = browser.new_context(), []
    context.on("request", lambda request: sent.append(request))
    page = context.new_page()

    def shows(page, cost):
        expect(page.locator("[data-figure=cost]")).to_have_text(cost)

    with serving(tmp_path) as link:
        url, token = link.split("#token=")
        loaded(page, url)
        expect(page.locator("#unlock")).to_be_visible()
        page.goto(link)  # the same document, so only the fragment changes
        shows(page, "$0.0168")
        assert page.url == url
        page.locator("#tenants a", has_text="acme").click()
        shows(page, "$0.0084")
        page.reload()
        shows(page, "$0.0084")
        page.go_back()
        shows(page, "$0.0168")
        bookmark = context.new_page()
        bookmark.goto(f"{url}?tenant=zed")
        shows(bookmark, "$0.0084")

        history = context.new_cdp_session(page).send("Page.getNavigationHistory")["entries"]
        assert not [entry for entry in history if token in entry["url"]]
        for request in sent:
            assert token not in request.url.partition("#")[0]
            assert not request.headers.get("referer")
        assert not context.cookies()

    with serving(tmp_path, port=urlsplit(url).port) as second:
        assert second != link
        bookmark.reload()
        expect(bookmark.locator("#unlock")).to_be_visible()
        page.goto("about:blank")
        page.goto(second)
        shows(page, "$0.0168")
        assert page.url == url
        expect(bookmark.locator("#views")).to_be_visible()
    context.close()


def test_the_top_cause_leads_to_its_miss_in_a_long_session(page, crowded):
    follow(page, crowded)
    expect(page.locator("[data-lost]")).to_have_text("$8.30")
    expect(page.locator("[data-compaction]")).to_contain_text("cost $90.00")
    page.locator(".problems h3 a").first.click()
    loaded(page)
    expect(page.locator("#cause")).to_contain_text(crowd.FIX)
    assert rows(page, "cause")[0][:3] == ["long", "$7.00", "2"]
    choose(page, "Next")
    assert names(page, "cause")[0] == "ticket-11"
    choose(page, "Previous")
    choose(page, "long")
    for words in "The system prompt changed: lost $5.00", "system[2]", crowd.FIX:
        expect(page.locator("#miss")).to_contain_text(words)
    chosen = page.locator("tr[aria-current] th")
    expect(chosen).to_have_text(str(crowd.DEAREST_MISS))
    expect(page.locator("#miss")).to_be_in_viewport()
    expect(chosen).to_be_in_viewport()

    choose(page, "Show misses only")
    assert [row[6].rpartition("$")[2] for row in rows(page, "calls")] == ["5.00.", "2.00.", "1.00."]
    choose(page, "The system prompt changed: lost $2.00")
    choose(page, "Show all requests")
    expect(chosen).to_have_text(str(crowd.LESSER_MISS))
    choose(page, "Next", "#calls")
    assert names(page, "calls")[-1] == str(crowd.LONG)
    choose(page, "Back to this cause")
    assert names(page, "cause")[0] == "long"


def test_search_and_paging_reach_every_session_and_tenant(page, crowded):
    follow(page, crowded)
    tenants = names(page, "tenants")
    assert len(tenants) == 12
    while page.locator("#tenants [data-key=next]").count():
        choose(page, "Next", "#tenants")
        tenants += names(page, "tenants")
    assert sorted(tenants) == ["(none)", *(f"Client {n:02}" for n in range(30)), "acme", "odd"]
    choose(page, "Back to the overview")
    page.get_by_role("searchbox").fill("T-29")
    page.keyboard.press("Enter")
    loaded(page)
    assert (names(page, "sessions"), names(page, "tenants")) == (["ticket-29"], [])
    choose(page, "ticket-29")
    assert len(rows(page, "calls")) == 1

    follow(page, crowded, tenant="client 2")
    choose(page, "Search for tenants that contain client 2")
    assert names(page, "tenants") == [f"Client {n}" for n in range(20, 30)]


def test_a_mistyped_filter_is_named_and_no_total_is_shown(page, crowded):
    follow(page, crowded, tennant="acme")
    expect(page.get_by_role("alert")).to_contain_text("not a filter. Did you mean 'tenant'?")
    expect(page.locator("#views")).to_have_text("")
    choose(page, "Clear filters")
    expect(page.locator("[data-figure=cost]")).to_be_visible()


def test_a_typed_date_is_applied_once_it_is_complete(page, crowded):
    follow(page, crowded)
    page.locator("select").select_option("custom")
    entries = page.evaluate("history.length")
    page.get_by_label("From").press_sequentially("1230202")
    assert asked_for(page) == {}
    page.keyboard.type("6")
    loaded(page)
    assert asked_for(page) == {"since": "2026-12-30"}
    # Over a whole date, every key makes another whole date.
    page.keyboard.press("Shift+Tab")
    page.keyboard.type("29")
    assert asked_for(page) == {"since": "2026-12-30"}
    page.keyboard.press("Enter")
    loaded(page)
    assert asked_for(page) == {"since": "2026-12-29"}
    assert page.evaluate("history.length") == entries + 2


def test_a_span_shows_when_it_starts(page, crowded):
    def start():
        return time.strftime("%Y-%m-%d", time.gmtime(time.time() - 7 * 86_400))

    follow(page, crowded)
    before = start()
    page.locator("select").select_option("7d")
    loaded(page)
    days = f"({before}|{start()})"  # midnight may pass
    expect(page.get_by_label("From")).to_be_visible()
    expect(page.get_by_label("From")).to_have_value(re.compile(days))
    expect(page.locator("#totals")).to_contain_text(re.compile(rf"since {days} \d\d:\d\d"))
    follow(page, crowded, since="1w", until="9000-01-01")
    expect(page.get_by_label("From")).to_have_value(re.compile(f"{days}|{start()}"))


def test_a_date_far_in_the_future_gives_an_empty_view_or_a_message(page, crowded):
    for since in "9999-12-31", "9999-12-31T23:59:59.9999999":
        follow(page, crowded, since=since)
        expect(page.locator("#totals")).to_contain_text("No calls match these filters since 9999")
        expect(page.get_by_role("alert")).to_be_hidden()
    follow(page, crowded, since="275760-09-13")
    expect(page.get_by_role("alert")).to_contain_text("is not a time")


def test_a_filtered_session_shows_only_the_pauses_that_happened(page, crowded):
    follow(page, crowded, session="mixed", model="claude-opus-4-6")
    assert [row[6] for row in rows(page, "calls")] == ["", "", "After a pause of 20 min."]
    assert page.locator("[data-chart=calls] .shapelayer path").count() == 1


def test_back_and_forward_return_to_the_place_and_the_focus(page, crowded):
    follow(page, crowded)
    page.get_by_text("Show as a table").click()
    link = page.locator("#tenants a", has_text="Client 05")
    link.focus()
    place = page.evaluate("scrollY")
    assert place > 500
    page.keyboard.press("Enter")
    loaded(page)
    assert page.evaluate("scrollY") == 0
    page.locator("#models a").focus()
    for move, focused in (page.go_back, link), (page.go_forward, page.locator("#models a")):
        move()
        loaded(page)
        expect(focused).to_be_focused()
    page.go_back()
    loaded(page)
    assert page.evaluate("scrollY") == place
    expect(page.locator("#trend details")).to_have_attribute("open", "")


def test_a_live_update_moves_neither_the_focus_nor_the_page(page, tmp_path):
    def missed(n, cause=Cause.EXPIRED):
        return record(session=f"s{n}", at=NOON + n, miss=crowd.miss(cause, "1"), tenant="t")

    def holds_still(link, *records):
        link.focus()
        top = link.bounding_box()["y"]
        calls = int(page.locator("[data-figure=calls]").text_content()) + len(records)
        store(tmp_path / "ledger.db", *records)
        page.evaluate(POLL_NOW)
        expect(page.locator("[data-figure=calls]")).to_have_text(str(calls))
        expect(page.locator("#tenants td").last).to_have_text(str(calls))
        expect(page.locator("#causes")).to_contain_text(f"{calls} cache misses")
        expect(page.locator("#sessions")).to_contain_text(records[-1].session)
        expect(link).to_be_focused()
        assert link.bounding_box()["y"] == pytest.approx(top, abs=4)

    store(tmp_path / "ledger.db", *map(missed, range(3)))
    page.set_viewport_size({"width": 1000, "height": 400})
    with serving(tmp_path) as url:
        loaded(page, url)
        # A cause appears above it, and dearer sessions take its row.
        holds_still(
            page.locator("#sessions a", has_text="s2"), *[missed(3, Cause.PROVIDER) for _ in "ab"]
        )
        # It moves up the ranks.
        holds_still(
            page.get_by_role("link", name="The provider missed"),
            *(missed(4, Cause.PROVIDER) for _ in "ab"),
        )


def test_imported_logs_are_at_api_prices_and_never_paid(page, sample):
    follow(page, sample[1], calls="real")
    expect(page.locator(".answer strong").first).to_contain_text("at API prices")
    expect(page.locator(".figures dt").first).to_contain_text("At API prices")
    assert "Paid" not in page.locator("#views").inner_html()
    page.locator("#sessions a").first.click()
    loaded(page)
    assert "Paid" not in page.locator("#views").inner_html()
    report = CliRunner().invoke(app, ["report"], env={"KEEPWARM_HOME": str(sample[0])}).stdout
    real, simulated = report.split("Paid a simulated")
    assert ("at API prices" in real, "Paid" in real) == (True, False)
    simulated_bill, _ = simulated.split("\n\n", 1)
    assert "API prices" not in simulated_bill


def test_at_360_px_figures_keep_to_one_line_and_names_are_as_typed(page, crowded):
    wrapped = """all => all.filter(figure => {
        const range = document.createRange();
        range.selectNodeContents(figure);
        return new Set([...range.getClientRects()].map(box => box.top)).size > 1;
    }).map(figure => figure.textContent)"""
    page.set_viewport_size({"width": 360, "height": 700})
    for filters in CLOCK, {"session": crowd.NAMES[0]}, {"session": "mixed"}, {"tenant": "odd"}:
        follow(page, crowded, **filters)
        figures = page.locator("[data-figure], .lost strong, td:not(.text)")
        assert figures.count()
        assert figures.evaluate_all(wrapped) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    for view in "sessions", "labels":
        assert sorted(page.locator(f"#{view} tbody a").all_inner_texts()) == sorted(crowd.NAMES)


def test_a_link_from_another_site_is_refused_with_advice_that_works(browser, crowded):
    with browser.new_context() as context:
        page, elsewhere = context.new_page(), "http://localhost:1/"
        link = f'<a href="{crowded}">Costs</a>'
        page.route(elsewhere, lambda route: route.fulfill(content_type="text/html", body=link))
        page.goto(elsewhere)
        page.get_by_role("link").click()
        expect(page.locator("body")).to_contain_text(
            "Copy the address, and paste it into a new tab"
        )
        pasted = context.new_page()
        pasted.goto(page.url)
        expect(pasted.locator("[data-figure=cost]")).to_be_visible()


@pytest.mark.parametrize("labels", [(None, None, None), ("search",) * 3])
def test_once_fully_on_the_overview_says_so_and_what_was_saved_since(page, tmp_path, labels):
    unmarked = crowd.miss(Cause.NOT_MARKED, "0.27", fix="Switch keepwarm on.")
    ledger = tmp_path / "ledger.db"
    store(ledger, *shadowed(40, at=NOON - 7200, label=labels[0], miss=unmarked))
    store(ledger, *shadowed(36, at=NOON - 60, label=labels[1]))
    store(ledger, *on(4, at=NOON - 30, label=labels[1]))
    with serving(tmp_path) as url:
        loaded(page, url)
        assert (
            "switching fully on" in page.locator(".answer").first.inner_text()
        )  # as yet a rollout
        store(ledger, *shadowed(1, at=NOON - 9), *on(40, at=NOON + 0.1234567, label=labels[2]))
        follow(page, url)
        answer = (
            "Paid $1.20, against an estimated $12.00 without keepwarm: a saving of $10.80 (90.0%)."
        )
        expect(page.locator(".answer strong").first).to_have_text(
            f"keepwarm has been fully on since 2026-12-31 12:00. {answer}"
        )
        assert not re.search("Switch(ing)? ", page.locator("#views").inner_text())
        choose(page, "Show only these 40 calls")
        expect(page.locator(".answer strong").first).to_have_text(answer)

        store(ledger, *(record(at=NOON + 60) for _ in range(30)))  # with keepwarm off
        follow(page, url)
        expect(page.locator("#totals")).not_to_contain_text("has been fully on")


PLACES = [{"list": "sessions", "page": 2}, {"search": "ticket"}, CLOCK, CLOCK | {"session": "long"}]


def test_a_mistyped_name_matches_no_calls_on_every_page(page, crowded):
    for place, field in zip(PLACES, ("Model", "Tenant") * 2, strict=True):
        follow(page, crowded, **place)
        page.get_by_label(field, exact=True).fill("acne")
        page.keyboard.press("Enter")
        loaded(page)
        assert page.locator("#views h2").all_inner_texts() == ["No calls match these filters"]
    follow(page, crowded, **CLOCK, tenant="odd")
    expect(page.locator("#views")).to_have_text("No miss of this kind matches these filters")


def test_a_search_finds_a_tenant_from_every_page(page, crowded):
    for place in PLACES:
        follow(page, crowded, **place)
        page.get_by_role("searchbox").fill("acm")
        page.keyboard.press("Enter")
        loaded(page)
        assert names(page, "tenants") == ["acme"]
        expect(page.locator("#sessions")).to_contain_text("0 sessions with “acm” in the name.")


def test_an_old_link_locks_only_its_own_tab_and_a_pasted_link_is_accepted(browser, crowded):
    with browser.new_context() as context:
        first, second = context.new_page(), context.new_page()
        loaded(first, crowded)
        loaded(second, crowded.partition("#")[0] + "#token=from-an-earlier-start")
        expect(second.get_by_role("alert")).to_contain_text("out of date")
        first.reload()
        expect(first.locator("[data-figure=cost]")).to_be_visible()
        second.evaluate("localStorage.clear()")
        second.get_by_label("Access token").fill(crowded)
        second.get_by_role("button", name="Open the dashboard").click()
        expect(second.locator("[data-figure=cost]")).to_be_visible()
        expect(second.get_by_role("alert")).to_be_hidden()


def test_a_call_has_the_fix_of_the_cause_that_led_to_it(page, tmp_path):
    def missed(session, usd, fix):
        return record(session=session, miss=crowd.miss(Cause.MODEL_CHANGED, usd, fix=fix))

    def fix(view):
        return page.locator(f"{view} p", has_text="Fix:").inner_text()

    lesser = missed("b", "2", "Do the other."), missed("b", "2", "Do the other.")
    store(tmp_path / "ledger.db", missed("a", "9", "Do this."), missed("b", "3", "No."), *lesser)
    with serving(tmp_path) as url:
        follow(page, url, cause="model_changed")
        assert "Do this." in (of_the_cause := fix("#cause"))
        choose(page, "b")
        assert fix("#miss") == of_the_cause
        follow(page, url, session="b")
        assert "Do the other." in (in_the_session := fix("#causes"))
        page.locator(".problems h3 a").click()
        loaded(page)
        assert fix("#miss") == in_the_session


@pytest.mark.parametrize("size", [{"width": 1280, "height": 720}, {"width": 320, "height": 568}])
def test_a_shared_link_opens_with_its_miss_in_view(page, crowded, size):
    page.set_viewport_size(size)
    follow(page, crowded, session="long", **CLOCK)
    expect(page.locator("#miss")).to_be_in_viewport(ratio=1)


def test_it_starts_as_the_guide_sets_it_up(page, tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "adopt.md").read_text()
    setup = re.search(r"```sh\n(export KEEPWARM_HOME.*?)```", guide, re.DOTALL)[1]
    env = {"PATH": os.defpath, "TMPDIR": str(tmp_path)}
    printed = subprocess.check_output(["sh", "-ec", f"{setup}env"], env=env, text=True)
    settings = dict(re.findall(r"^(KEEPWARM_\w+)=(.*)", printed, re.MULTILINE))
    assert "KEEPWARM_CONFIG" in settings
    with serving(tmp_path, **settings) as url:
        loaded(page, url)
        expect(page.locator("#totals")).to_contain_text("No calls are recorded yet")


def test_at_320_px_no_cost_is_cut_off_and_no_labels_run_together(page, sample):
    touching = """labels => labels.map(label => label.getBoundingClientRect())
        .filter((box, n, all) => n && box.left < all[n - 1].right + 4).length"""
    too_wide = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
    page.set_viewport_size({"width": 320, "height": 568})
    real = {"calls": "real"}
    follow(page, sample[1], **real)
    dearest = real | {"session": names(page, "sessions")[0]}
    for filters in real, {"calls": "simulated"}, dearest, {"session": "aider-1"}:
        follow(page, sample[1], **filters)
        assert page.locator("html, .scroll").evaluate_all(too_wide) == 0
        for chart in page.locator("[data-chart]").all():
            assert chart.locator(".xtick text").count() > 1
            assert chart.locator(".xtick text").evaluate_all(touching) == 0


def test_calls_are_grouped_and_filtered_by_call_site(page, tmp_path):
    search = [record(site="shop/search.py:41", miss=crowd.clock("1")) for _ in "ab"]
    store(tmp_path / "ledger.db", *search, record(site="shop/chat.py:7"))
    with serving(tmp_path) as url:
        loaded(page, url)
        costs = [row[:2] for row in rows(page, "sites")]
        assert costs == [["shop/search.py:41", "$0.0168"], ["shop/chat.py:7", "$0.0084"]]
        choose(page, "shop/chat.py:7")
        expect(page.get_by_label("Call site", exact=True)).to_have_value("shop/chat.py:7")
        expect(page.locator("#causes")).to_contain_text("No cache misses")


def test_misses_keep_their_numbers_when_shown_alone(page, crowded):
    follow(page, crowded, session="long", show="misses")
    numbers = [str(crowd.DEAREST_MISS), str(crowd.LESSER_MISS), "2400"]
    assert names(page, "calls") == numbers
    assert page.locator("[data-chart=calls] .xtick text").all_text_contents() == numbers
    choose(page, "The system prompt changed: lost $2.00")
    expect(page.locator("#miss")).to_contain_text("Request 1,300")
