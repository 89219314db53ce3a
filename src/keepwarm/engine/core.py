"""The core that every way in shares. It touches no file, socket or thread."""

import time
from collections.abc import Callable, Mapping
from os import urandom
from threading import RLock
from urllib.parse import SplitResult, urlsplit

from msgspec import DecodeError
from msgspec.structs import replace

from keepwarm.accounting.budgets import Counters, Spending
from keepwarm.accounting.events import Event, LedgerReconciled, Subscriber, TokenUsage
from keepwarm.accounting.prices import PriceBook
from keepwarm.accounting.record import Flag, Record
from keepwarm.dialects import dialect_for
from keepwarm.dialects.base import Dialect
from keepwarm.dialects.document import Document
from keepwarm.engine import accounts
from keepwarm.engine.call import Call
from keepwarm.engine.draft import Draft
from keepwarm.engine.faults import Notices
from keepwarm.engine.hinting import HEADER_PREFIX, NO_HINTS, Hints, hints_for
from keepwarm.engine.lineage import Conversation
from keepwarm.engine.memory import Memory
from keepwarm.engine.meter import Meter
from keepwarm.engine.preparing import Preparation
from keepwarm.engine.settling import describe_reply, describe_request
from keepwarm.engine.trust import Edits
from keepwarm.errors import BudgetExceeded
from keepwarm.providers.catalog import Catalog
from keepwarm.settings import Settings

# An engine that is given no secret stores nothing. All such engines derive the same routing
# keys, as the workers of one program must.
_NO_SECRET = b"keepwarm"


