"""Chooses the edits for a parsed request, and what to send instead if they are rejected.

`plan` is the way in. Each of its steps takes a `Planned` and returns one with more edits.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.cache.tree import World
from keepwarm.engine import edits, rollout, signed, stable_prefix, trims
from keepwarm.engine.editing import apply, first_turns, laid_out, marking_in, offer
from keepwarm.engine.edits import (
    AddNote,
    AddRoutingKey,
    AskDiagnosis,
    AskUsage,
    Cut,
    Mark,
    Planned,
    Stored,
    Unmark,
    last_asked,
)
from keepwarm.engine.keepalive.requests import can_ping
from keepwarm.engine.memory import Memory
from keepwarm.engine.services import Services
from keepwarm.engine.stabilize import rearranging, splitting
from keepwarm.engine.values import Parsed
from keepwarm.formats.base import MARKED, REQUEST_MARKER_PATH
from keepwarm.formats.reader import HEAD_BYTES
from keepwarm.planning import search
from keepwarm.planning.decisions import Question, StandDown
from keepwarm.planning.search import Limits
from keepwarm.providers.rules import Control, Lifetime, Routing

STOOD_DOWN = {
    StandDown.UNREAD: Flag.STOOD_DOWN_UNREAD,
    StandDown.LOSSES: Flag.STOOD_DOWN_LOSSES,
    StandDown.RISK: Flag.STOOD_DOWN_RISK,
}
_SPARED_CUTS = 2  # of each text


class FirstTry(NamedTuple):
    """A retry that redeems a token must have its first try's prompt, and so the same edits."""

    edits: tuple[Stored, ...] | None  # None if a machine that shares nothing made it
    turns: int  # how many messages it most likely had. A retry can add the reply so far


def plan(services: Services, parsed: Parsed) -> Planned:
    """Never raises. In shadow or a rollout, every call is planned, and only some go as planned."""
    memory = services.memory
    planned = untouched = _untouched(parsed)
    if parsed.prompt is None:
        return untouched
    try:
        is_on = not parsed.projects or parsed.kind == "warm" or rollout.is_on(memory, parsed)
        token = parsed.dialect.redeems(untouched.json) if parsed.is_ours_to_edit else None
        first_try = _first_try(memory, parsed, token) if token else None
        if is_on:
            planned = least = _least(services, untouched, first_try)
        else:
            planned = signed.keep_form(services, untouched, is_on=False)
            least = _least(services, untouched, first_try, imagined=True)
        wanted = _wanted(services, least, first_try, is_on)
        decision = wanted.decision
        assert decision is not None
        if not is_on:
            planned = replace(planned, flags=(Flag.SHADOW,), projected_form=signed.form_of(wanted))
            if wanted.deferral and decision.options[World.PROJECTED].layout is wanted.layout:
                planned = replace(planned, deferral=wanted.deferral)
        elif decision.stood_down:
            planned = _stand_down(services, least, decision.stood_down)
        else:
            planned = wanted
        planned = replace(planned, watched=wanted.watched, outlined=wanted.outlined)
        return _staked(memory, replace(planned, decision=decision))
    except Exception as error:
        services.notices.fault("A request was sent without cache metadata", error)
        return planned


def next_try(services: Services, rejected: Planned) -> Planned | None:
    """After a rejection: the request with a shorter list of edits, or else in another form."""
    untouched, blamed = _untouched(rejected.parsed), rejected.kinds
    instead: Planned | None
    try:
        if blamed:
            fixed = filter(rejected.is_fixed, rejected.edits)
            instead = apply(services.memory, replace(untouched, form=rejected.form), *fixed)
        else:
            instead = signed.next_form(services, untouched, rejected)
    except Exception as error:
        services.notices.fault("A rejected request was not planned again", error)
        instead = untouched if blamed else None
    if instead is None:
        return None
    if rejected.form is None and signed.is_signed(rejected.parsed):
        blamed = frozenset()  # the fault may be that its thinking was signed without them
    flags = tuple(dict.fromkeys((*rejected.flags, Flag.FALLBACK)))
    instead = replace(instead, flags=flags, rejected=blamed, decision=rejected.decision)
    return _staked(services.memory, instead)


def _untouched(parsed: Parsed) -> Planned:
    return Planned(parsed=parsed, document=parsed.document, prompt=parsed.prompt)


def _first_try(memory: Memory, parsed: Parsed, token: str) -> FirstTry | None:
    """Equal prompts can have had different edits, so it is first looked up with its token."""
    layout, tries = parsed.layout, memory.past_edits.tries
    if not layout.messages:
        return None
    asked, redeemed = last_asked(layout), memory.keyed(parsed.account, token)
    prompts = [parsed.prompt_name(end) for end in range(layout.last, asked - 1, -1)]
    names = [*(prompt ^ redeemed for prompt in prompts), *prompts]
    stored = next((tries[name] for name in names if name in tries), None)
    return FirstTry(stored, layout.blocks[asked].item + 1)


