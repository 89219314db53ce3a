"""A call is three values, in order: parsed, planned and answered. `call.py` shows each made."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from keepwarm.accounting.record import Flag
from keepwarm.engine.hinting import Hints
from keepwarm.engine.lineage import Conversation
from keepwarm.engine.stabilize.drift import Seen
from keepwarm.engine.stabilize.repairs import Note, PastNote, Repair, Studied
from keepwarm.engine.trust import Edits
from keepwarm.formats.base import Dialect
from keepwarm.formats.document import Document
from keepwarm.formats.reply import Reply
from keepwarm.misses.case import Earlier
from keepwarm.misses.recent import SentRequest
from keepwarm.planning.assessment import Assessment
from keepwarm.planning.entries import Entry
from keepwarm.planning.forecast import Forecast
from keepwarm.planning.layout import Layout, Mark
from keepwarm.planning.lesson import Recipe, Thread
from keepwarm.planning.plan import Plan, Situation
from keepwarm.planning.reuse import ReusablePlan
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


class View(Struct, frozen=True):
    """One version of a prompt, beside what the provider's cache is believed to hold of it."""

    layout: Layout
    theirs: list[Mark]  # the caller's markers
    their_plan: Plan  # what the caller's other options amount to
    written: dict[int, Entry]  # by block index
    held: dict[int, Entry]  # those of them that are live


class Parsed(Struct, frozen=True, kw_only=True):
    """The request as the caller wrote it: where it goes, whose it is, and what it follows."""

    id: str  # of its record
    at: float
    kind: Literal["call", "ping", "warm"] = "call"
    url: str
    headers: dict[str, str]  # less the hints, unless they are for a keepwarm proxy
    body: bytes
    document: Document | None  # None if the body is not JSON
    view: View | None = None  # None if the prompt could not be read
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
    def projects(self) -> bool:
        """In shadow or a rollout. Its views are then of the cache as it would be, were all on."""
        return self.endpoint.rollout < 1 and self.editable

    @property
    def left_to_proxy(self) -> bool:
        """Do not edit its prompt: a keepwarm proxy will."""
        return self.relayed is not None and not self.relayed.edits

    @property
    def stateful(self) -> bool:
        return self.stored is not None


class Unpinged(Struct, frozen=True):
    """How a call would have gone with `keep_alive` off. Costs are in tokens of plain input."""

    toolset: int  # whose balance it is booked to
    holds: list[tuple[int, int]]
    paid: bool
    cost: float
    saved: float  # by the call as it is planned
    relies_on_pings: bool  # its history would have had a longer lifetime


class Planned(Struct, frozen=True, kw_only=True):
    """The request to send, how it differs from the caller's, and what it should read and write."""

    parsed: Parsed
    document: Document | None
    headers: Mapping[str, str] = {}  # to add
    prompt: View | None  # with its repairs, less markers of ours and the note; None if unread
    flags: tuple[Flag, ...] = ()

    plan: Plan | None = None  # None where the markers are left to the caller
    replaces: bool = False  # the caller's markers are to be taken out, once the repairs are made
    replaced: View | None = None  # `prompt` as it was before the caller's markers were taken out
    key: str | None = None  # that routes it
    stable: int | None = None  # the block that ends the text which is known to be shared
    cut_ends: tuple[int, ...] = ()  # blocks that end at a cut of `split`, the last first
    repairs: tuple[Repair, ...] = ()
    note: Note | None = None  # the lines that `stabilize` moved
    past_notes: tuple[PastNote, ...] = ()  # those that signed history has to keep

    edits: Edits = frozenset()  # by kind, so that each can be switched off
    paused: Edits = frozenset()  # the kinds that are off
    plain: "Planned | None" = None  # what to send instead if the edits are rejected
    rejected: Edits = frozenset()  # on that second try: what the first had
    first_try: "Planned | None" = None  # and that first try, where a projection counted on it
    form: Recipe | None = None  # the edits that its thinking is signed over, and no others
    tried: frozenset[int] = frozenset()  # the forms that were rejected before this try
    recipe: Recipe | None = None  # the edits again, for a retry that has to repeat them

    expected: Forecast | None = None
    expected_without_us: Forecast | None = None  # of the caller's prompt, had all been left alone
    held_without_us: dict[int, Entry] = {}
    if_on: "Planned | None" = None  # where it `projects`: the plan with keepwarm on for all
    shared: int = -1  # the block that ends the longest prefix sent before
    shared_at: float | None = None

    # To learn from, once the provider has accepted it.
    seen: Seen | None = None
    studied: Studied | None = None
    assessment: Assessment | None = None
    unassessed: Situation | None = None  # where the last turn's plan was reused
    reusable: ReusablePlan | None = None
    unpinged: Unpinged | None = None

    @property
    def view(self) -> View:
        """`prompt`, for the steps that only a request which was read goes through."""
        assert self.prompt is not None
        return self.prompt

    @property
    def staying(self) -> list[Mark]:
        """The caller's markers that will use up slots."""
        return [] if self.replaces else self.view.theirs

    @property
    def json(self) -> Document:
        """`document`, likewise."""
        assert self.document is not None
        return self.document


class Accepted(Struct, frozen=True):
    """What was true when a successful reply began."""

    if_on: Planned | None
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
    accepted: Accepted | None
    reply: Reply | None  # None unless the status was a success
    streamed: bool
    size: int  # of the reply
