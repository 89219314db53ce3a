"""A program that gunicorn serves with gevent. See test_gevent.py."""

import tests.support.quick_start  # noqa: F401  # isort: skip

import os

if os.environ["START"] == "patches first":
    from gevent import monkey

    monkey.patch_all()

import anthropic

import keepwarm

client = keepwarm.wrap(anthropic.Anthropic(base_url=os.environ["UPSTREAM"], api_key="dummy"))
# So that the fork finds no connection of the SDK's to share.
client = client.with_options(default_headers={"connection": "close"})


def ask(session):
    with keepwarm.hints(session=session, tenant="acme"):
        turn = {"role": "user", "content": session}
        client.messages.create(model="claude-sonnet-4-6", max_tokens=9, messages=[turn])


def application(environ, start_response):
    ask(session := environ["QUERY_STRING"])
    calls = keepwarm.session_totals(session).calls
    start_response("200 OK", [])
    return [str(calls).encode()]


if os.environ["START"] != "wraps":
    ask("at import")
