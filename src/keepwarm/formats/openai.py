"""What OpenAI's two formats, Chat Completions and Responses, have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Raw, Struct, json

from keepwarm.formats.base import Dialect, take_markers, text_part
from keepwarm.formats.blocks import Block, Kind, Part, Request, Run, Section, Separator
from keepwarm.formats.document import Document, opened
from keepwarm.formats.reply import MEDIA_KINDS, Counts, Fee, by_lifetime, count, dig
from keepwarm.providers.names import identify
from keepwarm.providers.profiles import NAMED
from keepwarm.providers.rules import Control, Endpoint, Rules

SYSTEM_ROLES = ("system", "developer")
_MEDIA = {
    "image_url": Kind.IMAGE,
    "input_image": Kind.IMAGE,
    "file": Kind.DOCUMENT,
    "input_file": Kind.DOCUMENT,
}
KEY_FIELD = "prompt_cache_key"
_OPTIONS = "prompt_cache_options"
_RETENTION = "prompt_cache_retention"
# As gateways, xAI and MiMo count them.
_FEES = {
    Fee.WEB_SEARCH: (
        "server_tool_use.web_search_requests",
        "server_tool_use_details.web_search_requests",
        "server_side_tool_usage_details.web_search_calls",
        "web_search_usage.tool_usage",
    ),
    Fee.OTHER: ("server_side_tool_usage_details.x_search_calls", "num_sources_used"),
}


def is_claude(rules: Rules) -> bool:
    """Behind a gateway, Claude keeps its tools and system text where other models keep nothing."""
    return rules.control is Control.MARKERS


def is_not_claude(rules: Rules) -> bool:
    return not is_claude(rules)


PLAIN_TEXT = {"type": "text"}  # as the format of the output
SEPARATORS = (
    Separator(KEY_FIELD, Section.TOOLS, only=lambda rules: rules.key_separates),
    Separator("service_tier", Section.TOOLS, ("auto", "default"), only=is_not_claude),
    Separator("parallel_tool_calls", Section.TOOLS, (True,), only=is_not_claude),
)


class _Role(Struct):
    role: Any = None
    type: Any = None


_read_role = json.Decoder(_Role | str).decode


class OpenAIStyle(Dialect):
    takes_edits = True
    key_field = KEY_FIELD
    input_name: ClassVar[str]
    output_name: ClassVar[str]

    def accepts(self, block: Block, rules: Rules) -> bool:
        if rules.control is Control.BREAKPOINTS:
            return block.markable and block.kind is not Kind.TOOL
        # Gateways that translate for Claude promise to carry a marker on text alone.
        return super().accepts(block, rules) and block.kind not in _MEDIA.values()

    def request_lifetime(self, document: Document) -> str | None:
        ttl = document.get(_OPTIONS, "ttl") or document.get(_RETENTION)
        return str(ttl) if ttl else None

    def is_explicit(self, document: Document) -> bool | None:
        mode = document.get(_OPTIONS, "mode")
        return None if mode is None else bool(mode == "explicit")

    def mark(
        self, document: Document, request: Request, index: int, ttl: str | None, rules: Rules
    ) -> Document:
        if rules.control is not Control.BREAKPOINTS:
            return super().mark(document, request, index, ttl, rules)
        # Without a lifetime of its own it has the request's, which `set_options` gives.
        marker = {"mode": "explicit"} | ({"ttl": ttl} if ttl else {})
        document, holder, place = self._listed(document, request, index)
        return document.set((*holder, place, "prompt_cache_breakpoint"), marker)

    def unmark_request(self, document: Document, rules: Rules) -> Document:
        document = super().unmark_request(document, rules)
        if rules.control is not Control.BREAKPOINTS or self.is_explicit(document) is None:
            return document
        options = opened(document.node(_OPTIONS))
        del options["mode"]
        return document.set((_OPTIONS,), options) if options else document.without(_OPTIONS)

    def only_warms(self, document: Document) -> bool:
        return document.get(_OPTIONS, "prewarm") is True or super().only_warms(document)

    def set_options(self, document: Document, *, ttl: str | None, explicit: bool) -> Document:
        if ttl == "24h":  # models before GPT-5.6 know only the older field
            return document.set((_RETENTION,), ttl)
        if ttl:
            document = document.set((_OPTIONS, "ttl"), ttl)
        return document.set((_OPTIONS, "mode"), "explicit") if explicit else document

    def usual_provider(self, model: str) -> str | None:
        family = identify(model).family
        if "/" in model or family not in ("gpt", *NAMED):
            return None
        return "openai" if family == "gpt" else family

    def counts(self, usage: dict[str, Any], headers: Mapping[str, str]) -> Counts | None:
        counted = count(usage, f"{self.input_name}_tokens")
        if counted is None:
            return None
        details = f"{self.input_name}_tokens_details"
        counts = Counts(
            total_input=counted,
            output=count(usage, f"{self.output_name}_tokens") or 0,
            read=count(
                usage,
                f"{details}.cached_tokens",
                f"{details}.cached_read_tokens",  # Bifrost
                "prompt_cache_hit_tokens",
                "num_cached_tokens",
                "cached_tokens",
                "cache_read_input_tokens",
            ),
            write=count(
                usage,
                f"{details}.cache_write_tokens",
                f"{details}.cached_write_tokens",  # Bifrost
                f"{details}.cache_creation_input_tokens",
                "cache_creation_input_tokens",
            )
            or 0,
            write_by_ttl=_split_in_usage(usage, details) or _split_in_headers(headers),
            marked_read=dig(usage, details, "cache_type") == "ephemeral",  # Qwen
            server_tools=bool(
                usage.get("num_server_side_tools_used") or usage.get("server_tool_use_details")
            ),
            fees={fee: uses for fee, names in _FEES.items() if (uses := count(usage, *names))},
            media={
                f"{bucket}_{kind}": tokens
                for bucket, holder in (
                    ("input", details),
                    ("read", f"{details}.cached_tokens_details"),
                    ("output", f"{self.output_name}_tokens_details"),
                )
                for kind in MEDIA_KINDS
                if (tokens := count(usage, f"{holder}.{kind}_tokens"))
            },
        )
        # xAI and Gemini leave reasoning out of the output count, but bill it and total it.
        total = count(usage, "total_tokens") or 0
        reasoning = count(usage, f"{self.output_name}_tokens_details.reasoning_tokens")
        is_explained = total - counted - counts.output == reasoning
        counts = counts.settled(is_gross=True, total=None if is_explained else total)
        hidden = total - counts.total_input - counts.output
        if hidden > 0 and hidden != count(usage, f"{details}.audio_tokens"):
            counts.output += hidden
        return counts


def takes_late_system(endpoint: Endpoint) -> bool:
    """Other hosts' templates often refuse a late system message, or two user turns in a row."""
    return endpoint.profile in ("openai", "azure") and not endpoint.guessed


