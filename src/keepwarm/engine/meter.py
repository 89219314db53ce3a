"""Reads the usage from a reply's bytes as they pass, and hides any that only keepwarm asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

from keepwarm.engine.faults import Notices
from keepwarm.formats.base import Dialect
from keepwarm.formats.framing import DONE, Frame, Framer, decoder_for, framer_for
from keepwarm.formats.reply import Reply, is_error


class Meter:
    def __init__(
        self,
        dialect: Dialect,
        headers: Mapping[str, str],
        hide_usage: bool,
        notices: Notices,
        framer: Framer | None = None,
    ) -> None:
        """Without `framer`, the reply's first byte chooses one."""
        self.reply = Reply()
        self.size = 0  # of the reply so far, decoded
        self._dialect = dialect
        self._notices = notices
        self._decode = decoder_for(headers.get("content-encoding", ""))
        self._framer = framer
        self._opening = b""
        self._broken = False
        self.awaits_usage = False  # the last event ended the text, and more is due
        # A coding that cannot be undone cannot be filtered either.
        self.filters = hide_usage and self._decode is not None
        if self._decode is None:
            notices.once("A reply in an unknown content coding was passed on unmetered.")

    @property
    def streamed(self) -> bool:
        return self._framer is not None and self._framer.streamed

    def feed(self, chunk: bytes) -> bytes:
        """The bytes to pass on: `chunk` itself, unless this meter filters."""
        passed: list[bytes] = []
        try:
            if self._decode is not None and (self.filters or not self._broken):
                for data in self._decode(chunk):
                    self.size += len(data)
                    passed.append(self._read(data))
        except Exception as error:
            self._notices.fault("A reply could not be decompressed for metering", error)
            if not self.size:  # it is not in the coding that it names
                self._decode = decoder_for("")
                return self.feed(chunk)
            self._decode = None  # what came before stands, as when padding follows a gzip body
        return b"".join(passed) if self.filters else chunk

    def drain(self) -> bytes:
        """Read what is left at the end of the body, and give up what was held back."""
        held, self._opening = self._opening, b""
        if self._framer is not None and self._framer.pending and not self._broken:
            held = self._observe(self._framer.close())
        return held if self.filters else b""

    def _read(self, data: bytes) -> bytes:
        if self._broken:
            return data if self.filters else b""
        if self._framer is None:
            data, self._opening = self._opening + data, b""
            self._framer = framer_for(data)
            if self._framer is None:
                self._opening = data[-64:]
                return data[:-64]
        try:
            kept = self._observe(self._framer.feed(data))
        except ValueError as error:
            self._notices.fault("A reply was passed on unmetered", error)
            self._broken = True
            kept = bytes(self._framer.pending) if self.filters else b""
            self._framer.pending.clear()
        return kept if self._framer.filterable else data

    def _observe(self, frames: Iterable[Frame]) -> bytes:
        kept = []
        for raw, value in frames:
            self.awaits_usage = False
            if value is DONE:
                self.reply.complete = self.reply.ended = True
            elif isinstance(value, dict):
                try:
                    self._dialect.observe(self.reply, value)
                    self._note_refusal(value)
                except Exception as error:
                    self._notices.fault("An event of a reply was not understood", error)
                self.reply.complete |= not self.streamed
                if self._dialect.is_usage_only(value):
                    continue
                self.awaits_usage = self._dialect.is_last_before_usage(value)
            if self.filters:
                kept.append(raw)
        return b"".join(kept)

    def _note_refusal(self, event: dict[str, Any]) -> None:
        if self.reply.refused is None and (is_error(event) or not self._dialect.is_opening(event)):
            self.reply.refused = is_error(event)
