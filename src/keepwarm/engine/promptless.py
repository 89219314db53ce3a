"""Requests that have no prompt to cache but may cost money, such as embeddings and polls."""

from collections.abc import Mapping
from functools import partial
from urllib.parse import urlsplit

from msgspec.structs import replace

from keepwarm.accounting.record import Flag, Record
from keepwarm.engine import background
from keepwarm.engine.answering import Answered, record_of
from keepwarm.engine.budgeting import bounds_by_size
from keepwarm.engine.call import Call
from keepwarm.engine.edits import Planned
from keepwarm.engine.meter import Meter
from keepwarm.engine.once import row_id
from keepwarm.engine.parsing import addressed
from keepwarm.engine.services import Services
from keepwarm.engine.values import Incoming, Parsed
from keepwarm.formats import stored_at
from keepwarm.formats.other import OTHER
from keepwarm.formats.reply import Reply


def watch(services: Services, incoming: Incoming) -> Call | None:
    """For a request that is no model call. None if it is of no interest. Never raises."""
    try:
        path = urlsplit(incoming.url).path.rstrip("/")
        if OTHER.serves(path):
            return OtherCall(services, addressed(services, incoming, OTHER))
        if stored := stored_at(path):
            dialect, name = stored
            return Retrieval(services, addressed(services, incoming, dialect), name)
    except Exception as error:
        services.notices.fault("A request was sent as it came, and not metered", error)
    return None


class Promptless(Call):
    """It leaves only the rows that `_account` makes."""

    def __init__(self, services: Services, parsed: Parsed) -> None:
        super().__init__(services, parsed.url, parsed.headers, parsed.body)
        self.parsed = parsed

    @property
    def metered(self) -> bool:
        return True

    def start(self, status: int, response_headers: Mapping[str, str]) -> None:
        self._status = status
        self._reply_headers = {name.lower(): value for name, value in response_headers.items()}
        if 200 <= status < 300 and self._meter is None:
            self._meter = self._new_meter()

    def finish(self) -> Record:
        if self._record is None:
            self._record = Record(id=self.parsed.id, at=self.parsed.at, status=self._status)
            if not self.ended:
                self.drain()
            self._record = self._account() or self._record
        return self._record

    def _new_meter(self) -> Meter | None:
        return Meter(self.parsed.dialect, self._reply_headers, False, self._services.notices)

    def _account(self) -> Record | None:
        raise NotImplementedError

    def _record_for(self, parsed: Parsed, reply: Reply | None) -> Record:
        answered = Answered(
            planned=Planned(parsed=parsed, document=None, prompt=None),
            seconds=max(0.0, self._services.clock() - parsed.at),
            status=self._status,
            headers=self._reply_headers,
            unsent=bool(self.unsent),
            compared=None,
            reply=reply,
            streamed=self._meter is not None and self._meter.streamed,
            size=0,
        )
        with self._services.memory.lock:
            record, _ = record_of(self._services, answered)
        record.request = None  # there is no prompt to capture
        return record


class Retrieval(Promptless):
    """Polls, resumes or cancels a stored reply."""

    def __init__(self, services: Services, parsed: Parsed, name: str) -> None:
        flags = (*parsed.flags, Flag.BACKGROUND)
        parsed = replace(parsed, id=row_id(services, parsed, name), flags=flags)
        if (begun := services.memory.begun.get(parsed.id)) is not None:
            parsed = background.on_behalf_of(parsed, begun)
        super().__init__(services, parsed)

    def _account(self) -> Record | None:
        if self._meter is None:
            return None
        services, parsed, reply = self._services, self.parsed, self._meter.reply
        record = self._record_for(parsed, reply)
        if reply.running or not reply.complete:
            return None
        self.run_errand(partial(background.collect, services, parsed, record, reply))
        return record if background.is_final(reply, record) else None


class OtherCall(Promptless):
    """To a model endpoint with no format of its own. It has a row, with or without a usage."""

    def __init__(self, services: Services, parsed: Parsed) -> None:
        self._path = urlsplit(parsed.url).path.rstrip("/")
        model = services.catalog.model(OTHER.model_of(self._path, parsed.body))
        limit = 0 if OTHER.embeds(self._path) else None
        super().__init__(services, replace(parsed, model=model, output_limit=limit))
        if OTHER.reports_usage(self._path):  # else its cost is unknown, before and after
            bounds = partial(bounds_by_size, parsed, limit)
            self.budget_hold = services.budgeting.hold_for(self.parsed, bounds)

    def _new_meter(self) -> Meter | None:
        if not OTHER.reports_usage(self._path):
            return None
        notices = self._services.notices
        return Meter(OTHER, self._reply_headers, False, notices, OTHER.framer(self._path))

    def _account(self) -> Record:
        reply = self._meter.reply if self._meter else None
        if reply is None and 200 <= (self._status or 0) < 300:
            reply = Reply(complete=True)  # its headers may still state a cost
        record = self._record_for(self.parsed, reply)
        if record.usage is None and record.reported_cost is None:
            record.flags += (Flag.UNMETERED,)
        if self.budget_hold is None and record.reported_cost is not None:
            budgeting = self._services.budgeting
            budgeting.assess(self.parsed, record)
            self.run_errand(partial(budgeting.count, [(self.parsed, record)]))
        if self._close(self.parsed, record):
            self._services.publish(record)
        return record
