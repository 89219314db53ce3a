import subprocess
from decimal import Decimal

import openai
import pytest

import keepwarm
from tests.support import preloaded

CREATE, POLL = "POST /responses", "GET /responses/resp_1"
QUEUED = {"id": "resp_1", "model": "gpt-5.4", "background": True, "status": "queued", "output": []}
USAGE = {"input_tokens": 100_000, "output_tokens": 0, "input_tokens_details": {"cached_tokens": 0}}
DONE = QUEUED | {"status": "completed", "usage": USAGE}
CREATED = {"type": "response.created", "response": QUEUED}
COMPLETED = {"type": "response.completed", "response": DONE}
COST = Decimal("0.25")
WAYS = pytest.mark.parametrize("way", ["wrap", "proxy", "both"])


def sdk(url):
    return openai.OpenAI(base_url=url, api_key="dummy", max_retries=0)


def begin(client, **options):
    tenant = {"x-keepwarm-tenant": "acme"}
    return client.responses.create(
        model="gpt-5.4", input="Write.", background=True, extra_headers=tenant, **options
    )


def polled(client, replies):
    begin(client)
    replies[POLL] = QUEUED | {"status": "in_progress", "usage": USAGE | {"input_tokens": 1}}
    client.responses.retrieve("resp_1")


def streamed(client, replies):
    replies[CREATE] = [CREATED, COMPLETED]
    list(begin(client, stream=True))


def resumed(client, replies):
    replies |= {CREATE: [CREATED], POLL: [COMPLETED]}
    with begin(client, stream=True) as first:
        next(first)
        list(client.responses.retrieve("resp_1", stream=True, starting_after=0))


def cancelled(client, replies):
    replies["POST /responses/resp_1/cancel"] = DONE | {"status": "cancelled"}
    client.responses.cancel(begin(client).id)


@WAYS
@pytest.mark.parametrize("course", [polled, streamed, resumed, cancelled])
def test_it_counts_once_for_whoever_began_it(scripted, records, way, course):
    scripted.replies = {CREATE: QUEUED}
    with scripted.connect(way, "openai", sdk, budgets={"tenant_tokens": 100_001}) as client:
        course(client, scripted.replies)
        scripted.replies[POLL] = DONE
        for _ in range(2):
            client.responses.retrieve("resp_1", extra_headers={"x-keepwarm-tenant": "poller"})
        [(tenant, totals)] = scripted.summary().groups
        assert (tenant, totals.calls, totals.cost) == ("acme", 1, COST)
        heard = [(record.tenant, record.cost) for record in records]
        assert heard == [("acme", COST)] * (2 if way == "both" else 1)

        # One token is left, so the estimate was taken back and nothing was counted twice.
        scripted.replies[CREATE] = QUEUED | {"id": "resp_2"}
        begin(client)
        with pytest.raises(openai.APIStatusError if way == "proxy" else keepwarm.BudgetExceeded):
            begin(client)
    assert not any("keepwarm" in name for _, _, headers, _ in scripted.seen for name in headers)


@WAYS
def test_retrieving_an_ordinary_response_adds_nothing(scripted, way):
    scripted.replies = dict.fromkeys((CREATE, POLL), DONE | {"background": False})
    with scripted.connect(way, "openai", sdk) as client:
        client.responses.retrieve(client.responses.create(model="gpt-5.4", input="Hello").id)
    totals = scripted.summary().totals
    assert (totals.calls, totals.cost) == (1, COST)


POLLER = """
import sys, keepwarm, openai
url, ledger = sys.argv[1:]
providers = {"mock": {"base_url": url, "profile": "openai"}}
settings = keepwarm.Settings(providers=providers, ledger=ledger, budgets={"tenant_usd": 0.2})
keepwarm.subscribe(lambda event: event.type == "token_usage" and print(event.record.tenant))
client = keepwarm.wrap(openai.OpenAI(base_url=url, api_key="another"), settings=settings)
client.responses.retrieve("resp_1")
"""


def test_another_process_may_be_the_one_to_read_it(scripted, records):
    scripted.replies = {CREATE: QUEUED, POLL: DONE}
    with scripted.connect("wrap", "openai", sdk, budgets={"tenant_usd": 0.2}) as client:
        begin(client)
        totals = scripted.summary().totals
        assert (totals.calls, totals.cost) == (1, None)
        command = [preloaded.python(), "-c", POLLER, scripted.url, str(scripted.ledger)]
        assert subprocess.check_output(command, text=True) == "acme\n"
        client.responses.retrieve("resp_1")
        with pytest.raises(keepwarm.BudgetExceeded, match=r"\$0.25 of"):
            begin(client)
    [(tenant, totals)] = scripted.summary().groups
    assert (tenant, totals.calls, totals.cost, records) == ("acme", 1, COST, [])


def test_one_that_was_shadowed_projects_nothing(scripted):
    scripted.replies = {CREATE: QUEUED, POLL: DONE}
    with scripted.connect("wrap", "openai", sdk, prompt_cache="shadow") as client:
        client.responses.retrieve(begin(client).id)
    totals = scripted.summary().totals
    assert (totals.cost, totals.shadowed, totals.unprojected) == (COST, 1, 1)
