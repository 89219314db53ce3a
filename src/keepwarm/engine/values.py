"""`Incoming`, a request as it arrives, and `Parsed`, the same request once it has been read.

The later stages are `Planned`, in `edits.py`, and `Answered`, in `answering.py`.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from keepwarm.accounting.record import Flag
from keepwarm.cache.conversations import Conversation, Thread
from keepwarm.cache.fingerprints import Sent
from keepwarm.cache.layout import Layout
from keepwarm.engine.hinting import Hints
from keepwarm.formats.base import Dialect
from keepwarm.formats.document import Document
from keepwarm.providers.rules import Endpoint, Rules


class Relayed(NamedTuple):
    """A call's next stop is a keepwarm proxy."""

    url: str  # the provider's, as far as is known
    edits: bool  # the program has settings of its own for edits, so they are not left to the proxy
    side: str = Flag.RELAYED  # keeps what is learned and held here apart from the proxy's


class Incoming(NamedTuple):
    """The arguments of `Engine.prepare`."""

    url: str
    headers: Mapping[str, str]
    body: bytes
    hints: Hints
    account: str | None = None
    relayed: Relayed | None = None


class Parsed(Struct, frozen=True, kw_only=True):
    """The request as the caller wrote it: where it goes, whose it is, and what it follows."""

    id: str  # of its record
    at: float
    kind: Literal["call", "ping", "warm"] = "call"
    url: str
    headers: dict[str, str]  # less the hints, unless they are for a keepwarm proxy
    body: bytes
    document: Document | None  # None if the body is not JSON
    prompt: Layout | None = None  # None if it could not be read
    output_limit: int | None  # the most tokens that its reply can have, if it says

    dialect: Dialect
    endpoint: Endpoint
    model: str
    rules: Rules
    editable: bool
    relayed: Relayed | None
    flags: tuple[Flag, ...]

    account: int
    owner: int  # its account and tenant: two tenants' chats may begin with the same words
    subscription: bool  # a person's plan pays for it; worked out only for keep-alive
    hints: Hints
    trace: object

    conversation: Conversation
    found_at: int | None = None  # the end of an earlier request, by which that was found
    before: Sent | None = None  # the conversation's last request
    rewritten: bool = False  # this one follows it without extending it
    stored: int | None = None  # names the part of the prompt that the provider keeps, if any
    in_thread: bool = False  # it creates or continues a message thread
    thread: Thread | None = None  # None if that thread's beginning was not seen

    @property
    def layout(self) -> Layout:
        """The prompt, for the steps that only a request which was read goes through."""
        assert self.prompt is not None
        return self.prompt

    @property
    def projects(self) -> bool:
        """In shadow or a rollout. It is then planned for the cache as it would be, were all on."""
        return self.endpoint.rollout < 1 and self.editable

    @property
    def left_to_proxy(self) -> bool:
        """Do not edit its prompt: a keepwarm proxy will."""
        return self.relayed is not None and not self.relayed.edits

    @property
    def is_ours_to_edit(self) -> bool:
        return self.editable and not self.left_to_proxy

    @property
    def stateful(self) -> bool:
        return self.stored is not None

    def prompt_name(self, end: int = -1) -> int:
        """A name for the prompt up to block `end`, which is the same for every model."""
        blocks, name = self.layout.blocks, self.stored or self.account
        for run in self.layout.request.runs[1:]:
            name ^= blocks[run.start - 1].chain
        return name ^ blocks[end].chain
