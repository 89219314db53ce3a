"""Finds the tokens that a live call should have read from the cache and did not.

It also collects the signs of why, from which the table in `misses/causes.py` names the cause.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice, takewhile

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Cause, Miss
from keepwarm.accounting.record import Flag, Record
from keepwarm.cache.conversations import ends_of, trail_of
from keepwarm.cache.fingerprints import Fingerprint, Sections, Sent, bytes_in, section_names
from keepwarm.cache.layout import Layout
from keepwarm.cache.tree import World
from keepwarm.engine.edits import Planned
from keepwarm.engine.memory import Memory
from keepwarm.engine.services import Services
from keepwarm.engine.values import Parsed
from keepwarm.formats.base import MARKED
from keepwarm.formats.blocks import IMAGES, Block, Kind, Section, format_path
from keepwarm.formats.reader import is_harmless
from keepwarm.formats.reply import Reply, Usage
from keepwarm.misses.causes import Sign, first_row, shown
from keepwarm.misses.comparing import Comparison, Difference
from keepwarm.misses.diffs import MOST_SPANS
from keepwarm.misses.fixes import fix_for
from keepwarm.misses.loss import pricer
from keepwarm.providers.names import identify
from keepwarm.providers.rules import Control

_NEGLIGIBLE = 64  # tokens; replies are counted differently when they come back as history
_PATCHY = 0.05  # the share of an entry that a cache which reports no writes may leave unread
_DOUBT = 0.2  # how far a length that the provider has not counted may be out
_MOST_TOKENS = 2**40  # a garbled count must not be too large to save
MISCOUNTED = frozenset((Flag.CACHE_UNREPORTED, Flag.SERVER_TOOLS, Flag.CLAMPED, Flag.UNBILLED))
_UNASKED = (Control.AUTOMATIC, Control.BREAKPOINTS)  # these cache with no marker too
_LEFT_OUT = (Sign.EDITED_BY_SERVER, Sign.REASONING, Sign.COMPACTED_BY_SERVER)
_END_OF_SYSTEM = 1000  # characters
_MOST_LEFT = 0.6  # of a history, after a compaction
_TURN = 2  # blocks: a reply, and what answers it
_SUMMARY = re.compile(r"summar(?:y|i[sz]ed)|compact(?:ed|ion)", re.IGNORECASE)
_OPENING_BLOCKS, _OPENING = 3, 400  # and characters of each, in which a summary says it is one


# What a call leaves for later ones to be compared with


class Compared(Struct, frozen=True):
    """What was true when a successful reply began."""

    sent: Sent  # this request, as later ones will be compared with it
    sections: Sections  # its tools and system text, if they are new
    clues: list[int]  # by which later ones will find it
    raced: int  # the deepest entry that another call wrote while this one waited, or -1
    before: Sent | None  # the conversation's last request, on any key or endpoint
    sibling: Sent | None = None  # on a first turn, the application's last request
    in_session: Sent | None = None  # and its last in the session that the caller named


def accept(services: Services, planned: Planned) -> Compared:
    """Call this when the reply begins, before the call's own entries are believed in."""
    parsed, memory, decision = planned.parsed, services.memory, planned.decision
    assert decision is not None
    in_time = services.clock() - parsed.at <= services.settings.hold_parallel_seconds
    if parsed.projects and services.settings.hold_parallel and in_time:
        memory.planner.project_again(decision)
    layout, own, keyed, kept = planned.layout, parsed.layout, memory.keyed, decision.real.bill.kept
    new = (at for at in kept if at not in decision.real.held)
    holds = memory.planner.tree.holds
    raced = max((at for at in new if holds(layout.ids[at], World.REAL, parsed.at)), default=-1)
    model, usual = keyed(parsed.model), parsed.rules.lifetimes[0].seconds
    url = parsed.dialect.unstreamed(parsed.url)
    sent = Sent.of(own, parsed.dialect, model, parsed.owner, is_whole=not parsed.stateful)
    sent.fingerprint = replace(
        sent.fingerprint,
        record=parsed.id,
        at=parsed.at,
        repaired=section_names(layout),
        key=keyed(planned.key or parsed.dialect.cache_key(layout.request.document)),
        seconds=kept[max(kept)] if kept and not parsed.stateful else usual,
        account=parsed.account,
        options=memory.reader.options(own.request, url, parsed.headers),
    )
    sections = memory.conversations.prints.study(sent)
    if not sent.fingerprint.tail:
        return Compared(sent, sections, [], raced, parsed.before)
    # A client and its proxy both see a call, and must not take each other for another route.
    tenant = keyed(parsed.hints.tenant, parsed.relayed and parsed.relayed.side)
    before = _on_another_route(memory, parsed, tenant) or parsed.before
    application, session = decision.question.caller.application, parsed.hints.session
    alike = [application, *_other_names(memory, own, sent)]
    named = [keyed(parsed.owner, application, session)] if session else []
    sibling, in_session = (
        None if before else memory.conversations.latest(names) for names in (alike, named)
    )
    clues = [*ends_of(own, parsed.owner, own.last), trail_of(own, tenant, own.last), *alike, *named]
    return Compared(sent, sections, clues, raced, before, sibling, in_session)