def _staked(memory: Memory, planned: Planned) -> Planned:
    """Tell the planner what really goes, so that its risk counts against the balance."""
    if planned.decision is not None:
        memory.planner.commit(planned.decision, planned.layout, planned.marking)
    if planned.ours not in (None, planned.parsed.layout.theirs):
        memory.marked.put(planned.layout.prompt, planned.marking)
    return planned


def _least(
    services: Services, planned: Planned, first_try: FirstTry | None, imagined: bool = False
) -> Planned:
    """The request with only the edits that can never be taken back: those that are signed over."""
    memory, parsed = services.memory, planned.parsed
    stored = first_try.edits if first_try else None
    if stored and any(edit.is_visible for edit in stored):
        return apply(memory, planned, *filter(planned.is_fixed, stored))
    if parsed.rules.binds_thinking:
        planned = signed.keep_form(services, planned, is_on=parsed.editable, imagined=imagined)
    if stored is not None or not parsed.editable:
        return planned
    scope = planned.layout.cache, parsed.conversation.id, planned.layout.prompt
    if paused := memory.trust.paused(*scope, parsed.at):
        planned = laid_out(memory, replace(planned, paused=paused, flags=(Flag.EDITS_OFF,)))
    if parsed.hints.stable_prefix and parsed.rules.binds_thinking and parsed.is_ours_to_edit:
        may_cut = planned.form is None and signed.may_begin(parsed)
        planned = stable_prefix.follow(memory, planned, may_cut=may_cut)
    return planned


def _wanted(
    services: Services, planned: Planned, first_try: FirstTry | None, is_on: bool
) -> Planned:
    """The request with all the edits that keepwarm would like to make."""
    memory, parsed = services.memory, planned.parsed
    if not parsed.is_ours_to_edit:
        return _ask_usage(memory, _decide(services, planned, is_on, planned.marking))
    if first_try is None:
        return _choose(services, planned, is_on)
    if (stored := first_try.edits) is None:  # the same rules are the best guess at what it had
        stored = _choose(services, first_turns(memory, planned, first_try.turns), is_on).repeated
    if services.settings.defer_trims:
        planned = trims.repeat(memory, planned, first_try.turns)
    planned = apply(memory, planned, *(edit for edit in stored if not planned.is_fixed(edit)))
    sent = memory.reader.read(parsed.dialect, planned.json, parsed.rules)
    marking = marking_in(parsed.dialect, sent, parsed.rules)
    planned = _decide(services, planned, is_on, marking, is_bound=True)
    return _finish(memory, planned)


def _choose(services: Services, planned: Planned, is_on: bool) -> Planned:
    memory, settings, parsed = services.memory, services.settings, planned.parsed
    if parsed.hints.stable_prefix and not parsed.rules.binds_thinking:
        planned = stable_prefix.follow(memory, planned, may_cut=True)
    unmarks = settings.replace_markers and _may_unmark(planned)
    edit = partial(_edit_prompt, services, unmarks=unmarks)
    edited = trims.defer(memory, planned, edit) if settings.defer_trims else edit(planned)
    if edited is None:  # it was stabilized before, so a marker at its end would be on the note
        return _decide(services, planned, is_on, planned.marking)
    planned = edited
    planned = _decide(services, planned, is_on, _given(services, planned))
    planned = apply(memory, planned, Mark.of(planned.layout, planned.marking))
    if settings.provider_diagnostics and parsed.rules.diagnoses:
        reply = parsed.before.reply if parsed.before else None
        planned = offer(memory, planned, AskDiagnosis(reply))
    return _finish(memory, planned)


def _edit_prompt(services: Services, planned: Planned, *, unmarks: bool) -> Planned | None:
    """By `stabilize` and `replace_markers`. None if keepwarm has stabilized it before."""
    memory, settings = services.memory, services.settings
    if settings.stabilize and not signed.may_begin(planned.parsed):
        planned = signed.decline(memory, planned)
    elif settings.stabilize and planned.form is None:  # else its signed form has settled them
        if settings.stabilize is True:
            if (moved := rearranging.rearrange(memory, planned, unmarks=unmarks)) is None:
                return None
            planned = moved
        planned = splitting.split(memory, planned, unmarks=unmarks)
    return apply(memory, planned, Unmark()) if unmarks else planned


