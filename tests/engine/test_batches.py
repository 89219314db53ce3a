import gzip
import itertools
import json
import threading
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwarm import BudgetExceeded, Engine, Settings, hints
from keepwarm.engine import batch_marking
from keepwarm.settings import Budgets
from keepwarm.simulator import Simulator
from tests.support.batches import (
    CREATE,
    KEY,
    block,
    body_of,
    jsonl,
    markers,
    markers_in,
    output,
    params,
    questions,
    succeeded,
    text,
)

RESULTS = f"{CREATE}/msgbatch_1/results"
OPENAI = "https://api.openai.com/v1"
FILE = f"{OPENAI}/files/file-1/content"
RULES = text("rules")
NUMBERS = itertools.count()


def sent(all_params, **options):
    return Engine(Settings(**options)).prepare(CREATE, KEY, body_of(all_params)).body


def run(body, **options):
    """The simulator's total, and how many requests it refused."""
    simulator = Simulator(**options)
    counts = json.loads(simulator.respond(CREATE, KEY, body).body)["request_counts"]
    return simulator.total(), counts["processing"] - len(simulator.bills)


def listening(**options):
    engine, records = Engine(Settings(**options)), []
    engine.subscribe(lambda event: event.type == "token_usage" and records.append(event.record))
    return engine, records


def fetch(engine, url, reply, body=b"", *, piece=2**20, status=200, headers=()):
    call = engine.prepare(url, KEY, body)
    call.start(status, dict(headers))
    passed = [call.feed(reply[at : at + piece]) for at in range(0, len(reply), piece)]
    call.finish()
    assert b"".join(passed) == reply
    return call


@pytest.mark.parametrize("count", [2, 4, 30])
def test_the_shared_prefix_is_marked_with_the_cheapest_lifetime_at_first(count):
    assert markers_in(sent(questions(count))) == [{"system[0]": "5m"}] * count


@pytest.mark.parametrize("ttl", ["5m", "1h"])
def test_a_lifetime_that_the_user_set_is_kept(ttl):
    assert markers_in(sent(questions(99), prompt_cache_ttl=ttl)) == [{"system[0]": ttl}] * 99


@pytest.mark.parametrize(
    "batch",
    [
        questions(1),
        questions(9, shared=text("short", 500)),
        [params("Why?", system=text(f"own {n}")) for n in range(9)],
        [params("Why?", system=RULES, model=m) for m in ("claude-sonnet-4-6", "claude-sonnet-4-5")],
        [params(f"{n}", system=RULES, model="claude-haiku-4-5") for n in range(9)],
        [params(f"{n}", system=[block(RULES, "5m")]) for n in range(9)],
        [params(f"{n}", system=RULES, thread={"type": "create"}) for n in range(9)],
    ],
    ids=["alone", "short", "unshared", "two models", "its minimum", "marked", "threads"],
)
def test_nothing_is_added_where_nothing_would_be_gained(batch):
    assert sent(batch) == body_of(batch)


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"requests": [1]}', b'{"requests": []}', b"\xff"])
def test_what_is_no_batch_goes_as_it_came(body):
    assert Engine().prepare(CREATE, KEY, body).body is body


@pytest.mark.parametrize("mode", ["off", "shadow"])
def test_off_and_shadow_change_nothing(mode):
    assert sent(questions(9), prompt_cache=mode) == body_of(questions(9))


def test_a_hint_can_opt_out_and_a_signed_body_is_left_alone():
    body = body_of(questions(9))
    with hints(cache=False):
        assert Engine().prepare(CREATE, KEY, body).body is body
    assert Engine().prepare(CREATE, {"authorization": "AWS4-HMAC-SHA256 x"}, body).body is body


def test_groups_are_marked_inside_what_all_share():
    batch = [params(text(f"book {n % 2}"), f"Question {n}", system=RULES) for n in range(10)]
    batch += [params(text("pamphlet"), f"Question {n}", system=RULES) for n in range(2)]
    batch += [params(text("letter"), "Question", system=RULES), params(text("stranger")), "junk"]
    assert markers_in(sent(batch)) == [
        *[{"system[0]": "5m", "messages[0].content[0]": "5m"}] * 12,
        {"system[0]": "5m"},
        {},
        {},
    ]


