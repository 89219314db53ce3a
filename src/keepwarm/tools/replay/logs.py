"""Prepares a log of requests for replay: each gets a URL and a time, and is checked for errors."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, json
from msgspec.structs import replace

from keepwarm.errors import KeepwarmError
from keepwarm.misses.texts import Text
from keepwarm.providers.catalog import Catalog
from keepwarm.providers.rules import DialectName, Rules
from keepwarm.settings import Settings
from keepwarm.simulator import Simulator
from keepwarm.simulator.requests import home_url, rules_at, usual_dialect, with_limit, with_model
from keepwarm.simulator.translate import from_chat
from keepwarm.tools.replay.layouts import Call
from keepwarm.tools.replay.play import HEADERS
from keepwarm.tools.replay.traffic import TextRequest, Timetable
from keepwarm.tools.request_files import NO_MODEL, BadFile, SavedRequest, compact


class LoggedRequest(Struct, frozen=True):
    where: str
    dialect: DialectName
    body: bytes  # as the file has it, so that paths are in its owner's terms
    model: str
    request: TextRequest  # as the model takes it

    @property
    def rules(self) -> Rules:
        return rules_at(self.request.url, self.model)

    def text(self) -> Text:
        return Text(self.body, self.dialect, self.rules, self.model)

    def laid_out(self) -> Call:
        """No provider will count it, so its estimated lengths stand as the true ones."""
        layout = self.text().layout
        return Call(self.request.at, layout.counted({layout.last: layout.tokens(layout.last)}, 1))


class RequestLog:
    def __init__(self, model: str | None, settings: Settings, *, name_files: bool = False) -> None:
        """`model` replaces each request's own."""
        self.seen = 0
        self._model, self._name_files = model, name_files
        self._catalog = Catalog(settings)
        self._simulator, self._timetable = Simulator(), Timetable()
        self._calls: list[tuple[LoggedRequest, bool]] = []  # with whether the log gave its time
        self._left_out: Counter[str] = Counter()
        self._first_refusal: BadFile | None = None

    def add(self, path: Path, entry: SavedRequest) -> None:
        self.seen += 1
        if entry.dialect is None:
            self._left_out["are no model calls"] += 1
            return
        if not (name := self._model or entry.model):
            self._refuse(BadFile(path, entry.line, NO_MODEL))
            return
        model = self._catalog.resolve(name)[0]
        url, body = _addressed(path, entry, entry.dialect, model)
        reply = self._simulator.respond(url, HEADERS, body)
        if reply.status != 200:
            error = json.decode(reply.body)
            problem = f"the simulator refuses it: {error.get('error', error).get('message')}"
            self._refuse(BadFile(path, entry.line, problem))
        elif reply.bill is None:
            self._left_out["are no model calls"] += 1
        else:
            at = self._timetable.next(entry.session) if entry.at is None else entry.at
            where = f"{path.name} " * self._name_files + f"line {entry.line}"
            own = body if entry.body == body else entry.body  # held once, where they are equal
            call = LoggedRequest(where, entry.dialect, own, model, TextRequest(at, url, body))
            self._calls.append((call, entry.at is not None))

    def in_order(self) -> list[LoggedRequest]:
        """Requests with no time start with the earliest that has one."""
        if not self._calls:
            raise self._first_refusal or KeepwarmError("The files hold no model calls.")
        start = min((call.request.at for call, timed in self._calls if timed), default=0)
        calls = (call if timed else _later(call, start) for call, timed in self._calls)
        return sorted(calls, key=lambda call: call.request.at)

    def notes(self) -> list[str]:
        notes = [
            f"Left out: {n:,} of {self.seen:,} that {why}." for why, n in self._left_out.items()
        ]
        if self._first_refusal:
            notes.append(f"The first refusal: {self._first_refusal}")
        if untimed := sum(not timed for _, timed in self._calls):
            notes.append(
                f"Requests with no time ({untimed:,}) are played 15 s apart, in sessions that "
                "start a minute apart, so they say nothing about lifetimes or keep-alive."
            )
        return notes

    def _refuse(self, reason: BadFile) -> None:
        self._first_refusal = self._first_refusal or reason
        self._left_out["were refused"] += 1


def _later(call: LoggedRequest, seconds: float) -> LoggedRequest:
    return replace(call, request=replace(call.request, at=call.request.at + seconds))


def _addressed(
    path: Path, entry: SavedRequest, dialect: DialectName, model: str
) -> tuple[str, bytes]:
    """The URL and body of this request, had it gone to this model."""
    if model == entry.model and entry.url and "://" in entry.url:
        return entry.url, entry.body
    request, usual = entry.request, usual_dialect(model)
    if model != entry.model and dialect != usual:
        if dialect == "openai-chat" and usual == "anthropic":
            # What cannot be translated stays in Chat, which a gateway takes for Claude.
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                request, dialect = from_chat(request, usual, model)[1], usual
        elif dialect == "anthropic" or (dialect != "converse" and usual == "anthropic"):
            raise BadFile(path, entry.line, f"is in the {dialect} dialect, which is not {model}'s")
    request = with_limit(with_model(request, dialect, model), dialect)
    return home_url(dialect, model), compact(request)