def _may_unmark(planned: Planned) -> bool:
    """Only where keepwarm can place markers of its own instead, or none is wanted."""
    parsed, layout = planned.parsed, planned.layout
    if parsed.hints.cache is False:
        return planned.paused.isdisjoint((edits.REPLACING, edits.EXPLICIT_MODE))
    # Their markers are known to be accepted, and the planner cannot see what the provider keeps.
    if planned.paused or parsed.stateful or parsed.in_thread:
        return False
    if parsed.dialect.only_warms(planned.json):  # to write them is all that it is for
        return False
    if parsed.rules.control is Control.REQUEST_MARKER:
        return layout.theirs.lifetime is not None
    can_mark = layout.markable_before(len(layout.blocks)) is not None
    return bool(layout.theirs.markers) and parsed.rules.control in MARKED and can_mark


def _stand_down(services: Services, least: Planned, reason: StandDown) -> Planned:
    """Leave out the optional edits, bar the routing key, which is free and keeps the same cache."""
    if reason is not StandDown.RISK or not services.settings.hold_parallel:
        services.notices.once(
            f"keepwarm has stood down for some calls to {least.parsed.model!r}, since "
            f"{reason.value}. They go as they came, until it can afford to try again."
        )
    return _finish(services.memory, replace(least, flags=(*least.flags, STOOD_DOWN[reason])))


def _finish(memory: Memory, planned: Planned) -> Planned:
    """Add the edits that are never stored, as they follow from the request and its other edits."""
    if (key := _routing_key(memory, planned)) is not None:
        planned = offer(memory, planned, AddRoutingKey(key))
    planned = _ask_usage(memory, planned)
    return apply(memory, planned, AddNote(planned.note)) if planned.note else planned


def _ask_usage(memory: Memory, planned: Planned) -> Planned:
    """Also where edits are left to a proxy, which would ask too, but keep the usage to itself."""
    asks = planned.parsed.editable and planned.parsed.rules.asks_stream_usage
    return offer(memory, planned, AskUsage()) if asks else planned


# Keys that steer calls with a common prefix to the machine that holds it


def _routing_key(memory: Memory, planned: Planned) -> str | None:
    parsed, layout = planned.parsed, planned.layout
    if parsed.rules.routing is Routing.NONE or not parsed.is_ours_to_edit:
        return None
    if parsed.hints.cache is False or not layout.blocks:
        return None
    if parsed.stateful:  # the prefix is out of sight, so only its earlier key is any use
        return parsed.conversation.key
    host = parsed.endpoint.origin  # and not the account, since several keys may share one cache
    if parsed.rules.routing is Routing.PREFIX_KEY:
        name = f"kw-{memory.keyed(host, parsed.model, _heads(layout, planned.shared_end)):016x}"
        return memory.conversations.key_for(name, parsed.conversation, parsed.at)
    # Every worker derives this name alike for all of a conversation's turns.
    first = [block.chain for block in layout.blocks[layout.messages.start :][:1]]
    return f"kw-{memory.keyed(host, parsed.hints.session or first):016x}"


def _heads(layout: Layout, stable: int | None) -> list[int]:
    """Hashes of how the prompt opens.

    They cover less than any provider's minimum, so that requests which could share a cache
    entry always share a name, whatever changes further on.
    """
    opening = layout.messages.start if stable is None else stable + 1
    heads: list[int] = []
    for block in layout.blocks[: opening or 1]:
        heads.append(block.head)
        if block.size >= HEAD_BYTES:
            break
    return heads


# The question for the planner


def _decide(
    services: Services, planned: Planned, is_on: bool, given: Marking | None, is_bound: bool = False
) -> Planned:
    """A request whose marking is `given` still teaches, and can miss."""
    memory, parsed, layout = services.memory, planned.parsed, planned.layout
    own = parsed.layout  # its lines may look like another application's, until they are moved
    if planned.note is not None:
        apart = layout.apart + round(len(planned.note.text) / parsed.rules.tokens.prose)
        layout = layout.counted(layout.counts, layout.scale, apart)
    question = Question(
        at=parsed.at,
        caller=memory.caller_of(layout, parsed.account),
        conversation="" if parsed.hints.cache is False else parsed.conversation.id,
        own=own if own.scale == layout.scale else own.counted(own.counts, layout.scale),
        layout=layout,
        limits=Limits(lifetimes=parsed.rules.lifetimes) if given else _limits(services, planned),
        is_on=is_on,
        projects=parsed.projects,
        given=given,
        is_bet=is_bound or parsed.hints.cache is not None,
        debt=planned.deferral.debt if planned.deferral else 0,
        unseen=parsed.conversation.stored if parsed.stateful else None,
    )
    decision = memory.planner.decide(question)
    marking = decision.wanted.marking if decision.wanted.layout is layout else layout.theirs
    return replace(planned, prompt=layout, decision=decision, ours=marking)


