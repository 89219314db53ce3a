"""A conversation that only appends, so that each request extends the cached one before it."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from datetime import UTC, datetime, tzinfo
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

import msgspec

from keepwarm.agent import framing
from keepwarm.agent.context import Context
from keepwarm.agent.history import adopt
from keepwarm.agent.prompt import Prompt
from keepwarm.agent.ranking import Ranker, bm25
from keepwarm.agent.state import Draft, Options, Said, State, Told, decode, encode
from keepwarm.agent.tools import GivenTool, read_tool
from keepwarm.errors import ConversationError
from keepwarm.files import replace_file
from keepwarm.formats import DIALECTS
from keepwarm.formats.document import Json
from keepwarm.formats.reply import Reply
from keepwarm.formats.turns import Exchange, Head, Input, ToolCall, as_text, plain
from keepwarm.formats.writer import Answer, Writer
from keepwarm.providers.catalog import dialect_at, rules_for, usual_profile
from keepwarm.providers.rules import DialectName

log = logging.getLogger("keepwarm")

Summarizer = Callable[[Json], Any]  # takes `compaction_request()`; gives text or a reply

COMPACT_AT = 100_000  # tokens, where there is a summariser and no figure
COLD_SHARE = 0.6  # of `compact_at`: enough to compact when the cache has expired
LEAST_STEP = 0.25  # of `compact_at`: the least growth that is worth a summary
# Pings and unreported lifetimes outlast the usual one. Folding late is free; early, it is a miss.
SURELY_COLD = 3600
_NO_SUMMARY = "The summary was empty, cut short, refused or a tool call, so the history was kept."


class Conversation:
    """An agent's context. It only appends, so that each request extends the cached one before it.

    It sends nothing: pass `request()` to an SDK, and `add` the reply. Use it from one thread at a
    time. A mistake raises `KeepwarmError` and changes nothing.

    - `history` is a list of messages, or a request's keyword arguments, to go on from.
    - `dialect` and `profile` name the API and the provider, where they are not the model's usual.
    - `timestamps`, `timezone` and `clock` control the time that each message is stamped with.
    - `volatile` says where changing sections go: with the newest turn, or in the system prompt.
    - `memory_budget` (in tokens) and `tools_per_turn` limit the memories and on-demand tools that
      go with a message. `ranker` chooses them.
    - `compact_at` is the input, in tokens, at which the history needs a summary. With `summarize`,
      a function that sends a request and returns the reply, `request()` gets that summary itself.
    - `cold_after` is the idle time, in seconds, after which the cache counts as expired.
    - `native_tools=False` describes the tools in the system prompt, to be called in text.
    """

    def __init__(
        self,
        prompt: Prompt,
        model: str,
        *,
        history: Sequence[Any] | Mapping[str, Any] = (),
        dialect: DialectName | None = None,
        profile: str | None = None,
        clock: Callable[[], float] = time.time,
        timezone: str | tzinfo = UTC,
        timestamps: bool = True,
        volatile: Literal["turn", "system"] = "turn",
        memory_budget: int | None = None,
        ranker: Ranker | None = None,
        tools_per_turn: int = 5,
        compact_at: int | None = None,
        summarize: Summarizer | None = None,
        cold_after: float | None = None,
        native_tools: bool | None = None,
    ) -> None:
        _text(model, "The model's name")
        if dialect is not None:
            _writer_for(dialect)  # refuses an unknown dialect
        profile = profile or usual_profile(model, dialect)
        rules = rules_for(model, profile=profile, dialect=dialect)
        dialect = dialect or dialect_at(profile, model)
        if volatile == "system" and rules.binds_thinking:
            raise ConversationError(
                f"{model} binds its thinking to the system prompt, and rejects a changed one. "
                'Use volatile="turn".'
            )
        options = {
            "model": model,
            "dialect": dialect,
            "profile": profile,
            "volatile": volatile,
            "memory_budget": memory_budget,
            "tools_per_turn": tools_per_turn,
            "compact_at": COMPACT_AT if compact_at is None and summarize else compact_at,
            "cold_after": cold_after,
            "native_tools": rules.native_tools if native_tools is None else native_tools,
            "timezone": getattr(_zone(timezone), "key", None),
            "timestamps": timestamps,
        }
        try:
            state = State(msgspec.convert(options, Options))
        except msgspec.ValidationError as error:
            raise ConversationError(f"Bad option: {error}") from error
        self._attach(state, prompt, clock, timezone, ranker, summarize)
        if history:
            adopt(self._context, history, clock())

    def _attach(
        self,
        state: State,
        prompt: Prompt,
        clock: Callable[[], float] = time.time,
        timezone: str | tzinfo | None = None,
        ranker: Ranker | None = None,
        summarize: Summarizer | None = None,
    ) -> None:
        if not isinstance(prompt, Prompt):
            raise ConversationError('The prompt must be a Prompt: try Prompt().add("rules", text).')
        options = state.options
        self.prompt, self.model, self.dialect = prompt, options.model, options.dialect
        self.rules = rules_for(self.model, profile=options.profile, dialect=self.dialect)
        self._state, self._clock, self._summarize = state, clock, summarize
        self._zone = _zone(timezone or options.timezone or UTC)
        self._writer = _writer_for(self.dialect)(self.model, self.rules)
        self._context = Context(state, prompt, self._writer, ranker or bm25)

    def say(self, text: str, *, attachments: Sequence[Any] = ()) -> None:
        """Add a user's message. Attachments are content blocks in the API's own shape."""
        now = datetime.fromtimestamp(self._clock(), self._zone)
        stamp = now.strftime("[%Y-%m-%d %H:%M:%S %Z]") if self._state.options.timestamps else ""
        said = Said(stamp, _text(text, "A message"), _blocks(attachments))
        self._changed().said.append(said)

    def retract(self) -> None:
        """Take back the messages that have no reply, such as one that the provider refuses."""
        self._state.said, self._state.draft = [], None

    def request(self) -> Json:
        """The keyword arguments for the SDK's call. They stay the same until you add something."""
        self._require_results()
        state = self._state
        if self._summarize and state.draft is None and self.needs_reply and self.needs_compaction:
            if summary := self._summary(self._summarize(self.compaction_request())):
                self.compact(summary)
            else:
                log.warning(_NO_SUMMARY)
                state.fixed_input = state.total_input  # or every turn would pay for another try
        draft = self._draft()
        return self._render(draft.input, draft.suffix)

    def add(self, reply: Any) -> str:
        """Add the model's reply, as an SDK's object or its dict. Returns its text."""
        self._require_results()
        answer, fields = self._read(reply)
        state = self._state
        if state.history and not (state.draft or self.needs_reply):
            raise ConversationError("Nothing awaits a reply. Was this one added already?")
        draft = state.draft or self._draft()
        if self._context.calls_in_text and (draft.told.tools or self.prompt.on_demand):
            answer.calls += framing.calls_in(answer.text)
        for index, call in enumerate(answer.calls):
            cut = not answer.whole and call is answer.calls[-1]
            call_id = f"call-{state.compactions}-{len(state.history)}-{index}"
            self._context.take(call, call_id, cut=cut)
        state.history.append(Exchange(draft.input, answer.messages, answer.thinks))
        state.told, state.draft, state.suffix = draft.told, None, draft.suffix
        state.summary, state.calls, state.said = "", answer.calls, state.said[draft.said :]
        state.last_text, state.last_at, state.interrupted = answer.text, draft.at, answer.paused
        state.head_is_open = False
        self._meter(fields)
        return answer.text

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that await `add_result`, each with an `id`, a `name` and `arguments`."""
        return [deepcopy(c.meant) for c in self._state.calls if c.meant and c.result is None]

    @property
    def needs_reply(self) -> bool:
        """Whether to send another request, since the model has yet to see a message or result."""
        return bool(self._state.said or self._state.calls or self._state.interrupted)

    def add_result(
        self,
        call: ToolCall | str,
        content: Any,
        *,
        error: bool = False,
        attachments: Sequence[Any] = (),
    ) -> None:
        """Answer a call, or the call with that id. Content other than text is sent as JSON."""
        wanted = call if isinstance(call, str) else call.id
        for made in self._state.calls:
            if made.meant and made.meant.id == wanted and made.result is None:
                text, made.attachments = framing.inert(as_text(content)), _blocks(attachments)
                made.result, made.error = text if text.strip() else "(no output)", bool(error)
                return
        raise ConversationError(f"No tool call with the id {wanted!r} awaits a result.")

    def remember(self, text: str) -> None:
        """Add a fact to the agent's memory, without losing the cache."""
        if (entry := _text(text, "A memory").strip()) not in self._state.memories:
            self._changed().memories.append(entry)

    def activate_skill(self, name: str, text: str) -> None:
        """Give the model a named set of instructions, from the next request on."""
        name, text = _text(name, "A skill's name"), _text(text, "A skill")
        self._changed().skills[name] = text

    def drop_skill(self, name: str) -> None:
        """Tell the model that a skill no longer applies."""
        self._changed().skills.pop(_text(name, "A skill's name"), None)

    def add_tool(self, tool: GivenTool) -> None:
        """Register a tool, or redefine the one of that name."""
        added = read_tool(tool)
        if added.schema is None:
            raise ConversationError(f"Give the provider's own tool {added.name!r} to the Prompt.")
        self._changed().tools[added.name] = added

    @property
    def offered_tools(self) -> list[str]:
        """The tools that the model can call in its next reply without a search."""
        state = self._state
        if state.draft and not state.draft.stale:
            return sorted(state.draft.told.tools)
        return sorted(self._context.draft(self._clock()).told.tools)

    @property
    def total_input(self) -> int:
        """Input tokens of the latest call, cached or not; 0 just after a compaction."""
        return self._state.total_input

    @property
    def compactions(self) -> int:
        return self._state.compactions

    @property
    def needs_compaction(self) -> bool:
        """Whether the input has reached `compact_at`, or 60% of it once the cache has expired."""
        state, limit = self._state, self._state.options.compact_at
        if limit is None or self.tool_calls:
            return False
        expired = self._idle_for(state.lifetime or self.rules.lifetimes[0].seconds)
        is_large = state.total_input >= limit * (COLD_SHARE if expired else 1)
        return is_large and state.total_input - state.fixed_input >= limit * LEAST_STEP

    def compaction_request(self) -> Json:
        """A request for the summary, which extends the cached prefix. Give `compact` the reply."""
        self._require_history()
        turn = self._context.results()
        turn.texts.append(framing.SUMMARY_REQUEST)
        return self._render(turn, self._state.suffix)

    def compact(self, summary: Any) -> None:
        """Replace the history with a summary, given as text or as a reply.

        The history's tool calls, results and thinking are dropped with it. Messages that the model
        has not answered stay, word for word.
        """
        self._require_history()
        if not (text := self._summary(summary)):
            raise ConversationError(_NO_SUMMARY)
        state = self._state
        state.interrupted |= bool(state.calls)
        state.summary, state.history, state.calls = text, [], []
        state.told, state.draft, state.total_input, state.fixed_input = Told(), None, 0, 0
        state.compactions += 1

    def dumps(self) -> str:
        """Return the conversation as JSON, including its text."""
        return encode(self._state)

    def save(self, path: str | PathLike[str]) -> None:
        """Write `dumps()` to a file that only its owner can read, replacing it atomically."""
        replace_file(Path(path), self.dumps().encode())

    @classmethod
    def loads(cls, data: str | bytes, prompt: Prompt, **unsaved: Any) -> Self:
        """Restore a conversation. Pass `clock`, `ranker` and `summarize` again, if it had them."""
        chat = cls.__new__(cls)
        chat._attach(decode(data, "This text"), prompt, **unsaved)
        return chat

    @classmethod
    def load(cls, path: str | PathLike[str], prompt: Prompt, **unsaved: Any) -> Self:
        """Like `loads`, from a file that `save` wrote."""
        chat = cls.__new__(cls)
        chat._attach(decode(Path(path).read_bytes(), str(path)), prompt, **unsaved)
        return chat

    def _changed(self) -> State:
        # The draft is kept, since a reply to it may be on its way.
        if self._state.draft:
            self._state.draft.stale = True
        return self._state

    def _draft(self) -> Draft:
        state = self._state
        if state.draft is None or state.draft.stale:
            is_open = not state.history or state.head_is_open
            if is_open or (state.draft is None and self._may_fold()):
                self._context.fold()
            state.draft = self._context.draft(self._clock())
        return state.draft

    def _may_fold(self) -> bool:
        state = self._state
        signed = self.rules.binds_thinking and any(turn.thinks for turn in state.history)
        return not signed and not state.calls and self._idle_for(max(state.lifetime, SURELY_COLD))

    def _idle_for(self, seconds: float) -> bool:
        return self._clock() - self._state.last_at > (self._state.options.cold_after or seconds)

    def _render(self, turn: Input, suffix: str) -> Json:
        head, history = self._state.head, [*self._state.history, Exchange(turn, [])]
        head = Head(head.system + [suffix] * bool(suffix), head.tools, head.deferred)
        # From a copy, so that the caller may do anything to what it gets.
        copied = msgspec.json.encode((head, history))
        return self._writer.render(*msgspec.json.decode(copied, type=tuple[Head, list[Exchange]]))

    def _read(self, reply: Any) -> tuple[Answer, Json]:
        fields = plain(reply)
        try:
            return self._writer.read(fields), fields
        except (AttributeError, LookupError, TypeError) as error:
            raise ConversationError(
                f"This is not a whole reply in the {self.dialect} dialect ({error!r}). Pass the "
                "SDK's final reply or its dict, or give the conversation another dialect=."
            ) from error

    def _summary(self, given: Any) -> str:
        """Its text, or none if it cannot stand for the history."""
        if not isinstance(given, str):
            answer = self._read(given)[0]
            given = answer.text if answer.whole and not (answer.calls or answer.paused) else ""
        if self._context.calls_in_text and given.rstrip().endswith("</tool_call>"):
            return ""
        return framing.inert(given).strip()

    def _meter(self, fields: Json) -> None:
        state, dialect, reply = self._state, DIALECTS[self.dialect], Reply()
        dialect.observe(reply, self._writer.metered(fields))
        if counts := dialect.counts(reply.usage, {}):
            state.total_input = counts.total_input
            written = [t.seconds for t in self.rules.lifetimes if counts.write_by_ttl.get(t.name)]
            state.lifetime = max([state.lifetime, *written])
        else:  # unreported is not zero, or the history would grow for ever
            sent = msgspec.json.encode((state.head.system, state.head.tools, state.history))
            state.total_input = round(len(sent) / self.rules.tokens.prose)
        if len(state.history) == 1:
            # What a summary cannot shrink: all but the user's own first words.
            said = sum(len(text.encode()) for text in state.history[0].input.texts)
            own = 0 if state.compactions else round(said / self.rules.tokens.prose)
            state.fixed_input = max(0, state.total_input - own)

    def _require_results(self) -> None:
        if waiting := self.tool_calls:
            names = ", ".join(call.name for call in waiting)
            raise ConversationError(f"These tool calls need add_result first: {names}.")

    def _require_history(self) -> None:
        self._require_results()
        if not self._state.history:
            raise ConversationError("There is no history to compact.")


def _writer_for(dialect: DialectName) -> type[Writer]:
    if dialect in DIALECTS and (writer := DIALECTS[dialect].writer()):
        return writer
    allowed = ", ".join(sorted(name for name, each in DIALECTS.items() if each.writer()))
    raise ConversationError(f"Unknown dialect {dialect!r}; allowed: {allowed}.")


def _zone(zone: str | tzinfo) -> tzinfo:
    try:
        return UTC if zone == "UTC" else zone if isinstance(zone, tzinfo) else ZoneInfo(zone)
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise ConversationError(f"Unknown time zone {zone!r}; try 'Europe/Paris'.") from error


def _blocks(attachments: Sequence[Any]) -> list[Json]:
    blocks = plain(attachments)
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise ConversationError("Attachments must be a list of the dialect's content blocks.")
    return blocks


def _text(text: object, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ConversationError(f"{what} must be text, and not empty.")
    return framing.inert(text)
