"""The second value: the edits to make. Each step takes a `Planned`, and gives the next."""

from msgspec.structs import replace

from keepwarm.accounting.record import Flag
from keepwarm.engine import editing, replacing, retries, rollout, routing, threads
from keepwarm.engine.editing import edited, noted
from keepwarm.engine.keepalive import payback
from keepwarm.engine.keepalive.requests import can_ping
from keepwarm.engine.memory import Memory
from keepwarm.engine.services import Services
from keepwarm.engine.stabilize import forms, signed, splitting, stabilizer, stable_prefix
from keepwarm.engine.values import Parsed, Planned
from keepwarm.engine.viewing import foresee, looked_up, with_prompt
from keepwarm.planning.assessment import Assessment
from keepwarm.planning.decide import decide
from keepwarm.planning.fixed import fixed_plan
from keepwarm.planning.groups import toolset_of
from keepwarm.planning.lesson import Recipe
from keepwarm.planning.plan import Situation
from keepwarm.planning.reuse import reusable, reuse
from keepwarm.planning.suggestions import with_suggestions
from keepwarm.providers.rules import Control, Lifetime


def plan(services: Services, parsed: Parsed) -> Planned:
    """Never raises. In shadow or a rollout, every call is planned, and only some go as planned."""
    memory = services.memory
    untouched = Planned(
        parsed=parsed,
        document=parsed.document,
        prompt=parsed.view,
        recipe=retries.blank_recipe(parsed, services.settings),
    )
    if parsed.view is None:
        return untouched
    planned = _with_edits(services, untouched)
    if not parsed.projects:
        return planned
    try:
        real = planned
        if not _is_on(memory, parsed):
            real = signed.keep_form(services, untouched, is_on=False)
            real = replace(real, flags=(Flag.SHADOW,))
            if real.view.layout is planned.view.layout:
                real = replace(real, assessment=planned.assessment)
        return foresee(memory, looked_up(replace(real, if_on=planned), memory.entries))
    except Exception as error:
        services.notices.fault("A request was sent without cache metadata", error)
        return untouched


def next_try(services: Services, planned: Planned) -> Planned | None:
    """After `planned` was rejected: the request without its edits, or else in another form."""
    memory = services.memory
    try:
        instead = planned.plain or signed.next_form(services, planned)
        if instead is None:
            return None
        instead = replace(
            instead,
            flags=tuple(dict.fromkeys((*planned.flags, Flag.FALLBACK))),
            rejected=signed.to_blame(planned),
            first_try=planned if planned.edits and planned.if_on else None,
        )
        return foresee(memory, looked_up(instead, memory.entries))
    except Exception as error:
        services.notices.fault("A rejected request was not planned again", error)
        return planned.plain


def _is_on(memory: Memory, parsed: Parsed) -> bool:
    assert parsed.view is not None
    return not parsed.projects or rollout.is_on(memory, parsed, parsed.view.layout)


def _with_edits(services: Services, plain: Planned) -> Planned:
    """After a fault, the request goes without the edits that can be taken back."""
    memory, parsed = services.memory, plain.parsed
    try:
        if not parsed.editable:
            plain = signed.keep_form(services, plain, is_on=False)
            return foresee(memory, _observe(memory, plain))
        retry = retries.retry_of(memory, plain)
        first_try = retry.first_try if retry else None
        if first_try is None or not forms.has_form(first_try):
            imagined = not _is_on(memory, parsed)
            plain = signed.keep_form(services, plain, is_on=True, imagined=imagined)
        elif first_try.drops:
            plain = signed.let_drop(memory, plain)
        if first_try is None:
            plain = _pause(memory, plain)
        if parsed.left_to_proxy:
            # The proxy would ask for the usage too, but keep it to itself.
            planned = _finish(_observe(memory, plain), None)
            return foresee(memory, replace(planned, plain=plain if planned.edits else None))
        if plain.form:
            planned = plain
        elif first_try or signed.may_begin(parsed):
            planned = stable_prefix.split(memory, plain, first_try)
        else:
            planned = stable_prefix.locate(plain)
        if parsed.rules.binds_thinking:
            # Thinking is signed over the split text, so nothing may ever take the split back.
            plain = planned = replace(planned, edits=frozenset())
        with_reply = planned.view.layout.request
        if retry is not None:
            planned = retries.set_aside(memory, planned, retry.kept)
        planned = _repeat(services, planned, first_try) if first_try else _edit(services, planned)
        if retry is not None:
            with_reply = replacing.likewise(memory, planned, with_reply)
            planned = retries.put_back(memory, planned, with_reply, retry.kept)
        if planned.edits:
            return foresee(memory, replace(planned, plain=plain))
        return foresee(memory, replace(planned, document=plain.document))
    except Exception as error:
        services.notices.fault("A request was sent without cache metadata", error)
        return plain


