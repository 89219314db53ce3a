"""The second value: the edits to make. Each step takes a `Planned`, and gives the next."""

from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.cache.layout import Marker, Marking
from keepwarm.engine import editing, replacing, retries, rollout
from keepwarm.engine.editing import edited, noted
from keepwarm.engine.keepalive.requests import can_ping
from keepwarm.engine.memory import Memory
from keepwarm.engine.services import Services
from keepwarm.engine.stabilize import forms, signed, splitting, stabilizer, stable_prefix
from keepwarm.engine.stabilize.repairs import Recipe
from keepwarm.engine.values import Parsed, Planned
from keepwarm.planning import search
from keepwarm.planning.decisions import Question, StandDown
from keepwarm.planning.search import Limits
from keepwarm.providers.rules import Control, Lifetime

STOOD_DOWN = {
    StandDown.UNREAD: Flag.STOOD_DOWN_UNREAD,
    StandDown.LOSSES: Flag.STOOD_DOWN_LOSSES,
    StandDown.RISK: Flag.STOOD_DOWN_RISK,
}


def plan(services: Services, parsed: Parsed) -> Planned:
    """Never raises. In shadow or a rollout, every call is planned, and only some go as planned."""
    planned = untouched = _untouched(services, parsed)
    if parsed.prompt is None:
        return untouched
    try:
        is_on = (
            not parsed.projects or parsed.kind == "warm" or rollout.is_on(services.memory, parsed)
        )
        planned, retry = _least(services, untouched, is_on=True, imagined=not is_on)
        wanted = _with_edits(services, planned, retry, is_on)
        decision = wanted.decision
        assert decision is not None
        if not is_on:
            planned, _ = _least(services, untouched, is_on=False)
            planned = replace(planned, flags=(Flag.SHADOW,), projected_form=forms.form_of(wanted))
        elif reason := decision.stood_down:
            planned = replace(planned, flags=(*planned.flags, STOOD_DOWN[reason]))
            # It keeps its routing key, which costs nothing and leads to the same cache.
            planned = _ask_usage(editing.route(services.memory, planned))
            if reason is not StandDown.RISK or not services.settings.hold_parallel:
                services.notices.once(
                    f"keepwarm has stood down for some calls to {parsed.model!r}, since "
                    f"{reason.value}. They go as they came, until it can afford to try again."
                )
        else:
            planned = wanted if wanted.edits else replace(wanted, document=planned.document)
        planned = replace(planned, decision=decision, seen=wanted.seen, studied=wanted.studied)
        return _staked(services.memory, planned)
    except Exception as error:
        services.notices.fault("A request was sent without cache metadata", error)
        return planned


def next_try(services: Services, rejected: Planned) -> Planned | None:
    """After a rejection: the request without its edits, or else in another form."""
    try:
        untouched = _untouched(services, rejected.parsed)
        if rejected.edits:
            instead: Planned | None = _least(services, untouched, is_on=True)[0]
        else:
            instead = signed.next_form(services, untouched, rejected)
    except Exception as error:
        services.notices.fault("A rejected request was not planned again", error)
        instead = untouched if rejected.edits else None
    if instead is None:
        return None
    flags = tuple(dict.fromkeys((*rejected.flags, Flag.FALLBACK)))
    blamed, decision = signed.to_blame(rejected), rejected.decision
    return _staked(
        services.memory, replace(instead, flags=flags, rejected=blamed, decision=decision)
    )


def _untouched(services: Services, parsed: Parsed) -> Planned:
    recipe = retries.blank_recipe(parsed, services.settings)
    return Planned(parsed=parsed, document=parsed.document, prompt=parsed.prompt, recipe=recipe)


def _staked(memory: Memory, planned: Planned) -> Planned:
    if planned.decision is not None:
        memory.planner.stake(planned.decision, planned.layout, planned.marking)
    return planned


