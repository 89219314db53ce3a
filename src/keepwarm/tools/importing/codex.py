"""Reads Codex's logs. Counts are running totals, and the same total is often logged again."""

from collections import Counter
from hashlib import blake2b
from typing import Annotated

from msgspec import Meta, Struct, convert
from msgspec.structs import astuple

from keepwarm.formats.openai_responses import fees_in
from keepwarm.formats.reply import Usage
from keepwarm.misses.causes import Sign
from keepwarm.providers.catalog import rules_for
from keepwarm.providers.profiles import NAMED
from keepwarm.tools.importing.lines import Line, as_name
from keepwarm.tools.importing.logged import Logged
from keepwarm.tools.request_files import Json

AGENT = "codex"
_TURN_EDGES = ("task_started", "task_complete", "turn_aborted")
_Count = Annotated[int, Meta(ge=0)]


class _Counts(Struct, frozen=True):
    input_tokens: _Count  # with those read and written
    cached_input_tokens: _Count = 0
    cache_write_input_tokens: _Count = 0
    output_tokens: _Count = 0  # with reasoning
    reasoning_output_tokens: _Count = 0

    def since(self, earlier: "_Counts") -> "_Counts":
        steps = [now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)]
        return self if min(steps) < 0 else _Counts(*steps)  # a resumed session may count anew


class CodexLog(Struct):
    """It is stored between imports, so it must hold no text of the log."""

    calls: list[Logged] = []
    _thread: str = ""
    _session: str = ""
    _turn: str = ""
    _origin: str = ""
    _model: str = ""
    _profile: str = "openai"
    _tier: str | None = None
    _total: _Counts = _Counts(0)
    _fees: dict[str, int] = {}  # of the reply that is yet to be counted
    _asked_at: float | None = None
    _began: float | None = None
    _counts_first: bool = False  # older versions log a reply's items after its count
    _signs: set[Sign] = set()  # since the last call
    _settings: dict[Sign, object] = {}
    _turn_ends: list[str] = []  # the last call of each turn that still stands
    _uses_tools: bool = False  # the reply that is yet to be counted
    _may_be_summary: bool = False  # the last call used no tool, and its turn goes on
    _uncounted: Json | None = None  # the last usage record, until a total takes it in
    _summary: _Counts | None = None  # of the last compaction that had such a record

    def read(self, line: Line) -> None:
        kind, payload = line.type, line.payload
        if not isinstance(payload, dict):
            return
        if kind == "session_meta":
            self._open(payload)
        elif kind == "turn_context":
            self._model, self._turn = as_name(payload["model"]), str(payload.get("turn_id") or "")
            self._settings, self._may_be_summary = {Sign.EFFORT: payload.get("effort")}, False
        elif payload.get("type") in _TURN_EDGES:
            self._may_be_summary = False
        elif payload.get("type") == "thread_settings_applied":
            self._tier = convert(payload["thread_settings"].get("service_tier"), str | None)
        elif kind == "token_usage_record":
            self._uncounted = {key: payload.get(key) for key in ("response_id", "usage")}
        elif kind == "compacted" or payload.get("type") == "context_compacted":
            self._count_summary(payload.get("compaction_response_id"), line)
            self._signs.add(Sign.COMPACTION)
            if self._may_be_summary:  # that request has no tools, so it misses too
                self.calls[-1].signs |= {Sign.COMPACTION}
        elif payload.get("type") == "thread_rolled_back":
            self._roll_back(convert(payload.get("num_turns", 1), int))
        elif kind == "response_item":
            role = payload.get("role")
            if role in ("user", "developer") or str(payload.get("type")).endswith("_output"):
                self._asked_at = line.at
                if role == "user":
                    self._signs.add(Sign.REASONING)
                    self._began = None  # a reply that was broken off has no count
            else:  # the count comes only after the reply's tools have run
                self._began = self._began or self._asked_at
                self._uses_tools |= str(payload.get("type")).endswith("_call")
                self._fees = Counter(self._fees) + Counter(fees_in({"output": [payload]}))
        elif payload.get("type") == "token_count" and payload.get("info"):
            self._count(payload["info"], line.at)

    def _open(self, meta: Json) -> None:
        """A fork's log goes on with a copy of its parent's, which has this line too."""
        self._origin = as_name(meta["id"])
        if self._thread:
            if self.calls and self._origin == self._thread:
                self._signs.add(Sign.RESUME)
            return
        self._thread = self._session = self._origin
        provider = meta.get("model_provider") or "openai"
        self._profile = NAMED[provider].name if provider in NAMED else "openai-compatible"
        match meta.get("source"):
            case {"subagent": {"thread_spawn": {"parent_thread_id": str(parent)}}}:
                self._session = parent

    def _roll_back(self, turns: int) -> None:
        del self._turn_ends[max(0, len(self._turn_ends) - turns) :]
        self._signs.add(Sign.REWIND)

    def _count(self, info: Json, at: float) -> None:
        total = convert(info["total_token_usage"], _Counts)
        if total == self._total:
            return
        own = info.get("last_token_usage")
        last = convert(own, _Counts) if own else total.since(self._total)
        self._total = total
        if not last.input_tokens or last == self._summary:
            return
        if Sign.REASONING in self._signs:
            self._counts_first = self._began is None
        began = None if self._counts_first else self._began
        # Calls have no ids. Copies of a line get new times, but keep their turn and total.
        name = blake2b(repr(astuple(total)).encode(), digest_size=8).hexdigest()
        self._add(f"{self._turn or self._origin}:{name}", last, began or self._asked_at or at)

    def _count_summary(self, response: object, line: Line) -> None:
        """A compaction's request has a usage record, and is left out of the running total."""
        if self._uncounted and response and self._uncounted.get("response_id") == response:
            self._summary = convert(self._uncounted["usage"], _Counts)
            self._add(str(response), self._summary, self._asked_at or line.at)
            self._asked_at = line.at

    def _add(self, name: str, last: _Counts, at: float) -> None:
        read, written = last.cached_input_tokens, last.cache_write_input_tokens
        if read + written > last.input_tokens:
            raise ValueError
        lifetime = rules_for(self._model, profile=self._profile).lifetimes[0].name
        self.calls.append(
            Logged(
                id=f"{AGENT}:{name}",
                agent=AGENT,
                profile=self._profile,
                dialect="openai-responses",
                model=self._model,
                at=at,
                session=self._session or self._turn,
                thread=self._thread if self._thread != self._session else "",
                usage=Usage(
                    uncached=last.input_tokens - read - written,
                    cache_read=read,
                    cache_write_by_ttl={lifetime: written} if written else {},
                    output=last.output_tokens,
                ),
                service_tier=self._tier,
                fees=dict(self._fees),
                sub_agent=self._thread != self._session,
                signs=frozenset(self._signs),
                settings=self._settings,
                branch=self._turn_ends[-1]
                if self._turn_ends and Sign.REWIND in self._signs
                else None,
                reasoned=last.reasoning_output_tokens > 0,
            )
        )
        if Sign.REASONING not in self._signs:  # no person spoke, so the turn went on
            del self._turn_ends[-1:]
        self._turn_ends.append(self.calls[-1].name)
        self._began, self._may_be_summary, self._uses_tools = None, not self._uses_tools, False
        self._uncounted = None
        self._signs.clear()
        self._fees.clear()
