"""Where a miss gets its cause: from what changed, the time, the model's rules and the bill."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.cache import tree
from keepwarm.formats.blocks import IMAGES, format_path
from keepwarm.formats.usage import Usage
from keepwarm.misses import compaction
from keepwarm.misses.case import Case
from keepwarm.misses.comparing import Comparison, Divergence
from keepwarm.misses.edits import MOST_SPANS, Edit, edits_in
from keepwarm.misses.fingerprints import (
    Fingerprint,
    Fingerprints,
    HashComparison,
    bytes_through,
    extends,
)
from keepwarm.misses.recent import RecentRequests, SentRequest
from keepwarm.providers.rules import Control

_NEGLIGIBLE = 64  # tokens; replies are counted differently when they come back as history
_EXACT, _ESTIMATED = 0.05, 0.2  # how far a read may fall short of each kind of count
_UNBLAMED = (Cause.PROVIDER, Cause.UNEXPLAINED)


def diagnose(case: Case, usage: Usage, recent: RecentRequests, known: Fingerprints) -> Miss | None:
    ours = None
    if case.layout.rules.control is not Control.NONE and case.layout.blocks:
        ours = _Diagnosis(case, usage, recent, known).miss()
    if case.providers_reason is None or (ours is not None and ours.cause not in _UNBLAMED):
        return ours
    # The provider can see more than we can, but says less about the place.
    cause, path, tokens = case.providers_reason
    lost = min(tokens, usage.total_input - usage.cache_read) or (ours.lost_tokens if ours else 0)
    return Miss(cause=Cause(cause), path=path, lost_tokens=lost) if lost else ours


class _Diagnosis:
    def __init__(
        self, case: Case, usage: Usage, recent: RecentRequests, known: Fingerprints
    ) -> None:
        self._case, self._usage, self._recent, self._known = case, usage, recent, known
        self._layout, self._rules = case.layout, case.layout.rules
        self._scale = usage.total_input / max(case.layout.total, 1)
        self._last, self._rewritten = case.earlier.last, case.rewritten or case.earlier.rewritten
        self._follows = case.before is not None or self._last is not None

    def miss(self) -> Miss | None:
        """The bill has the last word: what the previous call had cached is all accounted for."""
        case, last = self._case, self._last
        if not case.stateful:
            miss = self.changed() or self.unchanged()
        else:  # unless another worker has served a turn since
            is_latest = last is None or (case.before and case.before.record == last.record)
            miss = self.stored() if is_latest else None
        if (lost := self._paid_again()) and last is not None:
            miss = miss or self._from_the_bill(last)
            # A reported count is better than an estimate, unless more was lost than was cached.
            is_all = last.is_exact and last.tokens - last.cached <= _NEGLIGIBLE
            is_all &= miss.cause is not Cause.CONCURRENT
            miss.lost_tokens = lost if is_all else max(lost, miss.lost_tokens)
            miss.against = miss.against or last.record
        return self._sparing_the_provider(miss or self._summarized())

    def _paid_again(self) -> int:
        """Tokens that the conversation's previous call had cached, and this one did not read."""
        case, last, layout = self._case, self._last, self._layout
        if last is None or not (case.stateful or self._rewritten or extends(layout, last)):
            return 0  # a branch has only part of that call
        cached = min(last.cached, self._usage.total_input)
        if not case.stateful and (self._rewritten or self._first_by_hash(last)):
            turn = layout.previous_turn
            cached = 0 if turn is None else min(cached, self._repeated(turn, last))
        slack = max(0 if last.is_exact else cached * _EXACT, _NEGLIGIBLE + self._rules.step)
        lost = cached - self._usage.cache_read
        return lost if lost > slack else 0

    def _repeated(self, turn: int, last: Fingerprint) -> int:
        """The tokens of a request that came again, if in a changed form. The rest is new."""
        if last.model != self._known.keyed(self._case.model):  # it may count them differently
            return min(self._tokens(turn), last.tokens)
        kept = min(1.0, bytes_through(self._layout, turn) / max(last.size, 1))
        if kept < 1 - _EXACT:
            return min(self._tokens(turn), last.tokens)
        return min(round(last.tokens * kept), self._usage.total_input)

    def _from_the_bill(self, last: Fingerprint) -> Miss:
        """For a loss that the known entries do not show."""
        case, layout = self._case, self._layout
        gap, found = max(0.0, case.at - last.at), self._first_by_hash(last)
        if case.stateful and found and found.cause is not Cause.MODEL_CHANGED:
            found = None if case.in_thread or found.cause is Cause.SYSTEM_CHANGED else found
        if found is not None:
            return self._changed_miss([found], 0, last.record, gap)
        end = -1 if case.stateful else layout.messages.start + last.messages - 1
        entry = max((at for at in tree.live(case.written, case.at) if at <= end), default=-1)
        if gap >= last.seconds:
            cause = Cause.EXPIRED
        elif entry >= 0 and self._tokens(entry) > self._usage.cache_read + _NEGLIGIBLE:
            cause = self._why_unread(entry)
        else:
            cause = Cause.UNEXPLAINED
        path = format_path(case.dialect.path(layout.request, end)) if end >= 0 else None
        return Miss(cause=cause, path=path, lost_tokens=0, against=last.record, gap=gap)

    def _sparing_the_provider(self, miss: Miss | None) -> Miss | None:
        """It is blamed only where our side is known to be unchanged."""
        case, last, keyed = self._case, self._last, self._known.keyed
        if miss is None or miss.cause not in _UNBLAMED:
            return miss
        here, anywhere = case.before or case.sibling, last or case.earlier.sibling
        if anywhere is not None and (here is None or here.at <= anywhere.at):
            has_moved = anywhere.key != keyed(case.key)
        else:
            has_moved = here is not None and here.key != case.key
        if has_moved:  # another key leads to another machine, whose cache is cold
            if case.key_is_ours and not self._follows:
                return None  # keepwarm spreads a hot prefix over several keys on purpose
            return replace(miss, cause=Cause.SETTINGS_CHANGED, path=case.dialect.key_field)
        if last and case.served_model and last.served_model not in (0, keyed(case.served_model)):
            return replace(miss, cause=Cause.MODEL_CHANGED, path="model")
        if last and (case.stateful or extends(self._layout, last)):
            # More was sent and less was counted, so the provider left something out, as asked.
            if self._usage.total_input < last.tokens * compaction.MOST_LEFT:
                return replace(miss, cause=Cause.COMPACTION)
            if self._usage.total_input < last.cached - _NEGLIGIBLE:
                return replace(miss, cause=Cause.UNEXPLAINED)
        return miss if case.knows_model else replace(miss, cause=Cause.UNEXPLAINED)

    def changed(self) -> Miss | None:
        """A miss that comes of a difference from the request before."""
        case, layout, earlier = self._case, self._layout, self._case.earlier
        here = case.before if self._follows else case.sibling
        anywhere = self._last if self._follows else earlier.sibling
        divergence, in_full, by_hash = None, None, None
        if here is not None:
            in_full = Comparison(self._recent, here, layout, case.dialect, case.model)
            divergence = in_full.first(history=case.rewritten)
        before: SentRequest | Fingerprint | None = here
        if anywhere and (
            here is None or (here.record != anywhere.record and here.at < anywhere.at)
        ):
            before, by_hash = anywhere, self._by_hash(anywhere)
            found = next(by_hash.every(history=earlier.rewritten), None)
            # An older request of this worker's can still show the text, if it differs there too.
            if not (found and divergence and found.path == divergence.path):
                divergence, in_full = found, None
        turn = layout.previous_turn if self._follows else None
        # If this version was sent before too, the difference is not what lost it.
        known = max(case.written, default=-1) if self._rewritten else case.shared
        if before is None or divergence is None or known >= (turn or divergence.index):
            return None
        if turn is not None:
            could = min(self._tokens(turn), before.tokens or self._usage.total_input)
        elif divergence.index < layout.messages.start:
            by_hash = self._by_hash(anywhere) if anywhere else None
            repeated = max(each.repeated_opening() for each in (in_full, by_hash) if each)
            could = round(repeated * self._scale)
            if could - self._tokens(case.shared) < max(self._rules.minimum / 2, _NEGLIGIBLE):
                return None  # another prompt, more than a changed one
        else:
            return None
        lost = could - self._usage.cache_read
        if could < self._rules.minimum or lost <= 0:
            return None
        # Caches that match by the token read up to the change, and may have read past it.
        if not self._follows and not self._falls_short(could, _ESTIMATED):
            return None
        if in_full is not None:
            changes = self._left(divergence, in_full, here)
        else:
            assert by_hash is not None
            changes = list(islice(by_hash.every(history=earlier.rewritten), MOST_SPANS))
        return self._changed_miss(changes, lost, before.record, max(0.0, case.at - before.at))

    def _left(
        self, first: Divergence, comparison: Comparison, before: SentRequest | None
    ) -> list[Divergence]:
        """All that changed, less what `stabilize` takes care of."""
        changes = list(islice(comparison.every(history=self._case.rewritten), MOST_SPANS))
        if changes and (changes[0].path, changes[0].offset) == (first.path, first.offset):
            kind = first.kind if len(changes) == 1 else changes[0].kind
            first = replace(first, kind=kind, edit=changes[0].edit)
        changes = [first, *changes[1:]]
        places = [at for at, each in enumerate(changes) if each.cause is Cause.SYSTEM_CHANGED]
        if places and before and (left := self._left_in_system(before)) is not None:
            changes[places[0] : places[-1] + 1] = islice(left, MOST_SPANS)
        ours = Divergence(first.cause, first.path, first.index, shape="removed")
        return changes[:MOST_SPANS] or [ours]

    def _left_in_system(self, before: SentRequest) -> Iterator[Divergence] | None:
        """Places are in the caller's own text, since that is where they can be fixed."""
        case, layout = self._case, self._case.as_written
        if layout is None:
            return None
        old = self._recent.system_as_written(before)
        if None in old or len(old) != len(layout.system):
            return None
        parts = case.dialect.parts_in(layout.request, layout.system)
        return (
            Divergence(Cause.SYSTEM_CHANGED, path, index, edit.offset, edit.kind, edit=edit)
            for index, was, part in zip(layout.system, old, parts, strict=True)
            if was != part.value
            for path in [format_path(case.dialect.path(layout.request, index))]
            for edit in edits_in(was, part.value)
            if not any(_is_within(edit, line) for line in case.moved)
        )

    def _changed_miss(self, changes: list[Divergence], lost: int, record: str, gap: float) -> Miss:
        first = changes[0]
        miss = Miss(cause=first.cause, path=first.path, lost_tokens=lost, against=record, gap=gap)
        if first.cause is Cause.HISTORY_CHANGED and compaction.replaced_part(
            self._case, first.index
        ):
            return replace(miss, cause=Cause.COMPACTION)
        if gap > self._rules.lifetimes[-1].seconds and self._rules.control is not Control.AUTOMATIC:
            return replace(miss, cause=Cause.EXPIRED)  # the change cost nothing
        is_ours = first.shape == "removed" and first.kind is None
        spans = () if is_ours else tuple(each.span for each in changes)
        return replace(miss, offset=first.offset, kind=first.kind, spans=spans)

    def _summarized(self) -> Miss | None:
        case, layout, last = self._case, self._layout, self._case.earlier.in_session
        if last is None:
            return None
        lost = min(last.cached, self._usage.total_input) - self._usage.cache_read
        if lost <= _NEGLIGIBLE + self._rules.step or not compaction.replaced_all(case, last):
            return None
        path = format_path(case.dialect.path(layout.request, layout.messages.start))
        gap = max(0.0, case.at - last.at)
        return Miss(
            cause=Cause.COMPACTION, path=path, lost_tokens=lost, against=last.record, gap=gap
        )

    def _by_hash(self, before: Fingerprint) -> HashComparison:
        return HashComparison(
            self._known, before, self._layout, self._case.dialect, self._case.model
        )

    def _first_by_hash(self, before: Fingerprint) -> Divergence | None:
        return next(self._by_hash(before).every(history=self._rewritten), None)

    def unchanged(self) -> Miss | None:
        """A miss on a prefix that had been sent just so."""
        case, layout, rules = self._case, self._layout, self._rules
        live = max(tree.live(case.written, case.at), default=-1)
        written = max(case.written, default=-1)
        if case.raced > live and self._tokens(case.raced) >= self._unread_from(case.raced):
            return self._miss(Cause.CONCURRENT, case.raced)
        if written > live and self._is_lost(written, foreseen=True):
            # Under a rollout, an entry can expire while calls that have no marker go past it.
            cause = Cause.NOT_MARKED if self._was_passed_over(written) else Cause.EXPIRED
            since = case.written[written].used_at
            outlasts = live >= 0 and case.written[live].seconds > case.written[written].seconds
            if outlasts and self._is_lost(live, foreseen=False):
                # What was still live went unread too, so a longer lifetime would not have helped.
                miss = self._miss(self._why_unread(live), live, case.written[live].used_at)
                return replace(miss, lost_tokens=self._tokens(written) - self._usage.cache_read)
            return self._miss(cause, written, since)
        cause = self._why_unread(live)
        if self._is_lost(live, foreseen=cause is not Cause.PROVIDER):
            return self._miss(cause, live, case.written[live].used_at)
        # In a conversation, only its last turn was sure to come back: a branch parts after it.
        turn = layout.previous_turn if self._follows else None
        shared = case.shared if turn is None else min(case.shared, turn)
        tokens = self._tokens(shared)
        if shared <= written and tokens >= rules.minimum:
            return None
        enough = _NEGLIGIBLE if shared == turn else max(rules.minimum, self._usage.total_input) / 4
        if tokens - self._usage.cache_read < enough or not self._falls_short(tokens, _ESTIMATED):
            return None
        if tokens < rules.minimum or self._was_too_short(shared):
            return self._miss(Cause.BELOW_MINIMUM, shared)
        late = case.shared_at is not None and case.at - case.shared_at > rules.lifetimes[0].seconds
        if late:  # a marker would not have helped
            return self._miss(Cause.EXPIRED, shared, case.shared_at)
        if rules.control is Control.AUTOMATIC:
            return None  # where such a cache keeps entries, short of a request's end, is its affair
        return self._miss(Cause.NOT_MARKED, shared, case.shared_at)

    def stored(self) -> Miss | None:
        """The provider holds the earlier turns, so only their count and their time are known."""
        case, before = self._case, self._case.before
        could = min(before.tokens or 0, self._usage.total_input) if before else 0
        if before is None or could < self._rules.minimum or not self._falls_short(could, _EXACT):
            return None
        gap = max(0.0, case.at - before.at)
        comparison = Comparison(self._recent, before, self._layout, case.dialect, case.model)
        found = comparison.first(history=False)
        if found is not None and found.cause is Cause.SYSTEM_CHANGED and not self._layout.system:
            found = None  # it is among what the provider holds
        if (
            found
            and case.in_thread
            and (found.cause is Cause.TOOLS_CHANGED or found.path == IMAGES)
        ):
            found = None  # and so are a thread's tools and earlier images
        cause = Cause.EXPIRED if gap > self._rules.lifetimes[0].seconds else Cause.PROVIDER
        if case.in_thread and cause is Cause.PROVIDER and self._rules.control is Control.MARKERS:
            unwritten = could - (before.cached or 0) > max(could * _EXACT, _NEGLIGIBLE)
            cause = Cause.NOT_MARKED if unwritten or not case.marked else cause
        return Miss(
            cause=found.cause if found else cause,
            path=found.path if found else None,
            lost_tokens=could - self._usage.cache_read,
            against=before.record,
            gap=gap,
        )

    def _was_passed_over(self, entry: int) -> bool:
        """This call marks nothing, and the prefix was sent lately enough to have kept its entry."""
        case, expected = self._case, self._case.expected
        if self._rules.control is not Control.MARKERS or expected is None or expected.kept:
            return False
        since = None if case.shared < entry or case.shared_at is None else case.at - case.shared_at
        return since is not None and since < case.written[entry].seconds

    def _why_unread(self, entry: int) -> Cause:
        expected = self._case.expected
        if expected is None or expected.read >= entry:
            return Cause.PROVIDER
        after = any(index >= entry for index in expected.kept)
        return Cause.BEYOND_LOOKBACK if after else Cause.NOT_MARKED

    def _ended_at(self, index: int) -> SentRequest | None:
        """The last request, if it ended with this block: then its reported count is exact."""
        case, before = self._case, self._case.before
        if before is None or case.rewritten or before.tokens is None or index < 0:
            return None
        same = len(before.blocks) == index + 1 and before.model == case.model
        return (
            before if same and before.blocks[-1].chain == self._layout.blocks[index].chain else None
        )

    def _tokens(self, index: int) -> int:
        before = self._ended_at(index)
        tokens = (
            before.tokens if before and before.tokens else self._layout.tokens(index) * self._scale
        )
        return min(round(tokens), self._usage.total_input)

    def _was_too_short(self, index: int) -> bool:
        """Estimates are rough, and a marked prompt that wrote nothing settles it."""
        before = self._ended_at(index)
        near = self._tokens(index) < 1.25 * self._rules.minimum
        return near and index in self._case.written and before is not None and before.cached == 0

    def _is_lost(self, entry: int, *, foreseen: bool) -> bool:
        """`foreseen`: the rules say that it could not be read, so less proof is needed."""
        tokens, exact = self._tokens(entry), self._ended_at(entry) is not None
        if entry < 0 or tokens < self._rules.minimum or self._was_too_short(entry):
            return False
        if (
            not exact
            and tokens < (1 + _ESTIMATED) * self._rules.minimum
            and not self._usage.cache_write
        ):
            return False  # it may never have been long enough
        return self._falls_short(tokens, _EXACT * (not foreseen) if exact else _ESTIMATED)

    def _unread_from(self, index: int) -> float:
        """The length past which a prefix surely was not all read. Near the end, it is exact."""
        doubt = _ESTIMATED * (self._usage.total_input - self._tokens(index))
        slack = doubt + _NEGLIGIBLE + self._rules.step
        return max(self._rules.minimum, self._usage.cache_read + slack)

    def _falls_short(self, tokens: int, margin: float) -> bool:
        slack = max(tokens * margin, _NEGLIGIBLE + self._rules.step)
        return self._usage.cache_read == 0 or tokens - self._usage.cache_read > slack

    def _miss(self, cause: Cause, index: int, since: float | None = None) -> Miss:
        case, before = self._case, self._last or self._case.before
        return Miss(
            cause=cause,
            path=format_path(case.dialect.path(self._layout.request, index)),
            lost_tokens=self._tokens(index) - self._usage.cache_read,
            against=before.record if before else None,
            gap=None if since is None else max(0.0, case.at - since),
        )


def _is_within(edit: Edit, line: str) -> bool:
    at = edit.offset
    return at is not None and line in edit.text[max(0, at - len(line)) : at + len(line)]