def test_only_the_end_of_a_shared_stretch_is_marked():
    batch = [params(text("book"), text("notes"), f"{n}", system=RULES) for n in range(5)]
    assert markers_in(sent(batch)) == [{"messages[0].content[1]": "5m"}] * 5


def test_every_turn_of_a_long_conversation_shares_four_markers():
    steps = [text(f"step {n}", 300) for n in range(60)]
    batch = [params(*steps[:n], "Judge this.", system=RULES) for n in range(60)]
    with hints(cache=True):
        body = sent(batch)
    assert len({place for each in markers_in(body) for place in each}) == 4
    total, refused = run(body)
    assert (total.share < 0.35, refused) == (True, 0)


def test_other_bytes_stay_as_they_were():
    first = json.dumps(params("é", system=text("own"), top=1.50), indent=2)
    rest = ",".join(json.dumps({"params": each, "custom_id": "x"}) for each in questions(4))
    opening = f'{{ "n": 1.0e2, "requests": [ {{"custom_id": "a", "params": {first} }} ,'.encode()
    body = opening + rest.encode() + b"]\n}"
    call = Engine().prepare(CREATE, KEY | {"Content-Length": str(len(body))}, body)
    assert call.body.startswith(opening)
    assert markers_in(call.body) == [{}, *[{"system[0]": "5m"}] * 4]
    assert call.headers["Content-Length"] == str(len(call.body))


def test_markers_never_take_a_batch_over_the_providers_limit(monkeypatch):
    monkeypatch.setattr(batch_marking, "LARGEST_BATCH", len(body_of(questions(9))))
    assert sent(questions(9)) == body_of(questions(9))


@st.composite
def tangled(draw):
    """A valid request that shares some of its blocks with others, and has markers of its own."""
    names = draw(st.lists(st.sampled_from("aab "), min_size=1, max_size=7))
    places = sorted(draw(st.sets(st.integers(0, len(names) - 1), max_size=4)))
    places = [at for at in places if names[at] != " "]
    long = draw(st.integers(0, len(places)))
    ttls = {at: "1h" if order < long else "5m" for order, at in enumerate(places)}
    blocks = [
        block(name.strip() and text(name, 600), ttls.get(at)) for at, name in enumerate(names)
    ]
    whole = (
        {"cache_control": {"type": "ephemeral"}} if len(places) < 4 and draw(st.booleans()) else {}
    )
    return params(*blocks, f"Question {draw(st.integers(0, 3))}", system=RULES, **whole)


@settings(max_examples=60)
@given(st.lists(tangled(), min_size=2, max_size=12))
def test_no_request_becomes_invalid_and_the_callers_markers_stay(batch):
    body = sent(batch)
    assert run(body)[1] == run(body_of(batch))[1]
    for before, after in zip(batch, markers_in(body), strict=True):
        assert markers(before).items() <= after.items()
        assert len(after) <= 4


def series(engine, hit_rates, count=100, *, reads=True):
    """For each batch: its simulated cost in prompts, and the lifetime of each marked request.

    A hit rate can be given by lifetime.
    """
    found = []
    for rate in hit_rates:
        name = f"msgbatch_{next(NUMBERS)}"
        body = body_of(questions(count, text(name, 1500)))
        call = fetch(engine, CREATE, json.dumps({"id": name}).encode(), body)
        asked = [each["system[0]"] for each in markers_in(call.body) if each]
        by_lifetime = rate if isinstance(rate, dict) else {"5m": rate, "1h": rate}
        simulator = Simulator(batch_hit_rate=by_lifetime[max(asked, default="5m")], seed=len(found))
        made = json.loads(simulator.respond(CREATE, KEY, call.body).body)["id"]
        results = simulator.respond(f"{CREATE}/{made}/results", KEY, b"").body
        for _ in range(2 * reads):
            fetch(engine, f"{CREATE}/{name}/results", results)
        found.append((simulator.total().share * count, asked))
    return found


@pytest.mark.parametrize("reads", [True, False])
def test_batches_that_never_hit_cost_at_most_two_percent_and_ten_prompts_more(reads):
    assert sum(cost for cost, _ in series(Engine(), [0] * 6, reads=reads)) <= 600 * 1.02 + 10


