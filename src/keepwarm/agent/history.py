"""Starts a conversation from the messages that a program already has."""

from collections.abc import Mapping
from typing import Any

from keepwarm.agent import framing
from keepwarm.agent.context import Context
from keepwarm.agent.state import Said
from keepwarm.agent.tools import RESERVED, tool_in
from keepwarm.errors import ConversationError
from keepwarm.formats.base import take_markers
from keepwarm.formats.document import Json
from keepwarm.formats.turns import Exchange, Head, Input, Tool, ToolUse, plain
from keepwarm.formats.writer import Earlier, Writer, is_deferred


def adopt(context: Context, given: Any, now: float) -> None:
    """`given` is a list of messages, or the keyword arguments of a request that holds them."""
    state, writer = context.state, context.writer
    head, messages = _read(writer, given)
    thinks = any(each.thinks for each in messages)
    signed = thinks and writer.rules.binds_thinking
    if signed and not isinstance(given, Mapping):
        raise ConversationError(
            f"{writer.model} binds its thinking to the system prompt and tools that it saw. Give "
            "history= the whole request: a dict of the SDK's arguments, messages included."
        )
    state.opening = _not_in_prompt(context, head.system)
    ours = {tool.name for tool in (*context.prompt.tools, *context.prompt.on_demand)}
    state.tools = {t.name: t for t in head.tools + head.deferred if t.name not in ours | RESERVED}
    if messages and messages[-1].role == "user" and messages[-1].only_text:
        state.said.append(Said("", framing.inert(messages.pop().text)))
    if not messages:
        return
    kept = [m.message if signed or m.role == "assistant" else _inert(m.message) for m in messages]
    state.history, state.last_at = [Exchange(Input(), kept, thinks)], now
    state.last_text = next((m.text for m in reversed(messages) if m.role == "assistant"), "")
    state.interrupted, state.calls = messages[-1].role != "assistant", _unanswered(messages)
    if signed:
        _keep_head(context, head)
    else:
        state.head_is_open = True
        context.fold()
    for index, call in enumerate(state.calls):
        context.take(call, f"call-0-0-{index}", cut=False)


def _read(writer: Writer, given: Any) -> tuple[Head, list[Earlier]]:
    where = "The history"
    try:
        system, tools, items = list[str](), list[Json](), given
        if isinstance(given, Mapping):
            system, tools, items = writer.read_request(given)
        if not isinstance(items, list | tuple):
            raise TypeError("expected a list of messages, or a request that holds one")
        messages: list[Earlier] = []
        for index, item in enumerate(items):
            where = f"Item {index} of the history"
            earlier = writer.read_earlier(plain(item))
            take_markers(earlier.message)  # they would hold their slots for ever
            if earlier.role == "system" and not messages:
                system += earlier.texts
            else:
                messages.append(earlier)
    except (AttributeError, LookupError, TypeError) as error:
        raise ConversationError(
            f"{where} is not in the {writer.name} dialect ({error!r}). Pass what you give to that "
            "SDK, or give the conversation another dialect=."
        ) from error
    listed = [tool_in(tool) for tool in tools if not is_deferred(tool)]
    deferred = [tool_in(tool) for tool in tools if is_deferred(tool)]
    return Head([text for text in system if text], listed, deferred), messages


def _not_in_prompt(context: Context, system: list[str]) -> list[str]:
    """A program's system text is often a section of its `Prompt` too, and is then sent once."""
    sections = context.prompt.sections(volatile=False)
    known = {section.text.strip() for section in sections}
    stable = context.prompt.stable
    return [] if "".join(system) == stable else [t for t in system if t.strip() not in known]


def _keep_head(context: Context, head: Head) -> None:
    """Whatever the `Prompt` adds to it is then appended, like any later change."""
    state, system = context.state, "".join(head.system)
    sections = context.prompt.sections(volatile=False)
    state.head = head
    state.told.texts = {"section": {s.name: s.text for s in sections if s.text.strip() in system}}
    ours: dict[str, Tool] = {tool.definition(): tool for tool in context.prompt.tools}
    told = [*head.tools, *(tool for tool in head.deferred if tool.name in state.tools)]
    state.told.tools = {t.name: ours.get(t.definition(), t) for t in told if t.name not in RESERVED}


def _unanswered(messages: list[Earlier]) -> list[ToolUse]:
    """Of the last reply. Where calls have no ids, a result names its tool."""
    calls: list[ToolUse] = []
    replying = False
    for each in messages:
        if each.role == "assistant":
            calls = (calls if replying else []) + each.calls
        replying = each.role == "assistant"
        for answered in each.answers:
            if found := next((call for call in calls if answered in (call.id, call.name)), None):
                calls.remove(found)
    return calls


def _inert(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _inert(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_inert, value))
    return framing.inert(value) if isinstance(value, str) else value
