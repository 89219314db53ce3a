"""The providers' wire formats. Each is a subclass of `Dialect`, listed in `DIALECTS`.

Each format has a folder, whose `__init__.py` has all that a call needs. Its `conversation.py` is
loaded only for a `keepwarm.Conversation`. The files beside the folders serve all formats. A format
that is only metered can be one file, with a name and the four abstract methods.
"""

from functools import lru_cache
from urllib.parse import urlsplit

from keepwarm.formats.anthropic import Anthropic
from keepwarm.formats.base import Dialect
from keepwarm.formats.batches import batch_route
from keepwarm.formats.converse import Converse
from keepwarm.formats.document import Json
from keepwarm.formats.gemini import Gemini
from keepwarm.formats.gemini.interactions import Interactions
from keepwarm.formats.openai_chat import OpenAIChat
from keepwarm.formats.openai_responses import OpenAIResponses
from keepwarm.formats.other import OTHER
from keepwarm.providers.names import identify

# A body with no URL is taken for the first of these that recognises it.
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (
        Gemini(),
        OpenAIResponses(),
        Converse(),
        Anthropic(),
        OpenAIChat(),
        Interactions(),
    )
}
# A request has one of the first. A prefix alone, as `warm` takes it, has one of the second.
TURNS_FIELDS = frozenset(dialect.turns_field for dialect in DIALECTS.values())
OPENING_FIELDS = frozenset(["system", "tools", "toolConfig", "instructions", "systemInstruction"])


@lru_cache(256)
def dialect_for(path: str) -> Dialect | None:
    """The path alone decides, so that an unknown host is still metered."""
    return next((dialect for dialect in DIALECTS.values() if dialect.serves(path)), None)


def stored_at(path: str) -> tuple[Dialect, str] | None:
    """The format and the id of the stored reply that a path names."""
    found = ((dialect, dialect.stored_in(path)) for dialect in DIALECTS.values())
    return next(((dialect, name) for dialect, name in found if name), None)


def is_watched(method: str, url: str) -> bool:
    """Whether the engine should see a request and its reply, though it has no prompt to read."""
    path = urlsplit(url).path.rstrip("/")
    if method == "POST" and OTHER.serves(path):
        return True
    return method in ("GET", "POST") and (stored_at(path) or batch_route(path)) is not None


def infer_dialect(request: Json) -> str:
    """For a body with no URL: by its fields, else by its model. Raises ValueError."""
    found = next((dialect for dialect in DIALECTS.values() if dialect.recognises(request)), None)
    turns = request.get("messages", [] if request.keys() & OPENING_FIELDS else None)
    if not isinstance(turns, list) and (found is None or found.turns_field == "messages"):
        raise ValueError('is not a request: it has no list of "messages"')
    if found:
        return found.name
    model = str(request.get("model"))
    return "anthropic" if "/" not in model and identify(model).family == "claude" else "openai-chat"


def model_named(request: Json) -> str | None:
    """The model in a body, or in an SDK's arguments."""
    name = request.get("model") or request.get("modelId")
    return name if isinstance(name, str) else None
