"""A system prompt in named sections, ordered from least to most changing."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Self, get_args

from keepwarm.agent import framing
from keepwarm.agent.tools import GivenTool, read_tool
from keepwarm.errors import ConversationError
from keepwarm.formats.turns import GAP, Tool, sendable

Layer = Literal["instructions", "project", "memory"]
LAYERS: tuple[Layer, ...] = get_args(Layer)


class Section(NamedTuple):
    layer: Layer
    name: str
    text: str


class Prompt:
    """A system prompt in named sections, with its tools. Many conversations can share one.

    Tools are typed functions, or dicts in a provider's or MCP's shape, and are kept in order of
    name. Those in `on_demand` reach the model only when they are needed.
    """

    def __init__(
        self,
        tools: Iterable[GivenTool] = (),
        *,
        on_demand: Iterable[GivenTool] = (),
    ) -> None:
        self.tools, self.on_demand = _in_order(tools), _in_order(on_demand)
        seen = set()
        for tool in self.tools + self.on_demand:
            if tool.name in seen:
                raise ConversationError(f"Two tools are named {tool.name!r}.")
            seen.add(tool.name)
        if own := [tool.name for tool in self.on_demand if tool.schema is None]:
            raise ConversationError(f"The provider's own tool {own[0]!r} cannot be on demand.")
        self._sources: dict[str, tuple[Layer, bool, str | Callable[[], str | None]]] = {}
        self._built: tuple[list[Section], str] = [], ""

    def add(
        self,
        name: str,
        text: str | Callable[[], str | None],
        *,
        layer: Layer = "instructions",
        volatile: bool = False,
    ) -> Self:
        """Add a section, or replace the one of that name in its place. Empty text is left out.

        `text` may be a function, which is called for each turn. The layers are sent in this order:
        `"instructions"`, `"project"`, `"memory"`. Set `volatile` for text that changes often.
        """
        if layer not in LAYERS:
            raise ConversationError(f"Unknown layer {layer!r}; allowed: {', '.join(LAYERS)}.")
        if not (isinstance(text, str) or callable(text)):
            raise ConversationError(f"The section {name!r} needs text, or a function giving text.")
        self._sources[name] = layer, volatile, text
        return self

    def remove(self, name: str) -> None:
        """Remove the section of that name, if there is one."""
        self._sources.pop(name, None)

    def sections(self, *, volatile: bool) -> list[Section]:
        """The stable or the volatile sections, as they read now."""
        found = []
        for name, (layer, changes, source) in list(self._sources.items()):
            if changes == volatile:
                text = source() if callable(source) else source
                if not isinstance(text, str | None):
                    raise ConversationError(f"The section {name!r} gave something other than text.")
                if text and text.strip():
                    found.append(Section(layer, sendable(str(name)), sendable(text)))
        return sorted(found, key=lambda section: LAYERS.index(section.layer))

    @property
    def stable(self) -> str:
        sections = self.sections(volatile=False)
        if sections != self._built[0]:
            self._built = sections, "".join(blocks(sections))
        return self._built[1]

    @property
    def volatile(self) -> str:
        return self._volatile_after(self.stable)

    @property
    def text(self) -> str:
        """The whole prompt. `stable` is its first part, and `volatile` is the rest."""
        stable = self.stable
        return stable + self._volatile_after(stable)

    def _volatile_after(self, stable: str) -> str:
        text = "".join(blocks(self.sections(volatile=True)))
        return GAP + text if stable and text else text


def blocks(sections: list[Section]) -> list[str]:
    """One text for each layer. A gap opens the later block, so the earlier one never changes."""
    layers = (
        GAP.join(framing.section(s.name, s.text) for s in sections if s.layer == layer)
        for layer in LAYERS
    )
    return [GAP * bool(n) + text for n, text in enumerate(filter(None, layers))]


def _in_order(tools: Iterable[GivenTool]) -> tuple[Tool, ...]:
    return tuple(sorted(map(read_tool, tools), key=lambda tool: tool.name))