def _edit(services: Services, planned: Planned) -> Planned:
    memory, parsed = services.memory, planned.parsed
    if services.settings.replace_markers and replacing.applies(planned):
        planned = replace(planned, replaces=True)
    if services.settings.stabilize and not signed.may_begin(parsed):
        planned = signed.stand_down(memory, planned)
    elif services.settings.stabilize == "split" and planned.form is None:
        planned = splitting.split(memory, planned)
    elif services.settings.stabilize and planned.form is None:
        repaired = stabilizer.repair(memory, planned)
        if repaired is None:  # it was stabilized before: a marker at its end would be on the note
            return _observe(memory, planned)
        stood_down = repaired.seen is None
        planned = repaired if stood_down else splitting.split(memory, repaired)
        planned = stabilizer.end_shared_text(planned)
    if planned.replaces:
        planned = replacing.take_out(memory, planned)
    if parsed.hints.cache is False:
        planned = editing.write_nothing(planned)
    elif planned.view.layout.blocks:
        planned = stabilizer.end_before_note(_choose_markers(services, planned))
        planned = routing.route(memory, editing.write_plan(planned))
    asks = services.settings.provider_diagnostics and parsed.rules.diagnoses
    previous = (parsed.before and parsed.before.reply) or ""
    return _finish(planned, previous if asks else None)


def _repeat(services: Services, planned: Planned, recipe: Recipe) -> Planned:
    """In place of `_edit`: just what was done to the first try of this request."""
    memory = services.memory
    planned = signed.repeat(memory, planned, recipe)
    planned = _observe(memory, replacing.take_out(memory, planned) if recipe.replaced else planned)
    planned = replace(planned, plan=retries.plan_from(recipe, planned.view.layout))
    return _finish(routing.route(memory, editing.write_plan(planned)), recipe.compared_with)


def _finish(planned: Planned, compared_with: str | None) -> Planned:
    """`compared_with` is the reply against which to ask for a diagnosis, or "" for a first turn."""
    dialect = planned.parsed.dialect
    if compared_with is not None:
        asking = dialect.ask_diagnosis(planned.json, compared_with or None)
        planned = edited(planned, editing.DIAGNOSTICS, asking)
        if editing.DIAGNOSTICS in planned.edits:
            planned = noted(planned, compared_with=compared_with)
    if planned.parsed.rules.asks_stream_usage:
        planned = edited(planned, editing.STREAM_USAGE, dialect.ask_usage(planned.json))
    return stabilizer.add_note(planned)


def _pause(memory: Memory, planned: Planned) -> Planned:
    """Leave out the kinds of edit that the provider has lately rejected."""
    parsed, layout = planned.parsed, planned.view.layout
    paused = memory.trust.paused(layout.cache, parsed.conversation.id, layout.prompt, parsed.at)
    if not paused:
        return planned
    planned = replace(planned, paused=paused, flags=(Flag.EDITS_OFF,))
    return with_prompt(memory, planned, planned.json)


def _observe(memory: Memory, planned: Planned) -> Planned:
    """A request that gets no plan still teaches, and can miss."""
    parsed, view = planned.parsed, planned.view
    if parsed.stateful or not view.layout.blocks:
        return planned
    situation = Situation(
        layout=view.layout, now=parsed.at, conversation=parsed.conversation.id, theirs=view.theirs
    )
    return replace(planned, assessment=memory.assess(situation))


