"""The public workloads as timed traffic."""

import json

from keepwarm.simulator.prompt import listed
from keepwarm.simulator.translate import from_chat
from tests.support.data import workload

__all__ = ["as_chat", "from_chat", "timeline"]

SESSION_GAP, REQUEST_GAP = 60, 15


def timeline(name):
    """(seconds from the start, session, Chat request), in time order."""
    due = {}
    rows = []
    for row in workload(name):
        session = row["session"]
        untimed = due.setdefault(session, SESSION_GAP * len(due))
        due[session] += REQUEST_GAP
        rows.append((untimed if row["at"] is None else row["at"], session, row["request"]))
    yield from sorted(rows, key=lambda row: row[0])


def as_chat(request):
    """A Messages or Converse request of text and tool calls as a Chat request, without markers."""
    tools = [
        _function(tool["name"], description=tool["description"], parameters=tool["input_schema"])
        for tool in request.get("tools", ())
    ]
    for spec in (tool["toolSpec"] for tool in request.get("toolConfig", {}).get("tools", ())):
        schema = spec["inputSchema"]["json"]
        tools.append(_function(spec["name"], description=spec["description"], parameters=schema))
    turns = [{"role": "system", "content": request.get("system")}, *request["messages"]]
    messages = [_message(turn["role"], part) for turn in turns for part in listed(turn["content"])]
    return {"tools": tools, "messages": messages}


def _function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def _message(role, part):
    """Each block becomes a message."""
    if "text" in part:
        return {"role": role, "content": part["text"]}
    part = part.get("toolUse") or part.get("toolResult") or part
    call_id = part.get("toolUseId") or part.get("tool_use_id") or part["id"]
    if "input" in part:
        call = {"id": call_id, **_function(part["name"], arguments=json.dumps(part["input"]))}
        return {"role": role, "tool_calls": [call]}
    result = "".join(piece["text"] for piece in listed(part["content"]))
    return {"role": "tool", "tool_call_id": call_id, "content": result}
