"""A sliding window, against a real prefix cache."""

import secrets

import openai

import keepwarm
from tests.clients.test_llama_cpp import OPTIONS, chat
from tests.support.llama import need_llama, system_prompt


def evaluated(url, defer_trims):
    """The prompt tokens that the server had to evaluate, once the window had begun to slide."""
    providers = {"local": {"base_url": url, "profile": "llama.cpp"}}
    settings = keepwarm.Settings(defer_trims=defer_trims, providers=providers)
    name, history, tokens = secrets.token_hex(4), [], []
    with openai.OpenAI(base_url=f"{url}/v1", **OPTIONS) as bare:
        client = keepwarm.wrap(bare, settings=settings)
        for turn in range(8):
            history.append({"role": "user", "content": f"Item {turn}: is it in stock, {name}?"})
            tokens.append(chat(client, system_prompt(name), history[-9:], stream=False).uncached)
            history.append({"role": "assistant", "content": f"Yes, item {turn} is on the shelf."})
    return sum(tokens[5:])


def test_fewer_prompt_tokens_are_evaluated():
    url = need_llama()
    deferred, trimmed = evaluated(url, True), evaluated(url, False)
    assert deferred < trimmed / 2
