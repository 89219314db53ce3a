"""A call is three values, in order: parsed, planned and answered. `call.py` shows each made."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from keepwarm.accounting.record import Flag
from keepwarm.cache.conversations import Conversation, Thread
from keepwarm.cache.layout import Layout, Marking
from keepwarm.engine.hinting import Hints
from keepwarm.engine.stabilize.drift import Seen
from keepwarm.engine.stabilize.partings import Studied
from keepwarm.engine.stabilize.repairs import Note, PastNote, Recipe, Repair
from keepwarm.engine.trust import Edits
from keepwarm.formats.base import Dialect
from keepwarm.formats.document import Document
from keepwarm.formats.reply import Reply
from keepwarm.misses.case import Earlier
from keepwarm.misses.recent import SentRequest
from keepwarm.planning.decisions import Decision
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
    before: SentRequest | None = None  # the conversation's last request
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
    def stateful(self) -> bool:
        return self.stored is not None


class Planned(Struct, frozen=True, kw_only=True):
    """The request to send, and how it differs from the caller's."""

    parsed: Parsed
    document: Document | None
    headers: Mapping[str, str] = {}  # to add
    prompt: Layout | None  # with its repairs, less markers of ours and the note; None if unread
    flags: tuple[Flag, ...] = ()
    decision: Decision | None = None  # what it should read and write, in every world

    ours: Marking | None = None  # None where the marking is left to the caller
    replaced: Marking | None = None  # the caller's, once it has been taken out
    replaces: bool = False  # it is to be taken out, once the repairs are made
    key: str | None = None  # that routes it
    stable: int | None = None  # the block that ends the text which is known to be shared
    cut_ends: tuple[int, ...] = ()  # blocks that end at a cut of `split`, the last first
    repairs: tuple[Repair, ...] = ()
    note: Note | None = None  # the lines that `stabilize` moved
    past_notes: tuple[PastNote, ...] = ()  # those that signed history has to keep

    edits: Edits = frozenset()  # those that can be taken back, by kind
    paused: Edits = frozenset()  # the kinds that are switched off
    rejected: Edits = frozenset()  # on a second try: what the first had
    recipe: Recipe | None = None  # the edits as places, for a retry that has to repeat them
    form: Recipe | None = None  # the edits that its thinking is signed over, and no others
    projected_form: Recipe | None = None  # in shadow: the form that it would have had
    tried: frozenset[int] = frozenset()  # the forms that were rejected before this try

    # What `stabilize` learns, once the provider has accepted the request.
    seen: Seen | None = None
    studied: Studied | None = None

    @property
    def layout(self) -> Layout:
        """The prompt, for the steps that only a request which was read goes through."""
        assert self.prompt is not None
        return self.prompt

    @property
    def json(self) -> Document:
        """The document, for those same steps."""
        assert self.document is not None
        return self.document

    @property
    def marking(self) -> Marking:
        return self.ours or self.layout.theirs

    @property
    def staying(self) -> Marking:
        """What will be left of the caller's marking."""
        return Marking() if self.replaces else self.layout.theirs


class Compared(Struct, frozen=True):
    """What was true when a successful reply began."""

    sent: SentRequest  # this request, as later ones will be compared with it
    sibling: SentRequest | None  # on a first turn, the application's last request
    raced: int  # the deepest entry that another call wrote while this one waited, or -1
    earlier: Earlier


class Answered(Struct, frozen=True, kw_only=True):
    """How the call ended."""

    planned: Planned
    seconds: float
    status: int | None  # None if no reply began
    headers: Mapping[str, str]
    unsent: bool
    compared: Compared | None  # None unless it is a call of the program's, and was accepted
    reply: Reply | None  # None unless the status was a success
    streamed: bool
    size: int  # of the reply