def _choose_markers(services: Services, planned: Planned) -> Planned:
    memory, parsed = services.memory, planned.parsed
    if editing.REQUEST_MARKER in planned.paused:
        return replace(planned, plan=planned.view.their_plan)
    situation = _situation(services, planned)
    if parsed.stateful and parsed.in_thread and parsed.rules.control is Control.MARKERS:
        return replace(planned, plan=threads.plan_turn(parsed, situation))
    if parsed.stateful:
        return replace(planned, plan=replace(fixed_plan(situation), marks=()))
    last = memory.reusable.get(parsed.conversation.id)
    if last is not None and (chosen := reuse(last, situation)):
        return replace(
            planned, plan=chosen, reusable=last.after(situation, chosen), unassessed=situation
        )
    found = memory.assess(situation)
    weighed = with_suggestions(situation, found, memory.starts.get(found.app))
    if situation.ping_for:
        return _with_pings(memory, replace(planned, assessment=found), situation, weighed)
    chosen = decide(situation, weighed)
    return replace(
        planned, plan=chosen, assessment=found, reusable=reusable(situation, found, chosen)
    )


def _with_pings(
    memory: Memory, planned: Planned, situation: Situation, found: Assessment
) -> Planned:
    """Plans the call as if `keep_alive` were off too, to see what the pings really save."""
    toolset, other = toolset_of(found.app), looked_up(planned, memory.entries_unpinged)
    without = replace(situation, ping_for=0, held=other.view.held, anchor=_entry_to_read(other))
    balance = memory.balances.of(toolset, situation.now)
    situation = replace(situation, held_unpinged=without.held, goes_on=balance.goes_on)
    if not payback.may_ping(balance, situation):
        situation = replace(situation, ping_for=0)
    chosen = decide(situation, found)
    compared = payback.compare(toolset, situation, chosen, without, decide(without, found))
    return replace(planned, plan=chosen, unpinged=compared)


def _situation(services: Services, planned: Planned) -> Situation:
    """The question for the planner."""
    settings, parsed, view = services.settings, planned.parsed, planned.view
    explicit = parsed.dialect.is_explicit(planned.json)
    # A plan that counts on pings which are never sent would choose too short a lifetime.
    pinged = settings.keep_alive and can_ping(parsed, planned.json)
    return Situation(
        layout=view.layout,
        now=parsed.at,
        conversation=parsed.conversation.id,
        is_new=parsed.before is None and parsed.found_at is None,
        session=parsed.hints.session,
        theirs=view.theirs,
        suggested=replacing.suggested(planned),
        held=view.held,
        lifetime=_fixed_lifetime(services.memory, planned),
        stable=planned.stable,
        cut_ends=planned.cut_ends,
        anchor=_entry_to_read(planned),
        explicit=False
        if explicit is None and editing.EXPLICIT_MODE in planned.paused
        else explicit,
        retime=settings.retime_markers and editing.can_retime(planned),
        insist=bool(parsed.hints.cache),
        batch=settings.hold_parallel,
        ping_for=settings.keep_alive_idle_seconds if pinged else 0,
    )


def _entry_to_read(planned: Planned) -> int | None:
    layout, held = planned.view.layout, next(reversed(planned.view.held), None)
    turn = layout.previous_turn
    if turn is None or planned.parsed.found_at is not None or (held or -1) >= layout.messages.start:
        return held
    # Another machine may have served the last turn, and then it wrote where that turn ended.
    guess = layout.markable_before(turn + 1, layout.messages.start)
    return guess if guess is not None and layout.long_enough(guess) else held


def _fixed_lifetime(memory: Memory, planned: Planned) -> Lifetime | None:
    """None where the planner may choose."""
    parsed, view = planned.parsed, planned.view
    if view.their_plan.lifetime is not None:
        return view.their_plan.lifetime
    if editing.LONG_LIFETIME in planned.paused:
        return parsed.rules.lifetimes[0]
    if parsed.endpoint.ttl != "auto":
        return view.layout.lifetime(parsed.endpoint.ttl)
    short_billed = memory.short_billed.get(view.layout.cache, parsed.at) > parsed.at
    return parsed.rules.lifetimes[0] if short_billed else None
