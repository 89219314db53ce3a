import io
import json
import re
import sys
import tomllib
from contextlib import ExitStack
from decimal import Decimal
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from keepwarm import Engine, Settings
from keepwarm.simulator import Faults, Simulator, VirtualClock, provider
from keepwarm.simulator.cache import Cache
from keepwarm.tools.direct import send
from keepwarm.tools.probe import checks, trials
from tests.clients.upstream import listening
from tests.support.calls import SONNET, assistant, gpt, text, user
from tests.support.llama import MODEL, need_llama


def without(value, *names):
    if isinstance(value, dict):
        return {k: without(v, *names) for k, v in value.items() if k not in names}
    return [without(each, *names) for each in value] if isinstance(value, list) else value


class Gateway:
    """The simulator, behind a gateway with faults."""

    def __init__(self, drops=(), rejects=(), needs=None, hides=(), caches=True, really=None):
        self.drops, self.rejects, self.needs, self.hides = drops, rejects, needs, hides
        self.caches, self.really = caches, really
        self.simulator, self.headers = Simulator(), []

    def answer(self, handler):
        raw = handler.rfile.read(int(handler.headers["content-length"]))
        self.headers.append(handler.headers)
        status, body = self.reply(handler.path, raw, handler.headers)
        handler.send_response(status)
        handler.send_header("content-length", str(len(body)))
        handler.end_headers()
        handler.wfile.write(body)

    def reply(self, path, raw, headers):
        if any(name.encode() in raw for name in self.rejects):
            return 400, json.dumps({"error": f"No, {headers['authorization']}"}).encode()
        request = without(json.loads(raw), *self.drops)
        if self.really:
            request["model"] = self.really
        warm = self.caches and (self.needs is None or self.needs in request)
        simulator = self.simulator if warm else Simulator()
        reply = simulator.respond(path, {}, json.dumps(request).encode())
        if not self.hides:
            return reply.status, reply.body
        hide = lambda found: json.dumps(without(json.loads(found[0]), *self.hides))  # noqa: E731
        return reply.status, re.sub(r"\{.*\}", hide, reply.body.decode()).encode()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = VirtualClock()
    for module in (trials, checks):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=clock, sleep=clock.advance))
    return clock


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda gateway: stack.enter_context(listening(gateway.answer))


def probed(command, *args):
    code, output, errors = command("probe", *args, "--yes", "--json")
    assert output, errors
    found = json.loads(output)
    assert code == (0 if found["caches"] else 1)
    assert found["calls"] <= checks.most_calls("--wait" in args)
    return found


def second_turn(settings, url, model, tokens=2000):
    """The usage of a streamed chat's second turn, with no second try after a rejection."""
    engine, history = Engine(settings), [user("Hi"), assistant("Yes?"), user("More.")]
    system = text(tokens, f"topic {id(engine)}")
    for turns in (1, 3):
        request = gpt(*history[:turns], model=model, system=system, stream=True, max_tokens=4)
        call = engine.prepare(url, {"authorization": "Bearer dummy"}, json.dumps(request).encode())
        send(call)
        assert call.finish().status == 200
    return call.finish().usage


@pytest.mark.parametrize(
    ("faults", "model", "expected"),
    [
        ({}, SONNET, {"markers": "work", "automatic": False}),
        ({"really": SONNET}, "house-model", {"markers": "work"}),
        ({}, "gpt-4o", {"automatic": True, "keys": "accepted"}),
        ({"rejects": ["prompt_cache_key"]}, "gpt-4o", {"keys": "rejected"}),
        ({"rejects": ["prompt_cache_key"]}, SONNET, {"markers": "work", "keys": "rejected"}),
        ({"needs": "prompt_cache_key"}, "gpt-4o", {"keys": "work", "automatic": False}),
    ],
)
def test_the_printed_settings_get_caching(command, serve, faults, model, expected):
    url = serve(Gateway(**faults)) + "/v1"
    found = probed(command, url, "--model", model)
    assert found.items() >= (expected | {"stream_usage": "with cache counts"}).items()
    printed = command("probe", url, "--model", model, "--yes")[1]
    assert second_turn(Settings(**tomllib.loads(printed)), found["url"], model).hit_rate > 0.85
    if not found["automatic"]:
        plain = second_turn(Settings(), found["url"], model)
        assert plain is None or plain.cache_read == 0


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({"drops": ["cache_control"]}, {"caches": False, "markers": "no effect"}),
        ({"rejects": ["cache_control"]}, {"caches": False, "markers": "rejected"}),
        ({"caches": False}, {"caches": False, "keys": "no effect"}),
        ({"hides": ["usage"]}, {"caches": None, "usage": "none", "stream_usage": "none"}),
        ({"hides": ["prompt_tokens_details"]}, {"caches": None, "usage": "without cache counts"}),
        ({"rejects": ["stream_options"]}, {"caches": True, "stream_options": "rejected"}),
    ],
)
def test_each_fault_of_a_gateway_is_told_apart(command, serve, faults, expected):
    found = probed(command, serve(Gateway(**faults)), "--model", SONNET)
    assert found.items() >= expected.items()
    entry = Settings(**tomllib.loads(found["settings"])).providers["gateway"]
    assert entry.prompt_cache == {True: "auto", False: "off", None: None}[found["caches"]]


