import json
from itertools import islice

import pytest

from keepwarm.simulator import Simulator, VirtualClock
from tests.support.data import recorded
from tests.support.workloads import from_chat, timeline

MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize(
    ("name", "share"),
    [("tau-airline", 0.140), ("swe-bash", 0.139), ("repoagent", 1.24), ("aider", 1.12)],
)
def test_fixed_markers_cost_what_a_separate_model_of_the_provider_says(name, share):
    clock = VirtualClock()
    simulator, start = Simulator(clock, bytes_per_token=4), clock()
    for at, _, request in timeline(name):
        path, body = from_chat(request, "anthropic", "claude-sonnet-4-6")
        for blocks in (body.get("tools"), body.get("system"), body["messages"][-1]["content"]):
            if blocks:
                blocks[-1] |= MARK
        clock.set(start + at)
        assert simulator.respond(path, {}, json.dumps(body).encode()).status == 200
    assert simulator.total().share == pytest.approx(share, rel=0.03)


@pytest.mark.parametrize(
    ("dialect", "model"),
    [
        ("converse", "us.anthropic.claude-sonnet-4-6"),
        ("openai-chat", "gpt-4.1"),
        ("openai-responses", "gpt-5.6"),
        ("gemini", "gemini-2.5-flash"),
    ],
)
def test_a_translation_is_about_the_same_size_in_every_dialect(dialect, model):
    simulator = Simulator(bytes_per_token=4)

    def size(request, dialect, model):
        path, body = from_chat(request, dialect, model)
        return simulator.respond(path, {}, json.dumps(body).encode()).bill.total_input

    for _, _, request in islice(timeline("tau-airline"), 60):
        expected = size(request, "anthropic", "claude-sonnet-4-6")
        assert size(request, dialect, model) == pytest.approx(expected, rel=0.1)  # JSON differs


def test_what_real_providers_accepted_is_accepted():
    refused = []
    for exchange in recorded():
        body = json.dumps(exchange["request"]).encode()
        reply = Simulator().respond(exchange["url"], {}, body)
        url = exchange["url"]
        unmodelled = (
            reply.status == 404
            or "cachedContent" in exchange["request"]
            or ("/invoke" in url and "claude" not in url)
            # Stored prompts, and local servers with one model.
            or (
                url.endswith(("/responses", "1/chat/completions"))
                and not exchange["request"].get("model")
            )
        )
        if exchange["status"] == 200 and reply.status != 200 and not unmodelled:
            refused.append((exchange["id"], exchange["url"], reply.body))
    assert refused == []
