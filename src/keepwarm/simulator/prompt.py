"""A request as the provider sees it: blocks in the order in which the model reads them."""

from math import ceil
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import encode
from xxhash import xxh3_64_intdigest as digest

from keepwarm.providers.rules import Lifetime, Rules, TokenRates
from keepwarm.simulator.cache import Position

Json = dict[str, Any]
# A setting is no position and has no tokens, but changing it loses every entry after it.
Kind = Literal["setting", "text", "call", "result", "thinking", "other"]

MEDIA_TOKENS = 1500  # an image or a file: the simulator does not open them
PIECE_BYTES = 256  # how finely an automatic cache matches inside a block
REPLY_OPENING_TOKENS = 3  # the part of the framing that follows the last block


class Refusal(Exception):
    """The provider would answer with an error."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Block(Struct, gc=False):
    kind: Kind
    label: str  # tells equal content apart, as a role does, and has no tokens
    content: bytes
    tokens: float
    marker: Lifetime | None = None
    ends_turn: bool = False

    def after(self, prefix: int) -> int:
        return digest(self.content, digest(self.label.encode(), prefix))


class Prompt:
    """What a wire format's reader fills in."""

    def __init__(self, rules: Rules, rates: TokenRates) -> None:
        self.rules = rules
        self.rates = rates
        self.blocks: list[Block] = []
        self.markers: list[Lifetime] = []  # in the request's order
        self.trailing: float = min(rates.framing, REPLY_OPENING_TOKENS)
        self.lifetime = rules.lifetimes[0]  # of what the provider caches unasked
        self.explicit = False
        self.tools: list[str] = []
        self.forced_tool: str | None = None
        self.thinks = False
        self.drops_unbound_thinking = False
        self.warms_only = False

    def add(self, kind: Kind, label: str, content: bytes, tokens: float | None = None) -> Block:
        if tokens is None:
            tokens = len(content) / self.rates.prose
        self.blocks.append(block := Block(kind, label, content, tokens))
        return block

    def text(self, label: str, text: str) -> Block:
        return self.add("text", label, text.encode())

    def data(self, kind: Kind, label: str, value: object) -> Block:
        content = encode(value)
        return self.add(kind, label, content, len(content) / self.rates.tools)

    def tool(self, name: str, definition: Json) -> Block:
        self.tools.append(name)
        return self.data("other", "tool", dict(sorted(definition.items())))

    def thinking(self, text: str | None, signature: str | None) -> Block:
        """The block's label is its signature."""
        return self.add("thinking", signature or "", (text or "").encode())

    def media(self, label: str, value: object) -> Block:
        return self.add("other", label, encode(value, order="sorted"), MEDIA_TOKENS)

    def setting(self, *values: object) -> Block:
        return self.add("setting", "setting", encode(values, order="sorted"), 0)

    def open_messages(self, *settings: object) -> Block:
        """Recordings put the provider's own preamble here, after a marker on the system text."""
        block = self.setting(*settings)
        block.tokens = max(self.rates.framing - REPLY_OPENING_TOKENS, 0)
        if self.tools:
            block.tokens += self.rates.tool_overhead
        return block

    def force(self, name: str | None) -> None:
        """The reply must call this tool, or with None any tool."""
        self.forced_tool = name or next(iter(self.tools), None)

    def last(self) -> Block | None:
        return next((block for block in reversed(self.blocks) if block.kind != "setting"), None)

    def lifetime_named(self, ttl: object, path: str) -> Lifetime:
        for lifetime in self.rules.lifetimes:
            if ttl in (None, lifetime.name):
                return lifetime
        allowed = " or ".join(repr(lifetime.name) for lifetime in self.rules.lifetimes)
        raise Refusal(f"{path}.ttl: Input should be {allowed}")

    def mark(self, block: Block, lifetime: Lifetime) -> None:
        self.markers.append(lifetime)
        if block.marker is None or block.marker.seconds < lifetime.seconds:
            block.marker = lifetime

    def positions(self, prefix: int, *, pieces: bool = False) -> list[Position]:
        """With `pieces`, a long block has positions inside it too."""
        positions = []
        tokens, previous = 0.0, ""
        merges = ("call", "result") if self.rules.merges_tool_runs else ()
        for block in self.blocks:
            if pieces and block.kind != "setting":
                prefix = digest(block.label.encode(), prefix)
                content, size = block.content, len(block.content)
                for end in range(PIECE_BYTES, size, PIECE_BYTES):
                    prefix = digest(content[end - PIECE_BYTES : end], prefix)
                    positions.append(Position(prefix, ceil(tokens + block.tokens * end / size)))
                prefix = digest(content[max(size - 1, 0) // PIECE_BYTES * PIECE_BYTES :], prefix)
            else:
                prefix = block.after(prefix)
            tokens += block.tokens
            if block.kind != "setting":
                continues = block.kind == previous and previous in merges
                positions.append(
                    Position(prefix, ceil(tokens), block.marker, continues, block.ends_turn)
                )
                previous = block.kind
        return positions


def without(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key not in keys}


def listed(content: Any, kind: str = "text") -> list[Json]:
    """A string is one text block."""
    if isinstance(content, str):
        return [{"type": kind, "text": content}]
    return list(content or ())