def _least(
    services: Services, planned: Planned, *, is_on: bool, imagined: bool = False
) -> tuple[Planned, retries.Retry | None]:
    """The request with only the edits that can never be taken back: those that are signed over."""
    memory, parsed = services.memory, planned.parsed
    if not (is_on and parsed.editable):
        return signed.keep_form(services, planned, is_on=False), None
    retry = retries.retry_of(memory, planned)
    first_try = retry.first_try if retry else None
    if first_try is None or not forms.has_form(first_try):
        planned = signed.keep_form(services, planned, is_on=True, imagined=imagined)
    elif first_try.drops:
        planned = signed.let_drop(memory, planned)
    if first_try is None:
        planned = _pause(memory, planned)
    if parsed.rules.binds_thinking and not parsed.left_to_proxy:
        planned = replace(_cut_at_hint(memory, planned, first_try), edits=frozenset())
    return planned, retry


def _cut_at_hint(memory: Memory, planned: Planned, first_try: Recipe | None) -> Planned:
    if planned.form:
        return planned
    if first_try or signed.may_begin(planned.parsed):
        return stable_prefix.split(memory, planned, first_try)
    return stable_prefix.locate(planned)


def _pause(memory: Memory, planned: Planned) -> Planned:
    """Leave out the kinds of edit that the provider has lately rejected."""
    parsed, layout = planned.parsed, planned.layout
    paused = memory.trust.paused(layout.cache, parsed.conversation.id, layout.prompt, parsed.at)
    if not paused:
        return planned
    planned = replace(planned, paused=paused, flags=(Flag.EDITS_OFF,))
    return editing.with_prompt(memory, planned, planned.json)


def _with_edits(
    services: Services, planned: Planned, retry: retries.Retry | None, is_on: bool
) -> Planned:
    memory, parsed = services.memory, planned.parsed
    if not parsed.editable or parsed.left_to_proxy:
        planned = _decide(services, planned, is_on, planned.marking)
        # A proxy would ask for the usage too, but keep it to itself.
        return _ask_usage(planned) if parsed.editable else planned
    first_try = retry.first_try if retry else None
    if not parsed.rules.binds_thinking:
        planned = _cut_at_hint(memory, planned, first_try)
    if retry is None:
        return _edit(services, planned, is_on)
    whole, planned = planned.layout.request, retries.set_aside(memory, planned, retry.kept)
    if first_try is None:
        planned = _edit(services, planned, is_on)
    else:
        planned = _repeat(services, planned, first_try, is_on)
    return retries.put_back(memory, planned, replacing.likewise(memory, planned, whole), retry.kept)


def _edit(services: Services, planned: Planned, is_on: bool) -> Planned:
    memory, settings, parsed = services.memory, services.settings, planned.parsed
    if settings.replace_markers and replacing.applies(planned):
        planned = replace(planned, replaces=True)
    if settings.stabilize and not signed.may_begin(parsed):
        planned = signed.stand_down(memory, planned)
    elif settings.stabilize == "split" and planned.form is None:
        planned = splitting.split(memory, planned)
    elif settings.stabilize and planned.form is None:
        repaired = stabilizer.repair(memory, planned)
        if repaired is None:  # it was stabilized before: a marker at its end would be on the note
            return _decide(services, planned, is_on, planned.marking)
        planned = repaired if repaired.seen is None else splitting.split(memory, repaired)
        planned = stabilizer.end_shared_text(planned)
    if planned.replaces:
        planned = replacing.take_out(memory, planned)
    planned = editing.write_marking(_decide(services, planned, is_on, _given(services, planned)))
    if parsed.hints.cache is not False and planned.layout.blocks:
        planned = editing.route(memory, planned)
    asks = settings.provider_diagnostics and parsed.rules.diagnoses
    return _finish(planned, ((parsed.before and parsed.before.reply) or "") if asks else None)


def _repeat(services: Services, planned: Planned, recipe: Recipe, is_on: bool) -> Planned:
    """In place of `_edit`: just what was done to the first try of this request."""
    memory = services.memory
    planned = signed.repeat(memory, planned, recipe)
    planned = replacing.take_out(memory, planned) if recipe.replaced else planned
    marking = retries.marking_from(recipe, planned.layout)
    planned = editing.write_marking(_decide(services, planned, is_on, marking, is_bound=True))
    return _finish(editing.route(memory, planned), recipe.compared_with)


