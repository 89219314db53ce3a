"""Tells the model of changed sections, memories and tools without losing the cache.

The head is the tools and system text. It is rebuilt only when there is no cache to lose. At other
times, a change is appended to the history as a note.
"""

from collections.abc import Iterator, Sequence

from keepwarm.agent import framing
from keepwarm.agent.prompt import Prompt, Section, blocks
from keepwarm.agent.ranking import Ranker
from keepwarm.agent.state import Draft, State, Told
from keepwarm.agent.tools import CALL, SEARCH
from keepwarm.errors import ConversationError
from keepwarm.formats.turns import (
    GAP,
    ContextNote,
    Head,
    Input,
    Tool,
    ToolCall,
    ToolUse,
    as_arguments,
)
from keepwarm.formats.writer import Writer

SEARCH_RESULTS = 5
KEPT_TOOLS = 16  # of those on demand, how many of the latest used outlive a compaction
_CHANGED = {
    "section": "This section of your instructions now reads:\n",
    "skill": "",
    "state": "This replaces any earlier version:\n",
}
_GONE = {
    "section": "This section of your instructions no longer applies.",
    "skill": "This skill is no longer active. Do not follow it.",
    "state": "This is now empty.",
}


class Context:
    def __init__(self, state: State, prompt: Prompt, writer: Writer, ranker: Ranker) -> None:
        self.state, self.prompt, self.writer, self.ranker = state, prompt, writer, ranker

    def fold(self) -> None:
        """Put all standing facts into a new head, and drop the notes that carried them."""
        state, sections = self.state, self.prompt.sections(volatile=False)
        standing = self._standing(sections)
        tools, hidden = self._tools(), self._on_demand()
        listed = list(tools.values()) + [SEARCH] * bool(hidden)
        deferred = hidden if self.writer.defers_tools else []
        if not state.options.native_tools:
            if listed:
                text = framing.definitions(listed, framing.CALL_IN_TEXT)
                sections.append(Section("instructions", "Tools", text))
            listed, deferred = [], []
        elif any(t.schema for t in listed + state.head.tools) and not self.writer.adds_tools:
            listed.append(CALL)  # adding it along with the first late tool would lose the cache
        for name, text in sorted(standing["skill"].items()):
            sections.append(Section("project", f"Skill: {name}", text))
        if standing["memory"]:
            sections.append(Section("memory", "Memory", framing.bullets(standing["memory"])))

        system = blocks(sections)
        if state.opening and system:
            system[0] = GAP + system[0]
        state.head = Head(state.opening + system, listed, deferred)
        state.told.texts |= standing
        state.told.tools = state.told.tools | tools if state.history else tools
        for exchange in state.history:
            turn = exchange.input
            turn.notes = [note for note in turn.notes if not note.folds]
            turn.tools = [tool for tool in turn.tools if tool.name not in tools]
            for call in turn.results:  # a reference to a tool that has gone would be refused
                call.by_reference &= all(tool in deferred for tool in call.found)

    def draft(self, now: float) -> Draft:
        """The newest turn: what is waiting, and all that the model has not been told."""
        state = self.state
        told = Told(state.told.texts, dict(state.told.tools), list(state.told.recalled))
        turn = self.results()
        if state.summary:
            lead = "The conversation so far, in summary. Carry on from it.\n"
            turn.texts.append(framing.note("summary", lead + state.summary))
        turn.texts += (" ".join(filter(None, (said.stamp, said.text))) for said in state.said)
        turn.attachments += (block for said in state.said for block in said.attachments)
        texts, suffix = self._standing(self.prompt.sections(volatile=False)), ""
        volatile = self.prompt.sections(volatile=True)
        if state.options.volatile == "turn":
            texts["state"] = {section.name: section.text for section in volatile}
        elif volatile:
            suffix = GAP + framing.note("volatile", "".join(blocks(volatile)))
        if turn.results or turn.texts:
            query = "\n".join([state.summary, *(said.text for said in state.said)]).strip()
            turn.notes += _changes(told.texts, texts)
            told.texts = texts
            self._recall(query, turn, told)
            self._offer(query, turn, told)
        return Draft(turn, told, len(state.said), suffix, now)

    def results(self) -> Input:
        calls = self.state.calls
        written = [
            framing.note("tool-error" if call.error else "tool-result", str(call.result), call.name)
            for call in calls
            if call.in_text
        ]
        attached = [block for call in calls if call.in_text for block in call.attachments]
        return Input([call for call in calls if not call.in_text], written, attached)

    def take(self, call: ToolUse, fallback_id: str, *, cut: bool) -> None:
        """Unwrap a call for the user to run, or else answer it."""
        name, arguments = call.name, call.arguments
        wrapped = name == CALL.name and arguments is not None
        if wrapped and arguments is not None:
            name, arguments = str(arguments.get("name")), as_arguments(arguments.get("arguments"))
        known = {*self._tools(), *(tool.name for tool in self.prompt.on_demand)}
        if cut:  # what there is of the arguments may well parse
            call.result, call.error = "Your reply was cut short, so this call was not run.", True
        elif arguments is None:
            call.result, call.error = "The arguments must be one valid JSON object.", True
        elif name == SEARCH.name:
            self._search(call, str(arguments.get("query", "")))
        elif (wrapped or call.in_text) and name not in known:
            # A provider holds the model to the listed tools; here nobody else does.
            call.result, call.error = framing.inert(f"There is no tool named {name!r}."), True
        else:
            call.meant = ToolCall(call.id or fallback_id, name, arguments)
            if any(tool.name == name for tool in self._on_demand()):
                others = [used for used in self.state.used if used != name]
                self.state.used = [*others, name][-KEPT_TOOLS:]

    @property
    def calls_in_text(self) -> bool:
        """Whether tools are called in text, since the request can carry no others."""
        state = self.state
        return not state.options.native_tools or not (
            CALL in state.head.tools or self.writer.adds_tools
        )

    def _search(self, call: ToolUse, query: str) -> None:
        call.found = self._best_tools(query, SEARCH_RESULTS)
        deferred = all(tool in self.state.head.deferred for tool in call.found)
        if not call.found:
            call.result = "No tool matches. Try other words."
        elif (deferred or self.writer.adds_tools) and not self.calls_in_text:
            call.by_reference = deferred
            call.result = "Now available: " + ", ".join(tool.name for tool in call.found)
        else:
            call.result = framing.inert(framing.definitions(call.found, self._how_to_call()))

    def _how_to_call(self) -> str:
        if self.calls_in_text:
            return framing.CALL_IN_TEXT
        return framing.CALL_BY_NAME if self.writer.adds_tools else framing.CALL_THROUGH

    def _standing(self, sections: list[Section]) -> dict[str, dict[str, str]]:
        state = self.state
        memories = state.memories if state.options.memory_budget is None else []
        return {
            "section": {section.name: section.text for section in sections},
            "skill": dict(state.skills),
            "memory": dict.fromkeys(memories, ""),
        }

    def _tools(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.prompt.tools} | self.state.tools

    def _on_demand(self) -> list[Tool]:
        return [tool for tool in self.prompt.on_demand if tool.name not in self.state.tools]

    def _recall(self, query: str, turn: Input, told: Told) -> None:
        room, memories = float(self.state.options.memory_budget or 0), self.state.memories
        if not room or not query:
            return
        known, fresh = set(told.recalled), []
        for index in self._ranked(query, memories):
            # Those already told take their room, or each turn would add ever weaker matches.
            size = _tokens(f"- {memories[index]}\n", self.writer.rules.tokens.prose)
            if size <= room:
                room -= size
                fresh += [] if memories[index] in known else [memories[index]]
        if fresh:
            told.recalled += fresh
            turn.notes.append(ContextNote(framing.note("memory", framing.bullets(fresh))))

    def _offer(self, query: str, turn: Input, told: Told) -> None:
        state, standing = self.state, self._tools()
        hidden = {tool.name: tool for tool in self._on_demand()}
        if gone := [name for name in told.tools if name not in standing and name not in hidden]:
            text = "These tools are no longer available: " + ", ".join(gone)
            turn.notes.append(ContextNote(framing.note("tools", text)))
            told.tools = {name: tool for name, tool in told.tools.items() if name not in gone}
        native = self.writer.adds_tools and not self.calls_in_text
        wanted = [hidden[name] for name in told.tools if name in hidden]  # perhaps redefined
        if not state.history:  # a tool in use is likely to be used again, whatever the summary says
            wanted += (hidden[name] for name in state.used if name in hidden)
        for call in state.calls:
            if native and not call.by_reference:
                wanted += call.found
            else:
                told.tools |= {tool.name: tool for tool in call.found}
        if query:
            # "Yes, please" says nothing without the question that it answers.
            wanted += self._best_tools(f"{state.last_text}\n{query}", state.options.tools_per_turn)
        for tools, folds in (standing.values(), True), (wanted, False):
            fresh = {tool.name: tool for tool in tools if told.tools.get(tool.name) != tool}
            added = [tool for name, tool in fresh.items() if native and name not in told.tools]
            turn.tools += added
            if described := [tool for tool in fresh.values() if tool not in added]:
                text = framing.definitions(described, self._how_to_call())
                turn.notes.append(ContextNote(framing.note("tools", text), folds))
            told.tools |= fresh

    def _best_tools(self, query: str, count: int) -> list[Tool]:
        tools = self._on_demand() if count else []
        return [tools[i] for i in self._ranked(query, [t.search_text() for t in tools])[:count]]

    def _ranked(self, query: str, texts: Sequence[str]) -> list[int]:
        scores = list(self.ranker(query, texts)) if texts else []
        if len(scores) != len(texts):
            raise ConversationError(f"The ranker gave {len(scores)} scores for {len(texts)} texts.")
        return sorted((i for i, score in enumerate(scores) if score > 0), key=lambda i: -scores[i])


def _changes(
    old: dict[str, dict[str, str]], new: dict[str, dict[str, str]]
) -> Iterator[ContextNote]:
    if fresh := [entry for entry in new["memory"] if entry not in old.get("memory", ())]:
        yield ContextNote(framing.note("memory", framing.bullets(fresh)), folds=True)
    for kind, lead in _CHANGED.items():
        before, now, folds = old.get(kind, {}), new.get(kind, {}), kind != "state"
        for name in before:
            if name not in now:
                yield ContextNote(framing.note(kind, _GONE[kind], name), folds)
        for name, text in now.items():
            if before.get(name) != text:
                yield ContextNote(framing.note(kind, lead + text, name), folds)


def _tokens(text: str, bytes_per_token: float) -> float:
    """An estimate. Outside ASCII, a character is seldom less than a token."""
    narrow = len(text.encode("ascii", "ignore"))
    return narrow / bytes_per_token + len(text) - narrow
