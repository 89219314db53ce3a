"""A program whose wrapped client is made at import, as gunicorn's `--preload` has it."""

import tests.support.quick_start  # noqa: F401  # isort: skip

import json
import os

import anthropic
import pytest

import keepwarm
from tests.support.upkeep import insist

insist(pytest.MonkeyPatch(), pings=2)
client = keepwarm.wrap(anthropic.Anthropic(base_url=os.environ["UPSTREAM"], api_key="dummy"))
# So that the fork finds no connection of the SDK's to share.
client = client.with_options(default_headers={"connection": "close"})


def ask(topic, turns):
    messages = [{"role": "user", "content": topic}]
    for _ in range(turns):
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "On."}]
    system = f"Follow the rules of the {topic}. " * 500
    client.messages.create(
        model="claude-sonnet-4-6", max_tokens=9, system=system, messages=messages
    )


def application(environ, start_response):
    ask("chat", int(environ["QUERY_STRING"]))
    start_response("200 OK", [])
    return [json.dumps(os.getpid()).encode()]


# Slow imports come first, since this program's entries last only seconds.
ask("opening", 0)
keepwarm.flush(60)
ask("parent", 0)
