"""Gemini's Interactions API. Its cache is implicit, so it is only metered."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from keepwarm.formats.base import Dialect
from keepwarm.formats.blocks import Kind, Part, Run, Section
from keepwarm.formats.document import Document, Json, objects
from keepwarm.formats.gemini import Gemini, media_in
from keepwarm.formats.reply import Counts, Fee, Reply, count, dig

_STEPS = {
    "function_call": (Kind.TOOL_CALL, "assistant"),
    "function_result": (Kind.TOOL_RESULT, "tool"),
    "thought": (Kind.THINKING, "assistant"),
}
_MEDIA = {"image": Kind.IMAGE} | dict.fromkeys(("audio", "video", "document"), Kind.DOCUMENT)
_DETAILS = {
    "input": "input_tokens_by_modality",
    "read": "cached_tokens_by_modality",
    "output": "output_tokens_by_modality",
}
_FEES = {"google_search": Fee.WEB_SEARCH, "google_maps": Fee.MAPS}
# The second is how the API's first version spelled it.
_OPENING = ("interaction.created", "interaction.status_update")
_TERMINAL = ("interaction.completed", "interaction.complete", "interaction.cancelled")


class Interactions(Dialect):
    name = "gemini-interactions"
    system_fields = ("system_instruction",)
    turns_field = "input"
    stored_path = re.compile(r"/interactions/([^/:]+)(?:[/:]cancel)?$")
    limit_fields = ("generation_config.max_output_tokens",)

    def serves(self, path: str) -> bool:
        return path.endswith("/interactions")

    def parts(self, run: Run, item: Any) -> Iterator[Part]:
        if run.section is Section.TOOLS:
            yield Part(Kind.TOOL, item, name=str(item.get("name") or item.get("type")))
        elif isinstance(item, str):
            yield Part(Kind.TEXT, item, role="system" if run.section is Section.SYSTEM else "user")
        elif step := _STEPS.get(item.get("type")):
            yield Part(step[0], item, role=step[1])
        else:
            by_model = item.get("type") == "model_output" or item.get("role") == "model"
            role, content = "assistant" if by_model else "user", item.get("content") or item
            if isinstance(content, list):
                yield from (_part(each, index, role) for index, each in enumerate(content))
            else:
                yield _part(content, None, role)

    def request_marker(self, document: Document) -> str | None:
        return None  # here `cache_control` only switches the implicit cache off

    def continues(self, document: Document) -> str | None:
        found = document.get("previous_interaction_id") or document.get("cached_content")
        return str(found) if found else None

    def stores_reply(self, document: Document) -> bool:
        return document.get("store") is not False

    def refusal(self, status: int, code: str, message: str) -> tuple[dict[str, str], Json]:
        return Gemini().refusal(status, code, message)

    def is_opening(self, event: dict[str, Any]) -> bool:
        return event.get("event_type") in _OPENING

    def observe(self, reply: Reply, event: dict[str, Any]) -> None:
        name, body = event.get("event_type"), event.get("interaction") or event
        # Each of these is the total so far. A step's own share is `step_usage`.
        for usage in dig(event, "metadata", "total_usage"), event.get("usage"), body.get("usage"):
            reply.merge(usage)
        reply.describe(
            id=body.get("id") or event.get("interaction_id"),
            model=body.get("model") or body.get("agent"),
            tier=body.get("service_tier"),
        )
        reply.server_tools |= "agent" in body
        if "status" in body:
            reply.running = body["status"] in ("queued", "in_progress")
        if name in _TERMINAL:
            reply.complete, reply.ended, reply.running = True, True, False

    def counts(self, usage: dict[str, Any], headers: Mapping[str, str]) -> Counts | None:
        prompt = count(usage, "total_input_tokens")
        if prompt is None:
            return None
        # As in generateContent: thoughts and what its own tools fetch are counted apart.
        fetched = count(usage, "total_tool_use_tokens") or 0
        thoughts = count(usage, "total_thought_tokens", "total_reasoning_tokens") or 0
        return Counts(
            total_input=prompt + fetched,
            output=(count(usage, "total_output_tokens") or 0) + thoughts,
            read=count(usage, "total_cached_tokens") or 0,
            server_tools=bool(fetched) or prompt > (count(usage, "initial_input_tokens") or prompt),
            fees={
                _FEES.get(str(tool.get("type")), Fee.OTHER): count(tool, "count") or 0
                for tool in objects(usage.get("grounding_tool_count"))
            },
            media=media_in(usage, _DETAILS, "tokens"),
        ).settled(is_gross=True, total=count(usage, "total_tokens"))


def _part(content: Any, index: int | None, role: str) -> Part:
    if isinstance(content, str) or content.get("type") == "text":
        return Part(Kind.TEXT, dig(content, "text") or content, index, role)
    if kind := _MEDIA.get(content.get("type")):
        return Part(kind, {"inline_data": content}, index, role)  # so that it is weighed as media
    return Part(Kind.OTHER, content, index, role)