def _on_another_route(memory: Memory, parsed: Parsed, tenant: int) -> Sent | None:
    """The request that this one follows, if it went to another key or endpoint.

    Each of those has its own conversations, cache and budgets. Only diagnosis joins them up.
    """
    layout, here = parsed.layout, parsed.before
    if (turn := layout.previous_turn) is None:
        return None
    if here and here.fingerprint.tail == layout.blocks[turn].chain:
        return None
    found = memory.conversations.latest([trail_of(layout, tenant, turn)])
    return found if found and found.fingerprint.account != parsed.account else None


def _other_names(memory: Memory, layout: Layout, sent: Sent) -> Iterator[int]:
    """Further hashes for its application, in case a deploy changes its tools or first words."""
    yield from (name ^ layout.cache for name in reversed(sent.fingerprint.sections) if name)
    for block in sent.section(Section.SYSTEM)[-1:]:
        if len(text := memory.conversations.prints.texts.get(block.digest) or "") > _END_OF_SYSTEM:
            ending = text[-_END_OF_SYSTEM:].encode(errors="surrogatepass")
            yield layout.cache ^ memory.keyed.of_bytes(ending)


def with_reply(
    memory: Memory, planned: Planned, compared: Compared, reply: Reply, record: Record
) -> Fingerprint:
    parsed, keyed, usage, decision = planned.parsed, memory.keyed, record.usage, planned.decision
    name = keyed(parsed.account, reply.id) if reply.id else 0
    sent, served = compared.sent.fingerprint, keyed(reply.model) if reply.model else 0
    sent = replace(sent, served_model=served, reply=name, left_out=reply.left_out)
    if other := compared.before or compared.sibling:
        was, is_hit = other.fingerprint, usage and usage.cache_read and not record.miss
        tried = _changed(was.options, sent.options) if is_hit and was.options else ()
        sent = replace(sent, harmless=tuple(sent.options.keys() & {*was.harmless, *tried}))
    is_miscounted = MISCOUNTED.intersection(record.flags)
    if not (usage and decision) or is_miscounted or usage.total_input > _MOST_TOKENS:
        return sent
    tokens = max(0, usage.total_input - planned.layout.apart)
    cached = usage.cache_read + usage.cache_write
    if decision.real.bill.is_free and not usage.cache_write:
        whole = tokens - tokens % parsed.rules.step
        cached = max(cached, whole if whole >= parsed.rules.minimum else 0)
    elif cached and tokens - cached <= _NEGLIGIBLE:
        tokens = cached  # the rest is framing, which no entry holds
    return replace(sent, tokens=tokens, cached=cached)


