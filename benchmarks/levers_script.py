"""The conversation that `benchmarks.levers` plays: recorded calls, and a prompt padded to size."""

import json
import tomllib
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from tests.support.data import workload

CALLS, BYTES_PER_TOKEN = 100, 4
INSTRUCTIONS, TOOLS, MEMORY, CONTEXT, SUMMARY = 4200, 6800, 2100, 800, 500  # tokens
# A chat's last reply is in no request, so the recording lacks it.
LAST_REPLY = {"content": "Thank you for contacting us. Goodbye."}


class Step(NamedTuple):
    """One recorded call."""

    said: str | None  # None: the call follows a tool's result
    text: str
    tool: str | None
    arguments: dict
    result: str


class Script(NamedTuple):
    instructions: str
    context: str
    tools: list[dict]
    memory: list[str]
    steps: list[Step]


def tokens(value):
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return len(value.encode()) / BYTES_PER_TOKEN


def cut(text, size):
    return text.encode()[: size * BYTES_PER_TOKEN].decode(errors="ignore")


def within(items, room):
    """The leading items that fit."""
    kept = []
    for item in items:
        if (room := room - tokens(item)) < 0:
            break
        kept.append(item)
    return kept


@cache
def load(stretch=0):
    """The first 100 calls, or as many from the first chat to open in a later hundred."""
    rows = workload("tau-airline")[stretch * CALLS :]
    rows = list(dropwhile(lambda row: len(row["request"]["messages"]) > 2, rows))
    padding = tomllib.loads(Path(__file__).with_name("levers_padding.toml").read_text("utf-8"))
    first = rows[0]["request"]
    real = [tool["function"] for tool in first["tools"]]
    tools = [_tool(f["name"], f["description"], f["parameters"]) for f in real]
    tools += (_invented(name, *lines) for name, lines in padding["tools"].items())
    return Script(
        cut(first["messages"][0]["content"] + padding["instructions"], INSTRUCTIONS),
        cut(padding["context"], CONTEXT),
        sorted(within(tools, TOOLS), key=lambda tool: tool["name"]),
        within(padding["memory"].splitlines(), MEMORY),
        [_step(rows[index], rows[index + 1]) for index in range(CALLS)],
    )


def _tool(name, description, schema):
    return {"name": name, "description": description, "input_schema": schema}


def _invented(name, description, *parameters):
    fields = {
        key: {"type": "string", "description": text}
        for key, text in (parameter.split(": ", 1) for parameter in parameters)
    }
    return _tool(name, description, {"type": "object", "properties": fields, "required": [*fields]})


def _step(row, following):
    messages = row["request"]["messages"]
    said = messages[-1]["content"] if messages[-1]["role"] == "user" else None
    reply, after = LAST_REPLY, None
    if following["session"] == row["session"]:
        reply, after = following["request"]["messages"][len(messages) :]
    if not reply.get("tool_calls"):
        return Step(said, reply["content"], None, {}, "")
    (call,) = (made["function"] for made in reply["tool_calls"])
    arguments = json.loads(call["arguments"])
    return Step(said, reply["content"] or "", call["name"], arguments, after["content"])
