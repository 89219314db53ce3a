"""One file per wire format."""

from keepwarm.dialects.anthropic import Anthropic
from keepwarm.dialects.base import Dialect
from keepwarm.dialects.converse import Converse
from keepwarm.dialects.gemini import Gemini
from keepwarm.dialects.openai_chat import OpenAIChat
from keepwarm.dialects.openai_responses import OpenAIResponses

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (Anthropic(), OpenAIChat(), OpenAIResponses(), Converse(), Gemini())
}


def dialect_for(path: str) -> Dialect | None:
    """The path alone decides, so that an unknown host is still metered."""
    return next((dialect for dialect in DIALECTS.values() if dialect.serves(path)), None)