def _changed(old: Mapping[str, int], new: Mapping[str, int]) -> list[str]:
    return [] if old == new else sorted({name for name, _ in old.items() ^ new.items()})


# What a call lost


def miss_of(
    services: Services,
    planned: Planned,
    compared: Compared,
    reply: Reply | None,
    record: Record,
    usage: Usage,
    layout: Layout,
) -> Miss | None:
    """`layout` has the lengths that the bill shows."""
    parsed, decision = planned.parsed, planned.decision
    is_judged = parsed.hints.cache is not False and Flag.SERVER_TOOLS not in record.flags
    if not (compared and reply and decision and is_judged):
        return None
    miss = None
    if parsed.rules.control is not Control.NONE and layout.blocks:
        miss = _Diagnosis(services, planned, compared, reply, usage, layout).miss()
    if reply.miss_reason and (miss is None or miss.cause in (Cause.PROVIDER, Cause.UNEXPLAINED)):
        # The provider can see more than we can, but says less about the place.
        cause, path, tokens = reply.miss_reason
        lost = min(tokens, usage.total_input - usage.cache_read) or (miss and miss.lost_tokens)
        miss = Miss(cause=Cause(cause), path=path, lost_tokens=lost) if lost else miss
    if miss is None:
        return None
    editing = parsed.endpoint.edits and Flag.SHADOW not in planned.flags
    markable = _is_markable(layout, decision.shared)
    usual = fix_for(miss, parsed.rules, services.settings, editing=editing, markable=markable)
    miss.fix, miss.price = miss.fix or usual, pricer(record, usage, miss.lost_tokens)
    return miss


class _Loss(Struct, frozen=True):
    """A prefix that was sent before, and was not all read."""

    tokens: int
    signs: dict[Sign, object]  # each with whether it holds
    path: str | None
    since: float | None  # when it was last used
    against: Fingerprint | None
    differences: list[Difference] = []


