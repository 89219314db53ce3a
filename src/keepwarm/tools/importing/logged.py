"""One model call, as an agent's log tells of it."""

from msgspec import Struct

from keepwarm.accounting.miss import Cause
from keepwarm.formats.reply import Usage
from keepwarm.misses.causes import Sign
from keepwarm.providers.rules import DialectName

SUMMARY = ":summary"  # ends the id of a sub-agent's last call, when only its parent logged it


class Logged(Struct, array_like=True):
    id: str
    agent: str  # the program
    profile: str
    dialect: DialectName
    model: str
    at: float  # when the request was sent, as nearly as the log shows
    session: str
    thread: str  # the session's own, or one sub-agent's
    usage: Usage
    other_models: dict[str, Usage] = {}  # inner turns that another model ran, such as an advisor
    service_tier: str | None = None
    region: str | None = None
    fees: dict[str, int] = {}
    unbilled: bool = False  # a refusal before any output
    sub_agent: bool = False
    reasoned: bool = False
    final: bool = True  # false: the output was counted before the reply ended
    retried_at: float = 0.0  # when its last failed attempt ended
    # Some relays give every reply one id. This tells such calls apart, and is the same in a copy.
    own_id: str | None = None
    # With server tools `usage` is a sum: these are its parts, or () if the log has none.
    turns: tuple[Usage, ...] | None = None
    signs: frozenset[Sign] = frozenset()  # of what happened since the call before
    settings: dict[Sign, object] = {}  # by the sign that a change in one would be
    branch: str | None = None  # the `name` of the call that a rewind went back to
    providers_reason: tuple[Cause, str] | None = None  # for a miss, with its place

    @property
    def name(self) -> str:
        """Tells it from the other calls of its log."""
        return self.own_id or self.id

    @property
    def inputs(self) -> tuple[int, int, int]:
        return self.usage.uncached, self.usage.cache_read, self.usage.cache_write

    @property
    def sent_at(self) -> float:
        return max(self.at, self.retried_at)

    @property
    def first_turn(self) -> Usage:
        return self.turns[0] if self.turns else self.usage

    @property
    def last_turn(self) -> Usage | None:
        if self.turns is None:
            return self.usage
        return self.turns[-1] if self.turns else None

    def differs_from(self, other: "Logged") -> bool:
        """Whether their counts show two prompts. Some relays report none until a reply ends."""
        one, two = self.first_turn, other.first_turn
        same = (one.total_input, one.cache_read) == (two.total_input, two.cache_read)
        return bool(one.total_input and two.total_input) and not same

    def update(self, other: "Logged") -> None:
        """Take what another mention of this call adds."""
        self.reasoned |= other.reasoned
        self.providers_reason = self.providers_reason or other.providers_reason
        if (other.usage.output, other.final) < (self.usage.output, self.final):
            return
        self.usage, self.final, self.turns = other.usage, other.final, other.turns
        self.other_models = other.other_models or self.other_models
        if other.model:  # it is no summary; after a fallback, it names another model
            self.model, self.other_models = other.model, other.other_models
            self.fees, self.unbilled = other.fees, other.unbilled
            self.region = other.region or self.region
            self.service_tier = other.service_tier or self.service_tier
