"""A call is three values, in order: parsed, planned and answered. `call.py` shows each made."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from keepwarm.accounting.record import Flag
from keepwarm.cache.conversations import Conversation, Thread
from keepwarm.cache.fingerprints import Sections, Sent
from keepwarm.cache.layout import Layout, Marking
from keepwarm.engine.edits import OPENING, Applied, Edit, Form, Note, Repair, Route, Stored, Unmark
from keepwarm.engine.hinting import Hints
from keepwarm.engine.stabilize.drift import Watched
from keepwarm.engine.stabilize.outlines import Outlined
from keepwarm.engine.trust import EditKinds
from keepwarm.formats.base import MARKED, Dialect
from keepwarm.formats.document import Document
from keepwarm.formats.reply import Reply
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


class Planned(Struct, frozen=True, kw_only=True):
    """The request to send, and the list of edits that made it from the caller's."""

    parsed: Parsed
    applied: tuple[Applied, ...] = ()
    document: Document | None
    headers: Mapping[str, str] = {}  # to add
    prompt: Layout | None  # as edited, less markers of ours and the note; None if unread
    note: Note | None = None  # the lines that `stabilize` moved to the end
    stable: int | None = None  # the block in which the `stable_prefix` hint ends
    flags: tuple[Flag, ...] = ()

    decision: Decision | None = None  # what it should read and write, in every world
    ours: Marking | None = None  # None where the marking is left to the caller

    paused: EditKinds = frozenset()  # those that are switched off
    rejected: EditKinds = frozenset()  # on a second try: those that the first had
    form: Form | None = None  # what its thinking is signed over
    projected_form: Form | None = None  # in shadow: the form that it would have had
    tried: frozenset[int] = frozenset()  # the forms that were rejected before this try

    # What `stabilize` learns, once the provider has accepted the request.
    watched: Watched | None = None
    outlined: Outlined | None = None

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

    def text(self, index: int) -> str:
        """Of one block of the prompt. Empty, if that is not text."""
        value = self.parsed.dialect.part(self.layout.request, index).value
        return value if isinstance(value, str) else ""

    # What follows from the list

    @property
    def edits(self) -> list[Edit]:
        return [each.edit for each in self.applied]

    def is_fixed(self, edit: Edit) -> bool:
        """Whether the edit can be neither taken back nor switched off."""
        return edit.is_visible if self.form else edit.is_permanent(self.parsed.rules)

    @property
    def kinds(self) -> EditKinds:
        """Of the edits that can be taken back."""
        optional = (each for each in self.applied if each.kinds and not self.is_fixed(each.edit))
        return frozenset(kind for each in optional for kind in each.kinds)

    @property
    def repairs(self) -> tuple[Repair, ...]:
        return tuple(repair for each in self.applied for repair in each.repairs)

    @property
    def repeated(self) -> tuple[Stored, ...]:
        """What a retry has to repeat. A signed form is left out, as the retry finds that itself."""
        edits = (edit for edit in self.edits if not (self.form and edit.is_visible))
        return tuple(edit for edit in edits if isinstance(edit, Stored))

    @property
    def key(self) -> str | None:
        """The routing key that keepwarm added."""
        added = (each.edit for each in self.applied if each.kinds)
        return next((edit.key for edit in added if isinstance(edit, Route)), None)

    @property
    def replaced(self) -> Marking | None:
        """The caller's marking, if it was taken out."""
        return next((e.before.theirs for e in self.applied if isinstance(e.edit, Unmark)), None)

    @property
    def shared_end(self) -> int | None:
        """The block that ends the text which is known to be shared."""
        system, has_moved = self.layout.system, any(OPENING in e.kinds for e in self.applied)
        if self.stable is None and has_moved and self.parsed.rules.control in MARKED:
            return system[-2] if len(system) > 1 else None
        return self.stable


class Compared(Struct, frozen=True):
    """What was true when a successful reply began."""

    sent: Sent  # this request, as later ones will be compared with it
    sections: Sections  # its tools and system text, if they are new
    clues: list[int]  # by which later ones will find it
    sibling: Sent | None  # on a first turn, the application's last request
    in_session: Sent | None  # and its last in the session that the caller named
    raced: int  # the deepest entry that another call wrote while this one waited, or -1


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