def _finish(planned: Planned, compared_with: str | None) -> Planned:
    """`compared_with` is the reply against which to ask for a diagnosis, or "" for a first turn."""
    if compared_with is not None:
        asking = planned.parsed.dialect.ask_diagnosis(planned.json, compared_with or None)
        planned = edited(planned, editing.DIAGNOSTICS, asking)
        if editing.DIAGNOSTICS in planned.edits:
            planned = noted(planned, compared_with=compared_with)
    return stabilizer.add_note(_ask_usage(planned))


def _ask_usage(planned: Planned) -> Planned:
    if not planned.parsed.rules.asks_stream_usage:
        return planned
    return edited(planned, editing.STREAM_USAGE, planned.parsed.dialect.ask_usage(planned.json))


# The question for the planner


def _decide(
    services: Services, planned: Planned, is_on: bool, given: Marking | None, is_bound: bool = False
) -> Planned:
    """A request whose marking is `given` still teaches, and can miss."""
    memory, parsed, layout = services.memory, planned.parsed, planned.layout
    if planned.note is not None:
        apart = layout.apart + round(len(planned.note.text) / parsed.rules.tokens.prose)
        layout = layout.counted(layout.counts, layout.scale, apart)
    question = Question(
        at=parsed.at,
        sender=memory.sender_of(layout, parsed.account),
        conversation="" if parsed.hints.cache is False else parsed.conversation.id,
        own=parsed.layout,
        layout=layout,
        limits=Limits(lifetimes=parsed.rules.lifetimes) if given else _limits(services, planned),
        is_on=is_on,
        projects=parsed.projects,
        given=given,
        is_bet=is_bound or parsed.hints.cache is not None,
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
    if not layout.blocks or editing.REQUEST_MARKER in planned.paused:
        return theirs
    if not parsed.stateful:
        return None
    lifetimes = _lifetimes(planned)
    if parsed.in_thread and parsed.rules.control is Control.MARKERS:
        if parsed.thread is None or parsed.thread.automatic:
            return theirs  # its slots may all be taken, or none is needed
        idle = parsed.at - parsed.before.at if parsed.before else 0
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
    hinted = (*planned.cut_ends, planned.stable, *(marker.index for marker in replaced))
    # A plan that counts on pings which are never sent would choose too short a lifetime.
    is_pinged = settings.keep_alive and parsed.kind == "call" and can_ping(parsed, planned.json)
    return Limits(
        lifetimes=_lifetimes(planned),
        explicit=_explicit(planned),
        may_retime=settings.retime_markers and editing.can_retime(planned),
        is_whole=bool(parsed.hints.cache),
        hinted=tuple(at for at in hinted if at is not None and at >= 0),
        ping_for=settings.keep_alive_idle_seconds if is_pinged else 0,
    )


def _explicit(planned: Planned) -> bool | None:
    """None where the planner may choose."""
    if (said := planned.parsed.dialect.is_explicit(planned.json)) is not None:
        return said
    if editing.EXPLICIT_MODE in planned.paused:
        return False
    return True if planned.note else None  # the provider's own breakpoint would land on the note


def _lifetimes(planned: Planned) -> tuple[Lifetime, ...]:
    """Those that may be asked for."""
    parsed, layout = planned.parsed, planned.layout
    if layout.theirs.lifetime is not None:
        return (layout.rules.lifetime(layout.theirs.lifetime.name),)
    if editing.LONG_LIFETIME in planned.paused:
        return layout.rules.lifetimes[:1]
    if parsed.endpoint.ttl != "auto":
        return (layout.rules.lifetime(parsed.endpoint.ttl),)
    # A longer lifetime has the provider keep the prompt for longer.
    return layout.rules.lifetimes[: 1 if parsed.dialect.forbids_storing(planned.json) else None]
