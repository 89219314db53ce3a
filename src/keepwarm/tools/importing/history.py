"""Joins the logs' calls into conversations, and makes a record of each."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from keepwarm.accounting.miss import Cause
from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Flag, Record
from keepwarm.misses.loss import pricer
from keepwarm.providers.catalog import rules_for
from keepwarm.providers.rules import Rules
from keepwarm.tools.importing.logged import SUMMARY, Logged
from keepwarm.tools.importing.misses import Left, Shortfall, left_by


class History:
    def __init__(self, logs: Iterable[list[Logged]]) -> None:
        self.calls: dict[str, Logged] = {}
        self.unlogged: set[str] = set()  # sub-agents of which only a summary was found
        self.follows: dict[str, str | None] = {}  # by id, the call before it
        self._sub_agents: dict[str, dict[tuple[int, int, int], Logged]] = {}
        summaries = []
        # A resumed session copies the first one's lines: it begins no earlier, and ends later.
        logs = sorted(filter(None, logs), key=_span)
        self.shared_ids = _tell_apart([call for log in logs for call in log])
        self._ids = {call.name: call.id for log in logs for call in log}
        for log in logs:
            latest: dict[str, str] = {}
            for call in log:
                if call.id.endswith(SUMMARY):
                    summaries.append(call)
                else:
                    self._add(call, latest.get(call.thread))
                    latest[call.thread] = call.id
        for summary in summaries:
            self._add_summary(summary)

    def _add(self, call: Logged, follows: str | None) -> None:
        first = self.calls.setdefault(call.id, call)
        if first is call:
            self.follows[call.id] = follows
            if call.sub_agent:
                self._sub_agents.setdefault(call.thread, {})[call.inputs] = call
            return
        first.update(call)

    def _add_summary(self, summary: Logged) -> None:
        known = self._sub_agents.get(summary.thread)
        if known is None:
            self.unlogged.add(summary.thread)
        elif same := known.get(summary.inputs):
            self._add(replace(summary, id=same.id), None)
        else:
            last = max(known.values(), key=lambda call: call.at)
            self._add(replace(summary, model=last.model, at=max(summary.at, last.at)), last.id)

    def records(self, prices: PriceBook) -> Iterator[Record]:
        left: dict[str | None, Left] = {}
        conversations: dict[str | None, str] = {}
        rules: dict[tuple[str, str], Rules] = {}
        # OpenAI always caches. Behind another endpoint, only a read shows that anything does.
        caching = {
            (call.model, call.profile)
            for call in self.calls.values()
            if call.usage.cache_read or call.profile == "openai"
        }
        for call in self.calls.values():  # each comes after the one that it follows
            if (key := (call.model, call.profile)) not in rules:
                rules[key] = rules_for(call.model, profile=call.profile, dialect=call.dialect)
            follows = self.follows[call.id]
            before = left.get(follows)
            conversation = call.thread if call.sub_agent else conversations.get(follows)
            conversations[call.id] = conversation or call.session
            record = _record(call, conversations[call.id], prices)
            branch = left.get(self._ids.get(call.branch)) if call.branch else None
            read = call.first_turn.cache_read
            if before and not call.unbilled and (branch or before.tokens > read):
                _explain(record, call, Shortfall(call, before, branch, rules[key]))
            left[call.id] = left_by(call, before, rules[key], caches=key in caching)
            yield record


def _tell_apart(calls: list[Logged]) -> dict[str, str]:
    """Give calls that share an id their own. Returns the id that each had, by its new one."""
    first: dict[str, Logged] = {}
    shared = set()
    for call in calls:
        other = first.setdefault(call.id, call)
        if other.own_id != call.own_id and other.differs_from(call):
            shared.add(call.id)
        elif not any(other.inputs):
            first[call.id] = call
    had = {}
    for call in calls:
        if call.id in shared and call.own_id:
            had[call.own_id], call.id = call.id, call.own_id
    return had


def _span(log: list[Logged]) -> tuple[float, float]:
    return min(call.at for call in log), max(call.at for call in log)


def _record(call: Logged, conversation: str, prices: PriceBook) -> Record:
    return Record(
        id=call.id,
        at=call.at,
        provider=call.profile,
        profile=call.profile,
        dialect=call.dialect,
        model=call.model,
        service_tier=call.service_tier,
        region=call.region,
        fees=call.fees,
        account=call.agent,
        conversation=conversation,
        session=call.session,
        status=200,
        streamed=True,
        partial=not call.final,
        flags=(Flag.IMPORTED, Flag.UNBILLED) if call.unbilled else (Flag.IMPORTED,),
        usage=call.usage,
        other_models=call.other_models,
        baseline=call.usage,  # keepwarm had no part in it
        estimated_input=call.usage.total_input,
        shared_tokens=call.usage.cache_read,
        prices=prices,
    )


def _explain(record: Record, call: Logged, shortfall: Shortfall) -> None:
    record.miss = miss = shortfall.miss()
    if miss is not None:
        miss.price = pricer(record, call.usage, miss.lost_tokens)
        if miss.cause is Cause.EXPIRED:
            record.shared_tokens = max(record.shared_tokens, shortfall.readable())