def _given(services: Services, planned: Planned) -> Marking | None:
    """The marking, where there is nothing to weigh."""
    parsed, layout = planned.parsed, planned.layout
    theirs = layout.theirs
    if parsed.hints.cache is False:  # a provider that writes unasked is told not to, if it can be
        is_open = parsed.rules.control is Control.BREAKPOINTS and _explicit(planned) is not False
        return replace(theirs, explicit=theirs.explicit or is_open)
    if not layout.blocks or edits.REQUEST_MARKER in planned.paused:
        return theirs
    if theirs.markers and services.memory.marked.get(layout.prompt) == theirs:
        return theirs  # it is keepwarm's own result, being prepared again
    if not parsed.stateful:
        return None
    lifetimes = _lifetimes(planned)
    if parsed.in_thread and parsed.rules.control is Control.MARKERS:
        if parsed.thread is None or parsed.thread.automatic:
            return theirs  # its slots may all be taken, or none is needed
        idle = parsed.at - parsed.before.fingerprint.at if parsed.before else 0
        lasting = [
            each for each in lifetimes if each.seconds > idle or parsed.endpoint.ttl != "auto"
        ]
        held = [Marker(-1, parsed.rules.lifetime(name)) for name in parsed.thread.markers]
        return search.thread_turn(layout, held, lasting[0]) if lasting else theirs
    if parsed.rules.control in (Control.MARKERS, Control.OPTIONAL_MARKERS) or theirs.markers:
        return theirs
    return replace(theirs, lifetime=theirs.lifetime or lifetimes[0])


def _limits(services: Services, planned: Planned) -> Limits:
    settings, parsed = services.settings, planned.parsed
    replaced = planned.replaced.markers if planned.replaced else ()
    hinted = (*_cut_ends(planned), planned.shared_end, *(marker.index for marker in replaced))
    # A plan that counts on pings which are never sent would choose too short a lifetime.
    is_pinged = settings.keep_alive and parsed.kind == "call" and can_ping(parsed, planned.json)
    return Limits(
        lifetimes=_lifetimes(planned),
        explicit=_explicit(planned),
        may_retime=settings.retime_markers and _can_retime(planned),
        is_whole=bool(parsed.hints.cache),
        hinted=tuple(at for at in hinted if at is not None and 0 <= at <= planned.layout.last),
        ping_for=settings.keep_alive_idle_seconds if is_pinged else 0,
    )


def _cut_ends(planned: Planned) -> Iterator[int]:
    """The blocks that end at each text's last cuts, which get a marker where that is free."""
    for edit in planned.edits:
        if isinstance(edit, Cut) and not edit.is_hinted:
            for index in reversed(edit.cuts):
                yield from edit.blocks(index)[-2::-1][:_SPARED_CUTS]


def _can_retime(planned: Planned) -> bool:
    """Only if all of the caller's markers can be, or their order could end up illegal."""
    parsed, theirs, request = planned.parsed, planned.layout.theirs.markers, planned.layout.request
    if parsed.in_thread:  # its other markers are on the server, or yet to come
        return False
    if parsed.rules.control not in (Control.MARKERS, Control.OPTIONAL_MARKERS):
        return False
    if edits.RETIMING in planned.paused or len(theirs) > parsed.rules.max_markers:
        return False
    paths = {parsed.dialect.marker_path(request, at) for at, _ in request.markers if at >= 0}
    if len(theirs) > len(request.markers) and theirs[0].index >= 0:
        paths.add(REQUEST_MARKER_PATH)
    return sum(isinstance(request.document.get(*path), dict) for path in paths) == len(theirs)


def _explicit(planned: Planned) -> bool | None:
    """None where the planner may choose."""
    if (said := planned.parsed.dialect.is_explicit(planned.json)) is not None:
        return said
    if edits.EXPLICIT_MODE in planned.paused:
        return False
    return True if planned.note else None  # the provider's own breakpoint would land on the note


def _lifetimes(planned: Planned) -> tuple[Lifetime, ...]:
    """Those that may be asked for."""
    parsed, layout = planned.parsed, planned.layout
    if layout.theirs.lifetime is not None:
        return (layout.rules.lifetime(layout.theirs.lifetime.name),)
    if edits.LONG_LIFETIME in planned.paused:
        return layout.rules.lifetimes[:1]
    if parsed.endpoint.ttl != "auto":
        return (layout.rules.lifetime(parsed.endpoint.ttl),)
    # A longer lifetime has the provider keep the prompt for longer.
    return layout.rules.lifetimes[: 1 if parsed.dialect.forbids_storing(planned.json) else None]
