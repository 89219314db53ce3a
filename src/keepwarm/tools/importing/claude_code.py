"""Reads Claude Code's logs. Each block of a reply has a line, and each line repeats the usage."""

from functools import cache, partial
from typing import Any

from msgspec import UNSET, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from keepwarm.accounting.miss import Cause
from keepwarm.formats import DIALECTS
from keepwarm.formats.document import objects
from keepwarm.formats.reply import Reply, dig
from keepwarm.misses.causes import Sign
from keepwarm.providers.catalog import rules_for
from keepwarm.tools.importing.claude_code_signs import kinds_in, settings_in, signs_in
from keepwarm.tools.importing.lines import Line, Progress, ToolResult, as_name
from keepwarm.tools.importing.logged import SUMMARY, Logged
from keepwarm.tools.request_files import Json

AGENT = "claude-code"
RESOLD = (f"{AGENT}:msg_bdrk_", f"{AGENT}:msg_vrtx_")  # the ids of Bedrock's and Vertex's replies
_MESSAGES = DIALECTS["anthropic"]
_logged = partial(Logged, agent=AGENT, profile="anthropic", dialect="anthropic")
_rules_for = cache(rules_for)
_LONGEST_WAIT = 900  # seconds for a first block; past that the request was sent again, unlogged
_SUMMARIZER = "acompact"  # begins the id of the sub-agent that writes a compaction's summary


class _Thread(Struct):
    asked_at: float | None = None  # this and the next two are since its latest reply began
    retried_at: float = 0.0
    signs: set[Sign] = set()
    settings: dict[Sign, object] = {}
    has_image: bool = False
    last: int | None = None  # the place of that reply in `calls`
    reply: Reply | None = None  # what the lines of that reply have shown so far


