import io
import json
from decimal import Decimal

import boto3
import openai
import pytest
from click.testing import CliRunner
from google import genai

import keepwarm
from keepwarm.cli import app

WAYS = pytest.mark.parametrize("way", ["wrap", "proxy", "both"])
EMBEDDED = {
    "model": "text-embedding-3-small",
    "data": [{"embedding": [0.5]}],
    "usage": {"prompt_tokens": 1_000_000},
}


def sdk(url):
    return openai.OpenAI(base_url=url, api_key="dummy", max_retries=0)


@WAYS
def test_what_cannot_be_metered_leaves_a_row_and_what_is_free_none(scripted, way, monkeypatch):
    scripted.replies = {"POST /embeddings": EMBEDDED, "GET /videos": {"data": []}}
    sound, tenant = bytes(range(256)) * 1000, {"x-keepwarm-tenant": "acme"}
    with scripted.connect(way, "openai", sdk) as client:
        client.embeddings.create(model="text-embedding-3-small", input="Hi", extra_headers=tenant)
        client.images.generate(model="gpt-image-1", prompt="A cat", extra_headers=tenant)
        client.audio.transcriptions.create(
            model="whisper-1", file=io.BytesIO(sound), extra_headers=tenant
        )
        _, _, headers, body = scripted.seen[-1]
        assert sound in body
        assert not any("keepwarm" in name for name in headers)
        client.responses.input_tokens.count(model="gpt-5.4", input="Hi")
        client.moderations.create(input="Hi")
        client.get("/videos", cast_to=object)
    [(name, totals)] = scripted.summary().groups
    assert (name, totals.calls, totals.cost, totals.hit_rate) == ("acme", 3, Decimal("0.02"), None)

    monkeypatch.setenv("KEEPWARM_LEDGER", str(scripted.ledger))
    text = CliRunner().invoke(app, ["report"]).output
    assert "2 unmetered" in text
    assert "at least $0.02" in text
    found = json.loads(CliRunner().invoke(app, ["report", "--json"]).output)
    assert (found["calls"], found["unmetered"], found["unreported"]) == (3, 2, 0)


@WAYS
def test_embeddings_count_once_toward_a_budget(scripted, way):
    scripted.replies = {"POST /embeddings": EMBEDDED}
    with scripted.connect(way, "openai", sdk, budgets={"day_usd": 0.01}) as client:
        client.embeddings.create(model="text-embedding-3-small", input="Hi")
        with pytest.raises((keepwarm.BudgetExceeded, openai.APIStatusError), match=r"\$0.02 of"):
            client.responses.create(model="gpt-5.4", input="Hi")


def test_a_legacy_completion_is_metered_if_it_has_a_usage(scripted, records):
    chunk = {"choices": [{"text": "Hi", "finish_reason": "stop"}]}
    replies = iter([chunk | {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}, [chunk]])
    scripted.replies = {"POST /completions": lambda: next(replies)}
    with scripted.connect("wrap", "openai", sdk) as client:
        client.completions.create(model="davinci-002", prompt="Hi")
        assert (
            len(list(client.completions.create(model="davinci-002", prompt="", stream=True))) == 1
        )
    assert [record.usage for record in records] == [keepwarm.Usage(uncached=7, output=2), None]
    assert (records[1].model, records[1].flags) == ("davinci-002", ("unmetered",))


async def test_gemini_embeddings_leave_a_row(scripted, records):
    def gemini(url):
        return genai.Client(api_key="dummy", http_options={"base_url": url})

    with scripted.connect("wrap", "gemini", gemini) as client:
        client.models.embed_content(model="gemini-embedding-001", contents="Hi")
        client.models.count_tokens(model="gemini-2.5-flash", contents="Hi")
        async with client.aio:
            await client.aio.models.embed_content(model="gemini-embedding-001", contents="Hi")
    assert [(r.model, r.flags) for r in records] == [("gemini-embedding-001", ("unmetered",))] * 2


def test_other_makers_on_bedrock_leave_a_row(scripted, records):
    def bedrock(url):
        keys = {"aws_access_key_id": "AKIDDUMMY", "aws_secret_access_key": "dummy"}
        return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)

    client = scripted.connect("wrap", "bedrock", bedrock)
    client.invoke_model(modelId="amazon.titan-embed-text-v2:0", body=b"{}")["body"].read()
    output = {"s3OutputDataConfig": {"s3Uri": "s3://bucket"}}
    client.start_async_invoke(modelId="amazon.nova-reel", modelInput={}, outputDataConfig=output)
    client.list_async_invokes()
    client.close()
    totals = scripted.summary().totals
    assert (totals.calls, totals.unreported, totals.unmetered) == (2, 1, 1)


def test_a_deployment_of_embeddings_is_priced_without_a_warning(scripted, records, caplog):
    def azure(url):
        return openai.AzureOpenAI(azure_endpoint=url, api_key="dummy", api_version="preview")

    scripted.replies = {"POST /openai/deployments/search/embeddings": EMBEDDED}
    with scripted.connect("wrap", "azure", azure) as client:
        client.embeddings.create(model="search", input="Hi")
    assert (records[0].model, records[0].cost, caplog.text) == ("search", Decimal("0.02"), "")


@WAYS
def test_a_stated_cost_counts_though_no_usage_comes(scripted, way):
    scripted.headers = {"x-litellm-response-cost": "0.04"}
    scripted.replies = {"POST /chat/completions": {"model": "gpt-4o", "choices": []}}
    ask = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
    with scripted.connect(way, "openai", sdk, budgets={"day_usd": 0.07}) as client:
        client.images.generate(model="gpt-image-1", prompt="A cat")
        client.chat.completions.create(**ask)
        with pytest.raises((keepwarm.BudgetExceeded, openai.APIStatusError), match=r"\$0.08 of"):
            client.chat.completions.create(**ask)
    totals = scripted.summary().totals
    assert (totals.cost, totals.saved, totals.uncompared) == (Decimal("0.08"), None, 2)
    assert (totals.unreported, totals.unmetered) == (0, 0)