class _Diagnosis:
    def __init__(
        self,
        services: Services,
        planned: Planned,
        compared: Compared,
        reply: Reply,
        usage: Usage,
        layout: Layout,
    ) -> None:
        assert planned.decision is not None
        self._services, self._planned, self._parsed = services, planned, planned.parsed
        self._compared, self._reply, self._usage = compared, reply, usage
        self._decision, self._real = planned.decision, planned.decision.real
        self._layout = layout
        self._rules, self._now = self._layout.rules, compared.sent.fingerprint
        parsed, before = self._parsed, compared.before
        if before and parsed.stateful and before.fingerprint.reply != parsed.stored:
            before = None  # it forks from an earlier turn
        self._last = last = before.fingerprint if before else None
        self._turn = self._layout.previous_turn if last else None
        self._other = other = before or compared.sibling  # the request to compare it with
        opens_alike = other is None or other.fingerprint.opens_as(self._now)
        has_moved = last is not None and last.went_elsewhere(self._now)
        self._is_same = opens_alike and not (parsed.rewritten or has_moved)
        extends = last and (parsed.stateful or last.is_extended_by(parsed.layout))
        self._extended = last if extends else None  # a branch has only part of that request

    def miss(self) -> Miss | None:
        loss = self._to_a_change()
        if not self._parsed.stateful:
            loss = loss or self._of_an_entry() or self._never_cached()
        loss = loss or self._by_the_bill() or self._to_a_summary()
        if loss is None:
            return None
        named = self._named_doubts()
        sign = first_row(shown(loss.signs) | shown(self._doubts()) | named.keys())
        if sign is Sign.KEY_MOVED and self._last is None:
            return None  # keepwarm spreads a hot prefix over several keys on purpose
        # The bill has the last word: what the previous call had cached is all accounted for.
        cached = self._extended.cached if self._extended and self._is_same else 0
        tokens = max(loss.tokens, cached)
        if sign in _LEFT_OUT and self._turn is not None:  # so the total holds more that is new
            layout = self._layout
            new = (layout.estimate(layout.last) - layout.estimate(self._turn)) * layout.scale
            tokens = min(tokens, self._usage.total_input - round(new))
        if (lost := self._unread(tokens)) <= 0:
            return None
        miss = Miss(
            cause=sign.cause,
            path=named.get(sign) or sign.place or loss.path,
            lost_tokens=lost,
            fix=sign.fix or "",
            against=loss.against.record if loss.against else None,
            gap=None if loss.since is None else max(0.0, self._parsed.at - loss.since),
        )
        if loss.differences and sign is (first := loss.differences[0]).sign:
            miss.offset, miss.kind = first.offset, first.kind
            miss.spans = tuple(each.span for each in loss.differences)
        return miss

    def _doubts(self) -> dict[Sign, object]:
        """The provider is blamed only where none of these holds."""
        parsed, last, extended = self._parsed, self._last, self._extended
        other = self._other.fingerprint if self._other else None
        served = self._reply.model and self._services.memory.keyed(self._reply.model)
        is_known = _is_known(self._services.catalog.resolve(parsed.model)[0])
        total = self._usage.total_input  # if more was sent and less counted, some was left out
        is_short = extended and total < extended.cached - _NEGLIGIBLE
        is_uncached = self._has_markers() and total == self._usage.uncached
        # Some gateways report no writes, so one such bill proves nothing where a read came before.
        is_ignored = is_uncached and not (other and other.cached)
        return {
            Sign.MARKERS_IGNORED: is_ignored or self._has_given_up(),
            Sign.REASONING: self._rules.drops_thinking and self._ends_thinking(),
            Sign.SERVED_BY_ANOTHER: last and served and last.served_model not in (0, served),
            Sign.COMPACTED_BY_SERVER: extended and total < extended.tokens * _MOST_LEFT,
            Sign.TOO_LITTLE_KNOWN: is_short
            or is_uncached
            or not (is_known and other and other.options),
        }

    def _named_doubts(self) -> dict[Sign, str | None]:
        """Further doubts, each with the name of what differs from the request before."""
        if self._other is None:
            return {}
        old, now, found = self._other.fingerprint, self._now, dict[Sign, str | None]()
        if old.key != now.key:
            sign = Sign.KEY_MOVED if self._planned.key else Sign.KEY_DIFFERS
            found[sign] = self._parsed.dialect.key_field
        if self._last and (edits := _changed(old.left_out, self._reply.left_out)):
            found[Sign.EDITED_BY_SERVER] = edits[0]
        # The provider's own reason is worth more than a guess among the options.
        if old.options and not self._reply.miss_reason:
            for name in _changed(old.options, now.options):
                is_idle = name in old.harmless or is_harmless(name)
                sign = Sign.HARMLESS_OPTION_DIFFERS if is_idle else Sign.OPTION_DIFFERS
                found.setdefault(sign, name)
        return found

    def _has_markers(self) -> bool:
        """Whether it asked for entries that the bill should show."""
        billed, is_asked = self._real.bill, self._rules.control not in _UNASKED
        return is_asked and bool(billed.kept) and not billed.is_free

    def _has_given_up(self) -> bool:
        """Whether it went bare because earlier markers were never read."""
        is_bare = self._rules.control is Control.MARKERS and not self._real.bill.kept
        return is_bare and Flag.STOOD_DOWN_UNREAD in self._planned.flags

    def _ends_thinking(self) -> bool:
        """Whether a person speaks again, after a turn whose thinking has been sent back."""
        if self._turn is None:
            return False
        blocks = self._layout.blocks
        earlier = takewhile(lambda block: not _is_spoken(block), blocks[self._turn :: -1])
        has_thought = any(block.kind is Kind.THINKING for block in earlier)
        return has_thought and any(map(_is_spoken, blocks[self._turn + 1 :]))

    # Something differs from the request before

    def _to_a_change(self) -> _Loss | None:
        other, parsed, rules = self._other, self._parsed, self._rules
        if other is None or self._is_same:
            return None
        before, found = other.fingerprint, self._differences(other)
        if found and found[0].diff is None and other.stand_in:
            # An older request of this worker's can still show the text, if it differs there too.
            with_text = self._differences(other.stand_in)
            found = with_text if with_text and with_text[0].path == found[0].path else found
        is_ours = not found and not parsed.stateful and before.repaired != self._now.repaired
        is_ours &= (before.repaired, self._now.repaired) != (before.sections, self._now.sections)
        if not (found or is_ours):
            return None
        index = found[0].index if found else parsed.layout.system.start
        sign, gap = found[0].sign if found else Sign.STABILIZED, parsed.at - before.at
        is_summary = sign is Sign.HISTORY_DIFFERS and self._is_summarized(other, index)
        tokens = self._repeated(other, index, is_summary=is_summary)
        if tokens < rules.minimum or self._unread(tokens) <= 0:
            return None
        if sign is Sign.ROUTE and not self._falls_short(tokens, _PATCHY * self._real.bill.is_free):
            return None  # the two share a cache
        signs = {
            Sign.COMPACTION: is_summary,
            Sign.COLD: gap > rules.lifetimes[-1].seconds and rules.control is not Control.AUTOMATIC,
            sign: True,
        }
        path = found[0].path if found else self._path(parsed.layout, index)
        return _Loss(tokens, dict(signs), path, before.at, before, found)

    def _comparison(self, other: Sent) -> Comparison:
        """Places are in the caller's own text, since that is where they can be fixed."""
        layout = self._decision.question.own.beside(self._real.layout, self._usage.total_input)
        prints = self._services.memory.conversations.prints
        return Comparison(other, self._compared.sent, layout, prints)

    def _differences(self, other: Sent) -> list[Difference]:
        every = self._comparison(other).every(history=self._parsed.rewritten)
        seen = (each for each in every if self._reached_provider(each, other.fingerprint))
        return list(islice(seen, MOST_SPANS))

    def _reached_provider(self, found: Difference, before: Fingerprint) -> bool:
        """False for what `stabilize` has undone, and for what the provider holds out of sight."""
        parsed, section = self._parsed, found.section
        if section is Section.TOOLS or section is Section.SYSTEM:
            is_held = parsed.in_thread if section is Section.TOOLS else not parsed.layout.system
            is_undone = before.repaired[section] == self._now.repaired[section]
            if is_undone or (parsed.stateful and is_held):
                return False
        if parsed.stateful and found.path == IMAGES:
            return False
        moved = (each.text for each in self._planned.repairs if each.kind is Flag.LINES_MOVED)
        return not (found.diff and any(map(found.diff.is_within, moved)))

    def _repeated(self, other: Sent, index: int, *, is_summary: bool) -> int:
        """The tokens that came again, if in a form that differs from block `index` on.

        New text is left out, except for a summary, which is the price of a compaction.
        """
        before, layout, own = other.fingerprint, self._layout, self._parsed.layout
        if self._parsed.stateful:
            return before.tokens if self._falls_short(before.tokens, _PATCHY) else 0
        # If this version was sent before too, the difference is not what lost it.
        shared = self._decision.shared
        known = max(self._real.written, default=-1) if self._parsed.rewritten else shared
        if self._turn is not None and own.previous_turn is not None:
            if known >= self._turn:
                return 0
            new = 0 if is_summary else self._comparison(other).new_tokens(own.previous_turn)
            tokens = layout.tokens(self._turn)
            kept = bytes_in(own, 0, own.previous_turn) / max(before.size, 1)
            kept *= 1 - new / max(tokens, 1)
            if before.tokens and before.model == self._now.model and kept >= 1 - _PATCHY:
                return round(before.tokens * min(1, kept))
            return min(tokens - new, before.tokens or layout.total)
        if index >= own.messages.start or known >= index + layout.last - own.last:
            return 0
        tokens = self._comparison(other).repeated_opening()
        if tokens - layout.tokens(shared) < max(self._rules.minimum / 2, _NEGLIGIBLE):
            return 0  # another prompt, more than a changed one
        # Caches that match by the token read up to the change, and may have read past it.
        return tokens if self._falls_short(tokens, _DOUBT) else 0

    def _is_summarized(self, other: Sent, index: int) -> bool:
        """Much is gone from block `index` on, and new text stands for it."""
        own, before = self._parsed.layout, other.fingerprint
        turn = own.previous_turn
        if turn is None or turn + 1 - own.messages.start > before.messages - _TURN:
            return False
        if bytes_in(own, own.messages.start, turn) > before.history * _MOST_LEFT:
            return False
        if not other.blocks:
            return self._calls_itself_a_summary()
        sent, rest = {block.digest for block in other.blocks}, own.blocks[index : turn + 1]
        return any(block.kind is Kind.TEXT and block.digest not in sent for block in rest)

    def _to_a_summary(self) -> _Loss | None:
        """With nothing kept, only its own words tell a summary from the session's next topic."""
        own, last = self._parsed.layout, self._compared.in_session
        if last is None or (before := last.fingerprint).messages <= _TURN:
            return None
        is_shorter = self._now.history <= before.history * _MOST_LEFT
        if not (is_shorter and self._falls_short(before.cached) and self._calls_itself_a_summary()):
            return None
        path = self._path(own, own.messages.start)
        return _Loss(before.cached, {Sign.COMPACTION: True}, path, before.at, before)

    def _calls_itself_a_summary(self) -> bool:
        texts = map(self._compared.sent.content, self._parsed.layout.messages[:_OPENING_BLOCKS])
        return any(isinstance(text, str) and _SUMMARY.search(text, 0, _OPENING) for text in texts)

    # The prefix had been sent just so

    def _of_an_entry(self) -> _Loss | None:
        entries, billed, raced = self._real.written, self._real.bill, self._compared.raced
        live, deepest = max(self._real.held, default=-1), max(entries, default=-1)
        if raced > live and self._is_unread(raced):
            return self._up_to(raced, {Sign.CONCURRENT: True}, None)
        is_due = billed.read >= live
        is_live_unread = self._is_unread(live, _PATCHY * (is_due and not self._usage.cache_write))
        if deepest > live and self._is_unread(deepest):
            entry, shared_at = entries[deepest], self._decision.shared_at
            # If a longer-lived entry went unread too, a longer lifetime would not have helped.
            # An automatic cache has only one lifetime, though the guess at it changes.
            if entry.is_free or not (is_live_unread and entries[live].seconds > entry.seconds):
                # Under a rollout, an entry can expire while calls that have no marker go past it.
                is_bare = self._rules.control is Control.MARKERS and not billed.kept
                is_recent = shared_at is not None and self._parsed.at - shared_at < entry.seconds
                was_passed = is_bare and is_recent and self._decision.shared >= deepest
                sign = Sign.UNMARKED if was_passed else Sign.LAPSED
                return self._up_to(deepest, {sign: True}, entry.used_at)
        if not is_live_unread:
            return None
        signs: dict[Sign, object] = {
            Sign.OUT_OF_REACH: not is_due and max(billed.kept, default=-1) >= live,
            Sign.UNMARKED: not is_due,
            Sign.UNCHANGED: True,
        }
        loss = self._up_to(live, signs, entries[live].used_at)
        return replace(loss, tokens=self._layout.tokens(deepest))

    def _never_cached(self) -> _Loss | None:
        rules, turn, since = self._rules, self._turn, self._decision.shared_at
        # In a conversation, only its last turn was sure to come back: a branch parts after it.
        shared = self._decision.shared if turn is None else min(self._decision.shared, turn)
        tokens = self._layout.tokens(shared)
        if shared <= max(self._real.written, default=-1) and tokens >= rules.minimum:
            return None
        enough = _NEGLIGIBLE if shared == turn else max(rules.minimum, self._usage.total_input) / 4
        if self._unread(tokens) < enough or not self._falls_short(tokens, _DOUBT):
            return None
        signs: dict[Sign, object] = {
            Sign.TOO_SHORT: tokens < rules.minimum,
            Sign.LAPSED: since is not None and self._parsed.at - since > rules.lifetimes[0].seconds,
            # Where an automatic cache keeps entries, short of a request's end, is its own affair.
            Sign.UNMARKED: rules.control is not Control.AUTOMATIC,
        }
        return self._up_to(shared, signs, since) if any(signs.values()) else None

    def _by_the_bill(self) -> _Loss | None:
        """A loss that no known entry shows, as where the provider holds the earlier turns."""
        parsed, last, is_free = self._parsed, self._extended, self._real.bill.is_free
        is_stored, thread = parsed.stateful, parsed.thread
        if last is None or not (is_stored or (self._is_same and not self._planned.repairs)):
            return None
        tokens = last.tokens if is_stored and not is_free else last.cached
        margin = _PATCHY * (is_stored or is_free)
        if tokens < self._rules.minimum or not self._falls_short(tokens, margin):
            return None
        # In a thread that was not seen from its start, there may be a marker on the request.
        is_marked = self._planned.marking.markers or thread is None or thread.automatic
        was_written = tokens - last.cached <= max(tokens * _PATCHY, _NEGLIGIBLE)
        needs_markers = is_stored and parsed.in_thread and self._rules.control is Control.MARKERS
        signs: dict[Sign, object] = {
            Sign.LAPSED: parsed.at - last.at >= last.seconds,
            Sign.UNMARKED: needs_markers and not (is_marked and was_written),
            Sign.UNCHANGED if is_stored else Sign.TOO_LITTLE_KNOWN: True,
        }
        end = parsed.layout.messages.start + last.messages - 1
        path = None if is_stored else self._path(parsed.layout, end)
        return _Loss(tokens, signs, path, last.at, last)

    # Lengths

    def _unread(self, tokens: int) -> int:
        return min(tokens, self._usage.total_input) - self._usage.cache_read

    def _falls_short(self, tokens: int, margin: float = 0) -> bool:
        slack = max(tokens * margin, _NEGLIGIBLE + self._rules.step)
        return self._unread(tokens) > (slack if self._usage.cache_read else 0)

    def _is_unread(self, entry: int, margin: float = 0) -> bool:
        """An estimated length is less in doubt where it is near one that a bill has shown."""
        tokens, counts = self._layout.tokens(entry), self._layout.counts.values()
        doubt = min([tokens * _DOUBT, *(abs(tokens - count) for count in counts)])
        # Unless it is written now, the entry may never have been long enough.
        least = tokens if self._usage.cache_write else tokens - doubt
        if entry < 0 or least < self._rules.minimum:
            return False
        return self._falls_short(round(tokens - doubt), margin)

    def _up_to(self, index: int, signs: dict[Sign, object], since: float | None) -> _Loss:
        path = self._path(self._layout, index)
        return _Loss(self._layout.tokens(index), signs, path, since, self._last)

    def _path(self, layout: Layout, index: int) -> str:
        return format_path(self._parsed.dialect.path(layout.request, min(index, layout.last)))


def _is_spoken(block: Block) -> bool:
    return block.role == "user" and block.kind is not Kind.TOOL_RESULT


def _is_markable(layout: Layout, shared: int) -> bool:
    """False where the repeated prefix ends in text that needs a marker and can take none."""
    if shared < 0 or layout.rules.control not in MARKED:
        return True
    return layout.blocks[shared].markable or layout.blocks[shared].kind is not Kind.TEXT


@lru_cache(maxsize=64)
def _is_known(model: str) -> bool:
    return identify(model).family is not None