@pytest.mark.parametrize(
    ("name", "variable", "model"),
    [
        ("anthropic", "ANTHROPIC_API_KEY", "claude-haiku-4-5"),
        ("openai", "OPENAI_API_KEY", "gpt-5.6"),
        ("gemini", "GEMINI_API_KEY", "gemini-2.5-flash"),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", f"us.anthropic.{SONNET}"),
    ],
)
def test_a_named_provider_costs_no_more_than_was_stated(
    command, monkeypatch, clock, name, variable, model
):
    with Simulator(clock).serve() as url:
        monkeypatch.setenv(f"KEEPWARM_PROVIDERS__{name.upper()}__BASE_URL", url)
        monkeypatch.setenv(variable, "dummy")
        code, output, errors = command("probe", name, "--model", model, "--wait", "-y", "--json")
    found = json.loads(output)
    assert (code, found["simulated"], found["stream_usage"]) == (0, True, "with cache counts")
    assert {check["result"] for check in found["checks"].values()} == {"holds"}
    assert 0 < Decimal(found["cost"]) < Decimal(re.search(r"\$([\d.]+)", errors)[1])
    assert tomllib.loads(found["settings"]) == {
        "providers": {name: {"base_url": url, "prompt_cache": "auto"}}
    }


@pytest.mark.parametrize("setting", ["PROMPT_CACHE=shadow", "ROLLOUT=0.0001"])
def test_markers_are_tried_while_the_users_traffic_is_shadowed(
    command, serve, monkeypatch, setting
):
    monkeypatch.setenv(*f"KEEPWARM_{setting}".split("="))
    assert probed(command, serve(Gateway()) + "/v1", "--model", SONNET)["markers"] == "work"


def test_nothing_is_sent_without_consent(command, serve, monkeypatch):
    url = serve(gateway := Gateway())
    code, _, errors = command("probe", url, "--model", SONNET)
    assert (code, "$" in errors, "--yes" in errors) == (1, True, True)
    monkeypatch.setattr(sys, "stdin", keys := io.StringIO("n\n"))
    keys.isatty = lambda: True
    assert command("probe", url, "--model", SONNET)[0] == 1
    assert gateway.headers == []


