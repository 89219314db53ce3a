"""Finds a logged call's miss. The counts say how much was lost, and the log's events say why."""

from msgspec import Struct

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.misses.causes import Sign, first_row, shown
from keepwarm.misses.fixes import fix_for_agent
from keepwarm.providers.names import identify
from keepwarm.providers.rules import Control, Rules
from keepwarm.tools.importing.logged import Logged

_NEGLIGIBLE = 64  # tokens; replies are counted differently when they come back as history
_COLD = 3600  # seconds. No agent asks for a longer lifetime, so a change after that costs nothing
_TIMED = ("claude", "gpt", "o")  # the families whose makers state how long an entry lasts
# These change the prompt ahead of its messages, so they explain no loss that begins later.
_EARLY = {Sign.LOGIN, Sign.TIER, Sign.EFFORT, Sign.THINKING, Sign.VERSION}
_EARLY |= {Sign.RESUME, Sign.TOOLS, Sign.IMAGE}


class CachedPrefix(Struct, frozen=True):
    tokens: int
    seconds: int  # its lifetime
    used_at: float


class Left(Struct, frozen=True):
    """What a call leaves for the next one to read."""

    call: Logged
    entries: tuple[CachedPrefix, ...]  # the deepest of each lifetime, shortest prefix first
    opening: int  # the conversation's shortest prompt: no less than its tools and system text
    before_reasoning: int | None  # the tokens that stay once this turn's reasoning is dropped

    @property
    def tokens(self) -> int:
        return self.entries[-1].tokens if self.entries else 0


def left_by(call: Logged, before: Left | None, rules: Rules, *, caches: bool) -> Left:
    """`caches`: the endpoint is known to cache, whether or not it reports its writes."""
    usage, at = call.last_turn, call.sent_at
    if usage is None or not usage.total_input or call.unbilled:
        return (
            Left(call, before.entries, before.opening, None) if before else Left(call, (), 0, None)
        )
    earlier = before.entries if before else ()
    written = [each for each in rules.lifetimes[::-1] if usage.cache_write_by_ttl.get(each.name)]
    lasts = [entry.seconds for entry in earlier if entry.tokens >= usage.cache_read][:1]
    usual = earlier[-1].seconds if earlier else rules.lifetimes[0].seconds
    seconds = max(lasts + [each.seconds for each in written], default=usual)
    unreported = caches and not written and rules.control is not Control.MARKERS
    end = usage.total_input if unreported else usage.cache_read
    entries = [*(entry for entry in earlier if entry.tokens < end), CachedPrefix(end, seconds, at)]
    for lifetime in written:
        end += usage.cache_write_by_ttl[lifetime.name]
        entries.append(CachedPrefix(end, lifetime.seconds, at))
    size = call.first_turn.total_input
    deepest = {entry.seconds: entry for entry in entries}
    same_turn = call.signs.isdisjoint((Sign.REASONING, Sign.COMPACTION, Sign.REWIND))
    kept = before.before_reasoning if before and same_turn else None
    return Left(
        call,
        tuple(sorted(deepest.values(), key=lambda entry: entry.tokens)),
        min(size, before.opening or size) if before else size,
        end if kept is None and call.reasoned else kept,
    )