def message_runs(document: Document, key: str) -> list[Run]:
    """The list at `key`, cut where its opening system messages end."""
    items, bare = document.items(key)
    opening = next((at for at, item in enumerate(items) if not _is_system(item)), len(items))
    return [
        Run(Section.SYSTEM, (key,), items, bare, range(opening)),
        Run(Section.MESSAGES, (key,), items, bare, range(opening, len(items))),
    ]


def tool_part(tool: dict[str, Any]) -> Part:
    markers = take_markers(tool)
    name = dig(tool, "function", "name") or tool.get("name") or tool.get("type")
    kind = None if tool.get("defer_loading") else Kind.TOOL
    return Part(kind, tool, markable=True, markers=markers, name=str(name))


def content_parts(content: Any, role: str, text_type: str | None) -> list[Part]:
    if not isinstance(content, list):
        return [text_part(content, None, role)] if content else []
    parts = []
    for index, block in enumerate(content):
        markers = take_markers(block)
        name = str(dig(block, "type"))
        if name in (text_type, "output_text"):
            part = text_part(block.get("text"), index, role, markers)
            part.markable &= name == text_type
        else:
            part = Part(_MEDIA.get(name, Kind.OTHER), block, index, role, name in _MEDIA, markers)
        parts.append(part)
    return parts


def _is_system(item: Raw) -> bool:
    found = _read_role(item)
    return isinstance(found, _Role) and found.role in SYSTEM_ROLES


def _split_in_usage(usage: dict[str, Any], details: str) -> dict[str, int]:
    """The tokens written for each lifetime: as OpenAI, Anthropic, LiteLLM or Bifrost gives them."""
    anthropics = usage.get("cache_creation") or dig(usage, details, "cache_creation_token_details")
    return (
        by_lifetime(dig(usage, details, "cache_write_tokens_details"), "ttl_", "_tokens")
        or by_lifetime(anthropics, "ephemeral_", "_input_tokens")
        or by_lifetime(
            dig(usage, details, "cached_write_token_details"), "cached_write_tokens_", ""
        )
    )


def _split_in_headers(headers: Mapping[str, str]) -> dict[str, int]:
    """Kimi's Chat endpoint gives the split by lifetime nowhere else."""
    found = {ttl: headers.get(f"msh-usage-cache-write-tokens-{ttl}", "") for ttl in ("5m", "1h")}
    return {ttl: int(tokens) for ttl, tokens in found.items() if tokens.isdecimal()}
