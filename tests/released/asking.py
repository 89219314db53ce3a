"""What is asked of the stored files. The release and today's code both run this, unchanged."""

import csv
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import keepwarm
from tests.support.calls import (
    ANTHROPIC,
    KEY,
    answer,
    assistant,
    claude,
    markers,
    prepare,
    text,
    user,
)

BEGAN = (
    1_790_845_200  # 2026-10-01 09:00 UTC. Nothing here reads the real clock, so nothing expires.
)
NOW = BEGAN + 8 * 3600
PAUSE = 900  # between a slow conversation's turns, which teaches that an hour's lifetime pays
MODELS = {
    "anthropic": "claude-sonnet-4-6",
    "converse": "us.anthropic.claude-sonnet-4-6",
    "openai-chat": "gpt-4o",
    "openai-responses": "gpt-5",
    "gemini": "gemini-2.5-pro",
}


def turn(application, name, number):
    messages = [user(f"I am {name}.")]
    for each in range(number):
        messages += assistant(text(200, f"{name} {each}")), user("Go on.")
    return claude(*messages, system=text(3000, application))


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "keepwarm", *arguments], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def reports():
    found = {
        by: json.loads(command("report", "--json", "--by", by))
        for by in ("day", "model", "tenant", "session")
    }
    return found | {"csv": list(csv.DictReader(command("report", "--csv").splitlines()))}


def tables(ledger):
    with closing(sqlite3.connect(ledger)) as database:
        database.row_factory = sqlite3.Row
        names = ("keepwarm_calls", "keepwarm_writes", "keepwarm_reads")
        return {
            name: [dict(row) for row in database.execute(f"SELECT * FROM {name} ORDER BY 1, 2")]
            for name in names
        }


def next_turn(engine, application, name, number, tenant=None):
    """The conversation that a call is found to continue, and the lifetimes that it asks for."""
    with keepwarm.hints(tenant=tenant):
        call = prepare(engine, turn(application, name, number))
    lifetimes = sorted({ttl or "5m" for ttl in markers(call.body).values()})
    return {"conversation": answer(call).conversation, "lifetimes": lifetimes}


def as_read(body):
    """A request to Claude as the model reads it: every text in its block, and no marker."""

    def blocks(content):
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [{key: each[key] for key in each if key != "cache_control"} for each in listed]

    request = json.loads(body)
    return {
        "tools": blocks(request.get("tools", [])),
        "system": blocks(request["system"]),
        "messages": [[each["role"], blocks(each["content"])] for each in request["messages"]],
        "thinking": request.get("thinking"),
    }


def batch_read(engine, name, results):
    """The tenant of each call that reading a batch's results counts."""
    tenants = []
    engine.subscribe(lambda e: e.type == "token_usage" and tenants.append(e.record.tenant))
    answer(engine.prepare(f"{ANTHROPIC}/batches/{name}/results", KEY, b""), results.encode())
    return tenants


def prompt():
    tool = {"description": "Find flights.", "input_schema": {"type": "object"}}
    made = keepwarm.Prompt([{"name": "find", **tool}], on_demand=[{"name": "flights", **tool}])
    made.add("rules", "Follow the airline's rules.")
    made.add("todo", "Book the flight.", volatile=True)
    return made


def resumed(path):
    """What a saved conversation holds, and its request once its open tool call is answered."""
    chat = keepwarm.Conversation.load(path, prompt(), clock=lambda: NOW)
    [call] = chat.tool_calls
    chat.add_result(call, {"flights": []})
    return {
        "call": [call.id, call.name, call.arguments],
        "total_input": chat.total_input,
        "compactions": chat.compactions,
        "offered_tools": list(chat.offered_tools),
        "request": json.dumps(chat.request()),
    }
