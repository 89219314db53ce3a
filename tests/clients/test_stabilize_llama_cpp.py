"""A clock at the head of the system prompt, against a real prefix cache."""

import secrets

import openai
import pytest

import keepwarm
from tests.clients.test_llama_cpp import OPTIONS, chat, records, responses, turns  # noqa: F401
from tests.support.llama import need_llama, system_prompt


@pytest.mark.parametrize("ask", [chat, responses])
@pytest.mark.parametrize("stabilize", [False, True])
def test_a_clock_costs_the_cache_unless_it_is_moved(records, stabilize, ask):  # noqa: F811
    url, rules = need_llama(), system_prompt(secrets.token_hex(4))
    providers = {"local": {"base_url": url, "profile": "llama.cpp"}}
    settings = keepwarm.Settings(stabilize=stabilize, providers=providers)
    with openai.OpenAI(base_url=f"{url}/v1", **OPTIONS) as bare:
        client = keepwarm.wrap(bare, settings=settings)
        _, *later = [
            ask(client, f"Current time: {n + 10}:15:00\n{rules}", messages, stream=False)
            for n, messages in enumerate(turns())
        ]
    if stabilize:
        assert all(usage.hit_rate > 0.6 for usage in later)
        assert all(record.miss is None for record in records[1:])
    else:
        assert all(usage.hit_rate < 0.25 for usage in later)
        causes = {(record.miss.cause, record.miss.kind) for record in records[1:]}
        assert causes == {("system_changed", "clock")}