class Shortfall:
    """Tokens that the call before had cached, and that this one paid for again."""

    def __init__(self, call: Logged, before: Left, branch: Left | None, rules: Rules) -> None:
        """After a rewind, `branch` is the call that the session went back to."""
        self._call, self._before, self._rules = call, before, rules
        self._read, total = call.first_turn.cache_read, call.first_turn.total_input
        self._gap = max(0.0, call.sent_at - before.call.sent_at)
        last = before.call.last_turn
        self._growth = total - last.total_input if last else 0
        # A cache that reports no writes may store whole blocks, of a size that it does not tell.
        is_exact = rules.control is Control.MARKERS or before.call.usage.cache_write
        blocks = 0 if is_exact else rules.minimum
        self._slack = max(_NEGLIGIBLE + rules.step, blocks)
        # The loss may begin before any message.
        self._early = self._read < max(1, before.opening - _NEGLIGIBLE)
        self._signs = call.signs | _changes(before.call, call)
        # Lines also branch where nothing was undone, so the counts must show a rewind too.
        kept = branch.tokens if branch else 0
        if self._growth >= 0 and not (branch and abs(self._read - kept) <= self._slack):
            self._signs -= {Sign.REWIND}
        rewound = Sign.REWIND in self._signs and Sign.COMPACTION not in self._signs
        self._could = min(kept if rewound else before.tokens, total)
        self._repeated = self._without_reasoning()  # as far as the prompt is the earlier one

    def miss(self) -> Miss | None:
        lost = self._could - self._read
        if lost <= self._slack or (self._could < self._rules.minimum and not self._reported()):
            return None
        reasoning = self._could - self._repeated > self._repeated - self._read
        lapsed = None if reasoning else self._lapsed()  # the one that lost more is the cause
        signs = self._shown(lapsed is not None, reasoning)
        sign = first_row(signs | shown({Sign.EDITED: self._was_edited()}))
        cause, path, fix = sign.cause, sign.place, sign.fix
        if (reason := self._call.providers_reason) and sign > Sign.MODEL:
            # A sign that agrees with the provider says more. To it, a tier is another model.
            is_tier = reason[0] is Cause.MODEL_CHANGED and Sign.TIER in signs
            agreeing = {Sign.TIER} if is_tier else {s for s in signs if s.cause is reason[0]}
            sign = first_row(agreeing)
            cause, path, fix = (sign.cause, sign.place, sign.fix) if agreeing else (*reason, None)
        against = self._before.call.id
        miss = Miss(cause=cause, path=path, lost_tokens=lost, gap=self._gap, against=against)
        miss.fix = fix or fix_for_agent(miss, self._rules, lapsed.seconds if lapsed else 0)
        return miss

    def readable(self) -> int:
        """The tokens that a longer lifetime would have read. An edit may have been anywhere."""
        return min(self._repeated, self._before.opening) if self._shrank() else self._repeated

    def _shown(self, lapsed: bool, reasoning: bool) -> set[Sign]:
        """The signs that agree with the counts."""
        logged = set(self._signs) - {Sign.REASONING} - (set() if self._early else _EARLY)
        # With markers, all is lost back to the last one that is in reach.
        is_cut = self._repeated < self._could and self._rules.control is Control.MARKERS
        return logged | shown(
            {
                Sign.COLD: lapsed and self._gap > _COLD,
                Sign.LAPSED: lapsed,
                Sign.REASONING: reasoning or is_cut,
            }
        )

    def _reported(self) -> bool:
        last = self._before.call.last_turn
        return bool(last and last.cache_read + last.cache_write)

    def _lapsed(self) -> CachedPrefix | None:
        """The entry that expired, unless more was lost of one behind it that had not."""
        stated = self._before.call.usage.cache_write or identify(self._call.model).family in _TIMED
        if not stated and self._gap <= _COLD:
            return None
        entries, at = self._before.entries, self._call.sent_at
        live = max(
            (each.tokens for each in entries if at - each.used_at <= each.seconds), default=0
        )
        if self._repeated - live <= max(0, live - self._read):
            return None
        lapsed = [entry for entry in entries if entry.tokens > max(live, self._read)]
        starts = [max(live, self._read), *(entry.tokens for entry in lapsed)]
        sizes = {each: each.tokens - start for each, start in zip(lapsed, starts, strict=False)}
        return max(sizes, key=sizes.__getitem__, default=None)

    def _without_reasoning(self) -> int:
        """Some models keep their reasoning, so the counts must show that it went."""
        kept = self._before.before_reasoning
        if kept is None or Sign.REASONING not in self._signs or self._read > kept + self._slack:
            return self._could
        gone = self._read >= kept - self._slack or self._growth < self._before.call.usage.output
        return min(kept, self._could) if gone else self._could

    def _shrank(self) -> bool:
        """By more than dropped reasoning accounts for."""
        return self._growth < -self._slack and self._repeated == self._could

    def _was_edited(self) -> bool:
        """Whether the counts alone show that the messages are not those of the call before."""
        if self._shrank():  # by little and with no read, it may be that tools went
            return self._read > 0 or -self._growth > self._before.opening
        # An older entry of this conversation was read, so its cache was there and in reach.
        return self._rules.control is Control.MARKERS and not self._early


def _changes(before: Logged, call: Logged) -> set[Sign]:
    """A setting counts only where the log has it for both calls."""
    changed = {sign for sign, now in call.settings.items() if before.settings.get(sign, now) != now}
    differs: dict[Sign, object] = {
        Sign.MODEL: before.model != call.model,
        Sign.TIER: _is_fast(before) != _is_fast(call),
        Sign.RESUME: (before.session, before.thread) != (call.session, call.thread),
    }
    return changed | shown(differs)


def _is_fast(call: Logged) -> bool:
    return call.service_tier in ("fast", "priority")