class ClaudeCodeLog(Struct):
    """It is stored between imports, so it must hold no text of the log."""

    calls: list[Logged] = []
    _threads: dict[Any, _Thread] = {}  # by sub-agent
    _replies: dict[Any, int | None] = {}  # by line, the place of the last reply before it
    _seen: set[int] = set()  # a hash of each line
    _sidechains: dict[Any, str] = {}  # by line, where lines name no agent

    def read(self, line: Line) -> None:
        if line.session_id is UNSET:
            return
        session, agent = as_name(line.session_id), line.agent_id
        if line.is_sidechain and not agent:
            agent = self._sidechains.get(line.parent_uuid) or as_name(line.uuid)
            self._sidechains[as_name(line.uuid)] = agent
        self._take(line, session, agent)
        match line.data:
            case Progress(type="agent_progress") as progress if progress.agent_id is not UNSET:
                if not isinstance(progress.message, Line):
                    raise ValueError
                self._take(progress.message, session, as_name(progress.agent_id))

    def _take(self, line: Line, session: str, agent: str | None) -> None:
        thread, parent = self._thread(agent), line.parent_uuid
        if line.uuid is not None and self._is_repeat(line):
            return
        follows = None if parent is None else self._replies.get(parent, thread.last)
        if line.type == "assistant":
            if line.message.get("model") != "<synthetic>":
                self._reply(line, session, agent, follows)
                follows = self._threads[agent].last
            elif not line.is_api_error_message:  # it closes a turn that a resume found open
                thread.signs.add(Sign.RESUME)
        else:
            thread.signs |= signs_in(line)
            thread.settings = settings_in(line, thread.settings)
            if line.subtype == "api_error":
                thread.retried_at = line.at
            elif line.type == "user":
                thread.asked_at = line.at
                self._summary(line, session)
        if line.uuid is not None:
            self._replies[line.uuid] = follows

    def _thread(self, agent: str | None) -> _Thread:
        return self._threads.get(agent) or self._threads.setdefault(agent, _Thread())

    def _is_repeat(self, line: Line) -> bool:
        """Earlier lines are written again after a resume or a compaction, and are no news."""
        output = dig(line.message, "usage", "output_tokens")
        digest = xxh3_64_intdigest(f"{line.uuid} {line.timestamp} {output}".encode(errors="ignore"))
        seen = digest in self._seen
        self._seen.add(digest)
        return seen

    def _reply(self, line: Line, session: str, agent: str | None, follows: int | None) -> None:
        thread, message = self._threads[agent], line.message
        name, model, at = as_name(message["id"]), as_name(message["model"]), line.at
        last = None if thread.last is None else self.calls[thread.last]
        if last and (last.id != f"{AGENT}:{name}" or _is_another_prompt(last, thread, message)):
            last = None
        reply = _observed(message, thread.reply if last else None)
        final = message.get("stop_reason") is not None
        if last and reply == thread.reply and final <= last.final:  # only its text is new
            last.reasoned |= "thinking" in kinds_in(message)
            return
        reason = reply.miss_reason
        call = _logged(
            id=f"{AGENT}:{name}",
            own_id=f"{AGENT}:{name}:{agent or ''}@{at:.3f}",
            model=reply.model or model,
            at=min(at, thread.asked_at or at),
            retried_at=max(thread.retried_at, at - _LONGEST_WAIT),
            session=session,
            thread=f"agent-{agent}" if agent else "",
            **_billed(reply),
            sub_agent=bool(agent),
            settings=settings_in(line, thread.settings),
            providers_reason=(Cause(reason[0]), reason[1]) if reason else None,
            reasoned="thinking" in kinds_in(message),
            final=final,
        )
        if last:
            last.update(call)
            thread.reply = reply
            return
        if follows != thread.last:
            thread.signs.add(Sign.REWIND)
            call.branch = None if follows is None else self.calls[follows].name
        if agent and agent.startswith(_SUMMARIZER):
            thread.signs.add(Sign.COMPACTION)
        idle = {Sign.IMAGE: thread.has_image, Sign.REASONING: not _rules_for(model).drops_thinking}
        call.signs = frozenset(sign for sign in thread.signs if not idle.get(sign))
        has_image = Sign.IMAGE in thread.signs or (
            thread.has_image and Sign.COMPACTION not in thread.signs
        )
        self.calls.append(call)
        self._threads[agent] = _Thread(
            settings=call.settings, has_image=has_image, last=len(self.calls) - 1, reply=reply
        )

    def _summary(self, line: Line, session: str) -> None:
        """A sub-agent's result holds the usage of its last call, with no id and no model."""
        result = line.tool_use_result
        if isinstance(result, ToolResult) and result.agent_id and result.usage:
            thread = f"agent-{as_name(result.agent_id)}"
            billed = _billed(_observed({"usage": result.usage}, None))
            self.calls.append(
                _logged(
                    id=f"{AGENT}:{thread}:{billed['usage'].total_input}{SUMMARY}",
                    model="",
                    at=self._thread(result.agent_id).asked_at or line.at,
                    session=session,
                    thread=thread,
                    **billed,
                    sub_agent=True,
                )
            )


def _is_another_prompt(last: Logged, thread: _Thread, message: Json) -> bool:
    """Tools run while a reply streams, so their results alone do not show that it ended."""
    if not thread.asked_at or (thread.reply and message.get("usage") == thread.reply.usage):
        return False
    return last.differs_from(replace(last, **_billed(_observed(message, None))))


def _observed(message: Json, earlier: Reply | None) -> Reply:
    """A fallback's block is on one line, and the usage that it explains may be on a later one."""
    reply = (
        Reply()
        if earlier is None
        else replace(earlier, usage={}, fees=dict(earlier.fees), declined=dict(earlier.declined))
    )
    _MESSAGES.observe(reply, message | {"type": "message"})
    reply.signature, reply.tokens = None, ()  # they bear on no bill, and are not to be stored
    return reply


def _billed(reply: Reply) -> dict[str, Any]:
    """Fields of `Logged`."""
    counts = _MESSAGES.bill(reply, {})
    if counts is None:
        raise ValueError
    inner = objects(reply.usage.get("iterations"))
    turns = (_MESSAGES.counts(turn, {}) for turn in inner if turn.get("type") == "message")
    summed = counts.server_tools and not counts.fell_back
    return {
        "turns": tuple(turn.usage("5m") for turn in turns if turn) if summed else None,
        "usage": counts.usage("5m"),
        "other_models": {model: more.usage("5m") for model, more in counts.other_models.items()},
        "service_tier": counts.service_tier,
        "region": counts.region,
        "fees": counts.fees,
        "unbilled": counts.waived,
    }