def test_marking_grows_with_what_it_has_saved_and_a_change_loses_no_more_than_that():
    found = series(Engine(), [0.9, 0.9, 0, 0, 0, 0])
    assert len(found[0][1]) < 50
    assert len(found[1][1]) == 100
    assert found[1][0] < 35
    assert sum(cost for cost, _ in found) <= 600 * 1.02 + 10


@pytest.mark.parametrize(("short", "long", "best"), [(0.5, 0.95, "1h"), (0.7, 0.7, "5m")])
def test_the_lifetime_follows_the_hit_rate_of_each(short, long, best):
    found = series(Engine(), [{"5m": short, "1h": long}] * 12, 50)
    assert found[-1][1] == [best] * 50


def test_marking_stops_where_nothing_hits_and_is_tried_again_later():
    engine = Engine(Settings(prompt_cache_ttl="1h"))  # so the balance has no say
    marked = [bool(asked) for _, asked in series(engine, [0] + [1] * 80, 10)]
    assert (marked[0], marked[1], marked[-1]) == (True, False, True)


def test_batches_that_are_created_at_once_share_one_stake_and_one_that_fails_frees_it():
    engine, body = Engine(), body_of(questions(100))
    first, second = (engine.prepare(CREATE, KEY, body) for _ in range(2))
    assert second.body.count(b"cache_control") < 5 < first.body.count(b"cache_control")
    for call in first, second:
        call.start(529, {})
        call.finish()
    assert engine.prepare(CREATE, KEY, body).body == first.body


def test_another_process_earns_the_credit_when_it_reads_the_results():
    creator, reader, simulator = Engine(), Engine(), Simulator()
    call = creator.prepare(CREATE, KEY, body := body_of(questions(100)))
    call.start(200, {})
    made = json.loads(call.feed(simulator.respond(CREATE, KEY, call.body).body))["id"]
    call.finish()
    reader.restore(creator.snapshot())
    url = f"{CREATE}/{made}/results"
    fetch(reader, url, simulator.respond(url, KEY, b"").body)
    creator.learn(reader.take_lessons())
    assert all(markers_in(creator.prepare(CREATE, KEY, body).body))


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_rejected_batch_goes_again_as_it_was_written(status, caplog):
    (engine, records), body = listening(), body_of(questions(9))
    call = engine.prepare(CREATE, KEY, body)
    call.start(status, {})
    plain = call.fallback()
    assert (plain.body, call.current) == (body, plain)
    plain.start(200, {})
    assert plain.fallback() is None
    plain.feed(b'{"id": "msgbatch_1"}')
    plain.finish()
    assert "rejected" in caplog.text
    assert not records
    assert engine.prepare(CREATE, KEY, body).body is body
    assert engine.prepare(CREATE, KEY, body_of(questions(8))).body != body_of(questions(8))


def test_a_batch_is_planned_without_the_engines_lock(monkeypatch):
    engine, free, plan = Engine(), [], batch_marking.plan_batch

    def take():
        with engine.memory.lock:
            free.append(True)

    def planning(*arguments):
        other = threading.Thread(target=take)
        other.start()
        other.join(10)
        assert free
        return plan(*arguments)

    monkeypatch.setattr(batch_marking, "plan_batch", planning)
    assert all(markers_in(engine.prepare(CREATE, KEY, body_of(questions(4))).body))


@pytest.mark.parametrize("piece", [1, 77, 2**20])
def test_each_succeeded_result_counts_once_at_the_batch_price(piece):
    engine, records = listening()
    free = [{"custom_id": t, "result": {"type": t}} for t in ("errored", "canceled", "expired")]
    file = jsonl([succeeded(0), *free, succeeded(1), succeeded(2)]).rstrip()
    fetch(engine, RESULTS, file[:-20], piece=piece)
    assert len(records) == 2
    fetch(engine, RESULTS, gzip.compress(file), piece=piece, headers={"Content-Encoding": "gzip"})
    fetch(engine, RESULTS.replace("api.anthropic.com", "127.0.0.1:9"), file, piece=piece)
    assert [record.cost for record in records] == [Decimal("0.00375")] * 3
    assert {(r.service_tier, r.flags, r.partial) for r in records} == {("batch", ("batch",), False)}


