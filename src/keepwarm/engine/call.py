"""One request on its way out, and its reply on the way back."""

from collections.abc import Mapping
from os import urandom
from typing import TYPE_CHECKING

from keepwarm.accounting.record import Record
from keepwarm.engine.draft import Draft
from keepwarm.engine.editing import STREAM_USAGE
from keepwarm.engine.meter import Meter

if TYPE_CHECKING:
    from keepwarm.engine.core import Engine

_REJECTIONS = (400, 422)


class Call:
    """Send `url`, `headers` and `body`, then report the reply. No method here raises."""

    def __init__(
        self,
        engine: "Engine",
        url: str,
        headers: dict[str, str],
        body: bytes,
        draft: Draft | None = None,
        plain: "Call | None" = None,
    ) -> None:
        self.url = url
        self.headers = headers
        self.body = body
        self._engine = engine
        self._draft = draft
        self._plain = plain  # the same call without keepwarm's metadata
        self._status: int | None = None
        self._reply_headers: dict[str, str] = {}
        self._meter: Meter | None = None
        self._replacement: Call | None = None
        self._record: Record | None = None

    def __repr__(self) -> str:
        return f"<keepwarm.Call of {len(self.body)} bytes>"  # the rest may hold a credential

    @property
    def metered(self) -> bool:
        """False for a path that is no model call."""
        return self._draft is not None

    @property
    def filters_reply(self) -> bool:
        """Whether `feed` gives decoded bytes, less a usage chunk that keepwarm asked for.

        If so, drop `content-encoding` and `content-length` from the reply's headers.
        """
        return self._meter is not None and self._meter.filters

    def start(self, status: int, response_headers: Mapping[str, str]) -> None:
        draft, self._status = self._draft, status
        if draft is None or self._meter is not None:
            return
        engine = self._engine
        try:
            headers = {name.lower(): value for name, value in response_headers.items()}
            self._reply_headers = headers
            if 200 <= status < 300:
                self._meter = Meter(
                    draft.dialect, headers, STREAM_USAGE in draft.edits, engine.notices
                )
                self._plain = None
                engine.accepted(draft)
        except Exception as error:
            engine.notices.fault("Nothing was learned from a call", error)

    def fallback(self) -> "Call | None":
        """After a rejection that keepwarm's metadata may have caused, the call to send instead.

        That call then stands for this one, which leaves no record of its own.
        """
        plain, draft = self._plain, self._draft
        if self._status not in _REJECTIONS or self._record is not None:
            return None
        if self._replacement is None and plain and plain._draft and draft:
            plain._draft.rejected = self._engine.unproven(draft)
            self._replacement = plain if plain._draft.rejected else None
        return self._replacement

    def feed(self, chunk: bytes) -> bytes:
        """Take the reply's next bytes, as they came on the wire. Returns those to pass on."""
        return chunk if self._meter is None else self._meter.feed(chunk)

    def drain(self) -> bytes:
        """At the end of the body: the bytes of an unfinished event that `feed` held back."""
        return b"" if self._meter is None else self._meter.drain()

    def finish(self) -> Record:
        """Account for the call, however far it got. Later calls give the same record."""
        if self._record is None:
            draft, engine = self._draft, self._engine
            at = engine.clock() if draft is None else draft.at
            self._record = record = Record(id=urandom(16).hex(), at=at, status=self._status)
            if draft is not None:
                self.drain()
                engine.settle(draft, record, self._meter, self._reply_headers)
                if self._replacement is None:
                    engine.publish(record)
        return self._record
