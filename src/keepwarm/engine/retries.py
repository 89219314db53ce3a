"""A retry that redeems a token has to carry the first try's prompt, and so its edits too."""

from typing import NamedTuple

from msgspec.structs import replace

from keepwarm.cache.layout import Layout, Marker, Marking
from keepwarm.engine.editing import noted, with_prompt
from keepwarm.engine.memory import Memory
from keepwarm.engine.stabilize.repairs import Recipe
from keepwarm.engine.values import Parsed, Planned
from keepwarm.formats.blocks import Request, Run
from keepwarm.formats.document import Document
from keepwarm.providers.rules import Control
from keepwarm.settings import Settings


class Retry(NamedTuple):
    first_try: Recipe | None  # None if another machine made it: the same rules are the best guess
    kept: int  # how many messages that had. A retry can add the reply so far


def blank_recipe(parsed: Parsed, settings: Settings) -> Recipe | None:
    """None unless a reply may offer a token or sign thinking, for a prompt that may be edited."""
    stabilized = settings.stabilize and parsed.dialect.offers_tokens
    edited = parsed.rules.control is Control.MARKERS or stabilized or parsed.rules.binds_thinking
    edits = parsed.endpoint.edits and edited
    if not edits or parsed.prompt is None or not parsed.layout.messages:
        return None
    return Recipe(parsed.layout.blocks[-1].item + 1)


def retry_of(memory: Memory, planned: Planned) -> Retry | None:
    parsed, layout = planned.parsed, planned.layout
    if planned.recipe is None or (token := parsed.dialect.redeems(planned.json)) is None:
        return None
    asked = (at for at in reversed(layout.messages) if layout.blocks[at].role != "assistant")
    ends = range(len(layout.blocks) - 1, next(asked, layout.messages.start) - 1, -1)
    prompts = [prompt_name(parsed, end) for end in ends]
    redeemed = memory.keyed(parsed.account, token)
    names = [*(prompt ^ redeemed for prompt in prompts), *prompts]
    first = next(
        (memory.forms.recipes[name] for name in names if name in memory.forms.recipes), None
    )
    return Retry(first, first.messages if first else layout.blocks[ends[-1]].item + 1)


def prompt_name(parsed: Parsed, end: int = -1) -> int:
    """A name for the caller's prompt up to block `end`, which is the same for every model."""
    blocks, name = parsed.layout.blocks, parsed.stored or parsed.account
    for run in parsed.layout.request.runs[1:]:
        name ^= blocks[run.start - 1].chain
    return name ^ blocks[end].chain


def set_aside(memory: Memory, planned: Planned, kept: int) -> Planned:
    """The request with only its first `kept` messages."""
    run, planned = planned.layout.request.runs[-1], noted(planned, messages=kept)
    kept = _with_notes(planned.parsed, run, kept)
    if kept >= len(run.items):
        return planned
    return with_prompt(memory, planned, planned.json.splice(run.path, kept, len(run.items), []))


def put_back(memory: Memory, planned: Planned, whole: Request, kept: int) -> Planned:
    """Add again the messages that were set aside from `whole`."""
    run = whole.runs[-1]
    rest = [run.items[at] for at in range(_with_notes(planned.parsed, run, kept), len(run.items))]
    if not rest:
        return planned

    def extended(document: Document) -> Document:
        end = len(document.items(*run.path)[0])
        return document.splice(run.path, end, end, rest)

    # The layout has to cover all that is billed.
    laid_out = with_prompt(memory, planned, extended(planned.layout.request.document))
    return replace(laid_out, document=extended(planned.json))


def _with_notes(parsed: Parsed, run: Run, kept: int) -> int:
    """Signed history can hold a note as a message that the caller did not send."""
    return kept + len(run.items) - len(parsed.layout.request.runs[-1].items)


def marking_from(recipe: Recipe, layout: Layout) -> Marking:
    ours, retimed = (
        [Marker(index, layout.rules.lifetime(name)) for index, name in noted]
        for noted in (recipe.marks, recipe.retimed)
    )
    markers = sorted((*(retimed or layout.theirs.markers), *ours), key=lambda marker: marker.index)
    return replace(layout.theirs, markers=tuple(markers))