def test_a_damaged_line_costs_only_itself(caplog):
    engine, records = listening()
    fetch(engine, RESULTS, jsonl([succeeded(0)]) + b"{oops\n\n" + jsonl([succeeded(1)]))
    assert len(records) == 2
    assert "could not be read" in caplog.text


@pytest.mark.parametrize("handing_over", ["lessons", "snapshot"])
def test_results_have_the_creators_hints_in_another_process(handing_over):
    creator, (reader, records) = Engine(), listening()
    with hints(tenant="acme", session="nightly"):
        fetch(creator, CREATE, b'{"id": "msgbatch_1"}', body_of(questions(4)))
    if handing_over == "lessons":
        reader.learn(creator.take_lessons())
    else:
        reader.restore(creator.snapshot())
    with hints(tenant="reader", label="collect"):
        fetch(reader, RESULTS, jsonl([succeeded(0)]))
    (record,) = records
    assert (record.tenant, record.session, record.label) == ("acme", "nightly", "collect")
    assert record.baseline_cost == record.uncached_cost > record.cost


def test_no_saving_is_claimed_for_the_callers_own_markers():
    engine, records = listening()
    batch = [params(f"{n}", system=[block(RULES, "1h")]) for n in range(4)]
    fetch(engine, CREATE, b'{"id": "msgbatch_1"}', body_of(batch))
    fetch(engine, RESULTS, jsonl([succeeded(0)]))
    assert records[0].baseline_cost == records[0].cost


def test_openai_output_files_are_metered_with_the_creators_hints(caplog):
    engine, records = listening()
    with hints(tenant="acme"):
        fetch(engine, f"{OPENAI}/batches", b'{"id": "batch_1"}', b'{"input_file_id": "file-0"}')
    listed = b'{"data": [{"id": "batch_1", "output_file_id": "file-1"}]}'
    fetch(engine, f"{OPENAI}/batches", listed)
    usage = {"input_tokens": 2000, "output_tokens": 100}
    response = {"object": "response", "model": "gpt-4o", "status": "completed", "usage": usage}
    embedding = {"model": "text-embedding-3-small", "usage": {"prompt_tokens": 1000}}
    expired = {"id": "batch_req_9", "custom_id": "r9", "response": None, "error": {"code": "x"}}
    refused = output(3, {"error": {}}, status=400)
    file = jsonl([expired, output(0), output(1, response), output(2, embedding), refused])
    for _ in range(2):
        fetch(engine, FILE, file, piece=50)
    assert [(record.cost, record.tenant) for record in records] == [
        (Decimal(cost), "acme") for cost in ("0.003", "0.003", "0.00001")
    ]
    assert caplog.text == ""


def test_a_download_that_is_resumed_midway_counts_the_rest():
    engine, records = listening()
    fetch(engine, FILE, jsonl(map(output, range(3)))[30:], status=206)
    assert len(records) == 2


@pytest.mark.parametrize(
    "file",
    [
        b"%PDF" + bytes(100_000),
        jsonl([{"custom_id": "r0", "method": "POST", "body": {"model": "gpt-4o"}}]),
        jsonl([{"custom_id": "r0", "response": "Yes."}]),
        jsonl([{"messages": []}, output(0)]),
    ],
    ids=["binary", "input file", "labels", "training data"],
)
def test_other_files_are_left_alone(file, caplog):
    engine, records = listening()
    fetch(engine, FILE, file, piece=1000)
    assert (records, caplog.text) == ([], "")


@pytest.mark.parametrize("url", [CREATE, f"{OPENAI}/batches"])
def test_results_count_toward_a_budget_once_and_one_that_is_used_up_refuses_a_batch(url):
    engine, body = Engine(Settings(budgets=Budgets(day_tokens=20_000))), body_of(questions(9))
    for _ in range(3):
        fetch(engine, url, b'{"id": "msgbatch_1"}', body)
        fetch(engine, RESULTS, jsonl([succeeded(0)]))
    assert not engine.services.budgeting.open_holds
    fetch(engine, RESULTS, jsonl(map(succeeded, range(3))))
    with pytest.raises(BudgetExceeded, match="33,300"):
        engine.prepare(url, KEY, body)
    fetch(engine, RESULTS, jsonl([succeeded(0)]))