class Engine:
    """Prepares requests and accounts for their replies. Safe to share between threads."""

    def __init__(
        self,
        settings: Settings | None = None,
        clock: Callable[[], float] = time.time,
        *,
        secret: bytes | None = None,
        counters: Counters | None = None,
    ) -> None:
        self.settings = settings = settings or Settings()
        self.clock = clock
        self.notices = Notices()
        self._catalog = Catalog(settings)
        self._prices = PriceBook(settings)
        self._spending = Spending(settings.budgets, counters)
        self._memory = Memory(settings, secret or (settings.secret or "").encode() or _NO_SECRET)
        self._subscribers: dict[bytes, Subscriber] = {}
        self._lock = RLock()

    def prepare(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        *,
        hints: Hints = NO_HINTS,
        account: str | None = None,
    ) -> Call:
        """The call to send in place of this request. Raises nothing but `BudgetExceeded`.

        `hints` fill in for those that the headers and the enclosing `hints()` block leave out.
        `account` stands for the credential when the headers do not hold it yet.
        """
        lowered = {name.lower(): value for name, value in headers.items()}
        sealed = accounts.signed_headers(lowered)
        outgoing = {
            name: value
            for name, value in headers.items()
            if not name.lower().startswith(HEADER_PREFIX) or name.lower() in sealed
        }
        try:
            address = urlsplit(url)
            path = address.path.rstrip("/")
            dialect = dialect_for(path) if body else None
            if dialect is not None:
                document = self._parse(body)
                draft = self._draft(url, address, dialect, document, lowered, hints, account)
                editable = draft.endpoint.edits and dialect.editable(path) and not draft.flags
                call = self._call(url, outgoing, lowered, body, draft, document, editable)
                session = draft.hints.session or draft.conversation.id
                self._spending.check(session=session, tenant=draft.hints.tenant, now=draft.at)
                return call
        except BudgetExceeded:
            raise
        except Exception as error:
            self.notices.fault("A request was sent as it came, and not metered", error)
        return Call(self, url, outgoing, body)

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Have `subscriber` called as each call finishes. Returns the way to stop that."""
        token = urandom(8)
        self._subscribers[token] = subscriber

        def unsubscribe() -> None:
            self._subscribers.pop(token, None)

        return unsubscribe

    def after_fork(self) -> None:
        """Call this in a child process: another thread may have held the lock at the fork."""
        self._lock = RLock()
        self._spending.after_fork()

    def _parse(self, body: bytes) -> Document | None:
        try:
            with self._lock:
                return Document.parse(body, self._memory.slicer)
        except (DecodeError, RecursionError, UnicodeDecodeError):
            return None

    def _draft(
        self,
        url: str,
        address: SplitResult,
        dialect: Dialect,
        document: Document | None,
        headers: Mapping[str, str],
        hints: Hints,
        credential: str | None,
    ) -> Draft:
        catalog = self._catalog
        endpoint = catalog.endpoint(url, dialect.name)
        named = dialect.model_in(address.path.rstrip("/")) or (document and document.model())
        model = catalog.model(named or "")
        credential = credential or accounts.credential_in(headers, address.query)
        owner = endpoint.scope or accounts.owner_of(credential, headers)
        flags = {
            Flag.SIGNED: accounts.is_signed(headers, address.query),
            Flag.UNREAD: document is None,
        }
        return Draft(
            at=self.clock(),
            dialect=dialect,
            endpoint=endpoint,
            model=model,
            rules=catalog.rules(endpoint, dialect.name, model),
            account=self._memory.keyed(endpoint.origin, owner),
            hints=hints_for(headers, hints),
            conversation=Conversation.new(),
            flags=tuple(flag for flag, raised in flags.items() if raised),
        )

    def _call(
        self,
        url: str,
        headers: dict[str, str],
        lowered: Mapping[str, str],
        body: bytes,
        draft: Draft,
        document: Document | None,
        editable: bool,
    ) -> Call:
        if document is None:
            self.notices.once("A request that is not plain JSON was sent as it came.")
            return Call(self, url, headers, body, draft)
        untouched = replace(draft, flags=(*draft.flags, Flag.UNREAD))
        work = Preparation(self._memory, self.notices, draft, document)

        def sending(draft: Draft, new: Document, more: dict[str, str], plain: Call | None) -> Call:
            data = body if new is document else new.encode()
            return Call(self, url, _sized(headers, body, data) | more, data, draft, plain)

        try:
            with self._lock:
                untouched = work.read()
                if editable:
                    work.edit(lowered)
            plain = None
            if draft.edits:
                second_try = replace(untouched, flags=(*draft.flags, Flag.FALLBACK))
                plain = sending(second_try, work.plain_document, {}, None)
            return sending(draft, work.document, work.headers, plain)
        except Exception as error:
            self.notices.fault("A request was sent without cache metadata", error)
            return sending(untouched, work.plain_document, {}, None)

    # What a call reports back.

    def unproven(self, draft: Draft) -> Edits:
        with self._lock:
            return self._memory.trust.unproven(draft.target, draft.edits)

    def accepted(self, draft: Draft) -> None:
        with self._lock:
            self._memory.accepted(draft)

    def settle(
        self, draft: Draft, record: Record, meter: Meter | None, headers: Mapping[str, str]
    ) -> None:
        try:
            record.prices = self._prices
            record.seconds = max(0.0, self.clock() - draft.at)
            record.simulated = "x-keepwarm-simulated" in headers
            describe_request(record, draft)
            if meter is not None:
                describe_reply(record, draft, meter, headers)
                with self._lock:
                    self._memory.finished(draft, record, meter.reply)
        except Exception as error:
            self.notices.fault("A call's usage could not be read", error)

    def publish(self, record: Record) -> None:
        events: list[Event] = [TokenUsage(record)]
        if record.usage is not None:
            estimates = record.estimated_input, record.estimated_read
            events.append(LedgerReconciled(record, record.usage, *estimates))
        try:
            self._spending.add(record)
        except Exception as error:
            self.notices.fault("A call was not counted toward the budgets", error)
        for event in events:
            for subscriber in tuple(self._subscribers.values()):
                try:
                    subscriber(event)
                except Exception as error:
                    self.notices.fault("A subscriber failed", error)


def _sized(headers: dict[str, str], old: bytes, new: bytes) -> dict[str, str]:
    return {
        name: str(len(new)) if new is not old and name.lower() == "content-length" else value
        for name, value in headers.items()
    }
