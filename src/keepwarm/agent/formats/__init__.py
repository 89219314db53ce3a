"""One file for each dialect's requests and replies. No other part knows a vendor's names."""

from collections.abc import Mapping
from typing import Any

import msgspec

from keepwarm.agent.formats.anthropic import Anthropic
from keepwarm.agent.formats.base import Format
from keepwarm.agent.formats.chat import Chat
from keepwarm.agent.formats.converse import Converse
from keepwarm.agent.formats.gemini import Gemini
from keepwarm.agent.formats.responses import Responses
from keepwarm.agent.tools import CALL, SEARCH, ConversationError, Tool, plain

FORMATS: dict[str, type[Format]] = {
    kind.name: kind for kind in (Anthropic, Chat, Converse, Gemini, Responses)
}


def read_tool(given: Mapping[str, Any]) -> Tool:
    fields = plain(given)
    try:
        tool = next(filter(None, (kind.read_tool(fields) for kind in FORMATS.values())), None)
        if tool is None:  # the provider's own, such as web search
            tool = Tool(fields.get("name") or fields["type"], extras=fields)
        tool = msgspec.convert(plain(tool), Tool)
    except (AttributeError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise ConversationError(
            f"A tool needs a name and a JSON schema, in a provider's shape: {given!r:.120}"
        ) from error
    if tool.name in (SEARCH.name, CALL.name):
        raise ConversationError(f"The tool name {tool.name!r} is reserved; choose another.")
    return tool