def test_a_url_gets_only_the_key_that_is_meant_for_it(command, serve, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GATEWAY_API_KEY", "OFFICE_KEY"):
        monkeypatch.setenv(name, f"dummy-{name}")
    url = serve(gateway := Gateway(rejects=["messages"]))
    run = lambda *more: command("probe", url, "--model", "gpt-4o", "--yes", *more)  # noqa: E731
    assert "belongs to openai" in run("--key-env", "OPENAI_API_KEY")[2]
    monkeypatch.setenv("KEEPWARM_PROVIDERS__GATEWAY__BASE_URL", f"{url}/elsewhere")
    assert "belongs to gateway" in run("--key-env", "GATEWAY_API_KEY")[2]
    assert gateway.headers == []
    run(), run("--dialect", "anthropic")
    assert not any("dummy" in str(headers) for headers in gateway.headers)
    code, _, errors = run("--key-env", "OFFICE_KEY")
    assert gateway.headers[-1]["authorization"] == "Bearer dummy-OFFICE_KEY"
    assert (code, "status 400" in errors, "dummy" in errors) == (1, True, False)


@pytest.fixture
def host(serve, clock, command, monkeypatch):
    """Claude's own API on the virtual clock. `edit` changes each request on its way in."""

    class Host(Gateway):
        edit = staticmethod(lambda request: request)

        def reply(self, path, raw, headers):
            if (request := self.edit(json.loads(raw))) is None:
                return 429, b"Slow down"
            return super().reply(path, json.dumps(request).encode(), headers)

        def probed(self, *more):
            return probed(command, "anthropic", "--model", SONNET, *more)

    host = Host()
    host.simulator = Simulator(clock)
    monkeypatch.setenv("KEEPWARM_PROVIDERS__ANTHROPIC__BASE_URL", serve(host))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    return host


def surprises(found):
    """The checks that did not hold, and the printed settings, as keepwarm would load them."""
    names = {name for name, check in found["checks"].items() if check["result"] != "holds"}
    tables = tomllib.loads(found["settings"])
    Settings(**tables).check_entries()
    rules = tables.pop("models", {SONNET: {"rules": {}}})[SONNET]["rules"]
    return names, without(tables, "providers") | rules


def test_a_provider_that_keeps_the_rules_needs_no_override(host, clock, command):
    began, found = clock(), host.probed("--wait")
    assert list(found["checks"]) == list(checks.CHECKS)
    assert surprises(found) == (set(), {})
    assert clock() - began == 24 * 60
    assert "about 24 minutes" in command("probe", "anthropic", "--model", SONNET, "--wait")[2]


def test_the_conversation_is_what_the_provider_billed(host, clock):
    began, found = clock(), host.probed()
    assert (list(found["checks"]), clock()) == (["minimum", "edits", "split"], began)
    bills, talk = host.simulator.bills, found["conversation"]
    for name, own in ("without_keepwarm", bills[-8:-4]), ("with_keepwarm", bills[-4:]):
        assert talk[name]["read_tokens"] == sum(bill.cache_read for bill in own)
        assert float(talk[name]["input_usd"]) == pytest.approx(sum(b.units for b in own) * 3e-6)
    assert talk["without_keepwarm"]["read_tokens"] == 0 < talk["with_keepwarm"]["read_tokens"]


@pytest.mark.parametrize("minimum", [400, 1300])
def test_another_minimum_is_found(host, monkeypatch, minimum):
    def rules_of(*args, real=provider.rules_of):
        profile, rules = real(*args)
        return profile, replace(rules, minimum=minimum)

    monkeypatch.setattr(provider, "rules_of", rules_of)
    names, overrides = surprises(host.probed())
    assert names == {"minimum"}
    assert minimum <= overrides["minimum"] < minimum + 150


def unmarked_messages(request):
    return without(request, "cache_control") | {"system": request["system"]}


def joined_with_blank_lines(request):
    if isinstance(request["system"], list):
        for block in request["system"][:-1]:
            block["text"] += "\n\n"
    return request


def pings_go_elsewhere(request):
    return request if request["max_tokens"] else request | {"system": "Another prompt."}


FIVE_MINUTES = {"name": "5m", "seconds": 300, "write": 1.25}


@pytest.mark.parametrize(
    ("edit", "options", "name", "overrides"),
    [
        (unmarked_messages, [], "edits", {}),
        (joined_with_blank_lines, [], "split", {"stabilize": False}),
        (pings_go_elsewhere, ["--wait"], "ping", {"keep_alive": False}),
        (lambda r: without(r, "ttl"), ["--wait"], "longer_lifetime", {"lifetimes": [FIVE_MINUTES]}),
    ],
)
def test_each_broken_rule_is_told_apart(host, edit, options, name, overrides):
    host.edit = edit
    assert surprises(host.probed(*options)) == ({name}, overrides)


def test_a_short_lifetime_is_measured(host):
    host.simulator.faults = Faults(lifetime=0.6)
    names, overrides = surprises(host.probed("--wait"))
    assert names == {"lifetime"}
    assert overrides["lifetimes"][0] == FIVE_MINUTES | {"seconds": 150}


def test_an_entry_that_outlives_its_base_is_noticed(host, monkeypatch):
    def keep(cache, visit, positions, _, real=Cache._keep):
        real(cache, visit, positions, positions[0].marker.seconds)

    monkeypatch.setattr(Cache, "_keep", keep)
    assert surprises(host.probed("--wait")) == ({"longer_on_default"}, {})


def test_a_rate_limit_during_the_checks_loses_no_finding(host):
    host.edit = lambda request: request if len(host.headers) < 8 else None
    found = host.probed()
    assert (found["caches"], found["conversation"], surprises(found)[1]) == (True, None, {})
    assert {check["result"] for check in found["checks"].values()} == {"unknown"}


def test_real_llama_cpp(command):
    found = probed(command, f"{need_llama()}/v1", "--model", MODEL, "--tokens", 150)
    assert (found["automatic"], found["stream_usage"]) == (True, "with cache counts")
    settings = Settings(**tomllib.loads(found["settings"]))
    assert second_turn(settings, found["url"], MODEL, 150).hit_rate > 0.7
