"""Finds calls that fill in one prompt template, and prices putting its fixed text first.

Such calls may share too short a prefix to count as misses.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.record import Record
from keepwarm.cache.fingerprints import shared_length
from keepwarm.misses.loss import input_cost, total
from keepwarm.misses.texts import Excerpt, Text, excerpt_of
from keepwarm.providers.rules import Control

_FEWEST = 5  # calls
_FIXED = 0.9  # a phrase that this share of the calls has is part of the template
_PHRASE, _SAMPLE = 5, 100  # words; calls


class Template(Struct, frozen=True, kw_only=True):
    """Calls that fill in one prompt differently. Tokens are estimates, for one call."""

    calls: int
    variants: int = 1  # templates that differ at the same place, and get the same advice
    model: str
    opening: str
    mean_tokens: int
    prefix_tokens: int  # before the first difference
    fixed_tokens: int  # in any place
    minimum: int
    excerpt: Excerpt
    input_usd: Decimal | None  # of all these calls, with no caching
    # Shares of that cost.
    gathering_saves: float  # with the fixed text first, were it long enough to be cached
    growing_saves: float  # with it first, and lengthened to the minimum
    markers_add: float | None = None  # with markers on the system prompt and the last message


def find_templates(
    requests: Iterable[Text], records: Sequence[Record]
) -> Iterator[tuple[Template, list[int]]]:
    """Each with the indexes of its calls: first turns that open alike, and then mostly differ."""
    families: dict[tuple[str, int], dict[int, Text]] = defaultdict(dict)
    for index, text in enumerate(requests):
        first_turn = all(block.role != "assistant" for block in text.blocks)
        has_cache = text.layout.rules.control is not Control.NONE
        if first_turn and has_cache and text.start < len(text.blocks):
            families[text.model, text.blocks[text.start].gist][index] = text
    for family in sorted(families.values(), key=len, reverse=True):
        texts = list(family.values())
        versions = {text.blocks[text.start].digest for text in texts}
        if len(texts) >= _FEWEST and len(versions) > len(texts) / 2:
            found = _measure(texts, [records[at] for at in family])
            if found is not None:
                yield found, list(family)


def alike_as_one(templates: Iterable[Template]) -> list[Template]:
    """One program that asks about many documents has a template for each. Its fix is one."""
    groups: dict[tuple[object, ...], list[Template]] = defaultdict(list)
    for it in templates:
        groups[it.model, it.excerpt.path, it.fixed_tokens >= it.minimum].append(it)
    return [_joined(group) for group in groups.values()]


def _joined(group: list[Template]) -> Template:
    calls, sizes = sum(it.calls for it in group), [it.calls * it.mean_tokens for it in group]

    def per_call(tokens: Iterable[int]) -> int:
        return round(fmean(tokens, [it.calls for it in group]))

    adds = [it.markers_add for it in group if it.markers_add is not None]
    return replace(
        group[0],
        calls=calls,
        variants=len(group),
        mean_tokens=per_call(it.mean_tokens for it in group),
        prefix_tokens=per_call(it.prefix_tokens for it in group),
        fixed_tokens=per_call(it.fixed_tokens for it in group),
        input_usd=total(it.input_usd for it in group),
        gathering_saves=fmean([it.gathering_saves for it in group], sizes),
        growing_saves=fmean([it.growing_saves for it in group], sizes),
        markers_add=fmean(adds, sizes) if len(adds) == len(group) else None,
    )


def _measure(texts: list[Text], records: list[Record]) -> Template | None:
    rules, calls = texts[0].layout.rules, len(texts)
    wholes = ["\n".join(map(text.text, range(len(text.blocks)))) for text in texts]
    # The simulator's own count, spread evenly over the bytes.
    tokens = sum(record.usage.total_input for record in records if record.usage)
    rate = tokens / sum(len(whole.encode()) for whole in wholes)
    shared = min(wholes)[: shared_length(min(wholes), max(wholes))]
    excerpt = excerpt_of(texts[wholes.index(min(wholes))], texts[wholes.index(max(wholes))])
    if excerpt is None or not tokens:
        return None
    prefix = round(len(shared.encode()) * rate)
    fixed = max(prefix, round(_fixed_bytes(wholes) * rate))
    lifetime = rules.lifetimes[0]
    times = [record.at for record in records]
    cold = 1 + sum(later - earlier > lifetime.seconds for earlier, later in pairwise(times))
    per_token = cold * lifetime.write + (calls - cold) * rules.read
    return Template(
        calls=calls,
        model=texts[0].model,
        opening=texts[0].opening(),
        mean_tokens=round(tokens / calls),
        prefix_tokens=prefix,
        fixed_tokens=fixed,
        minimum=rules.minimum,
        excerpt=excerpt,
        input_usd=input_cost(records, uncached=True),
        gathering_saves=fixed * (calls - per_token) / tokens,
        growing_saves=(fixed * calls - max(fixed, rules.minimum) * per_token) / tokens,
    )


def _fixed_bytes(wholes: list[str]) -> int:
    """Of the words in common phrases, so that a line with one blank filled in still counts."""
    sample = [whole.split() for whole in wholes[:: -(-len(wholes) // _SAMPLE)]]
    seen = Counter(phrase for words in sample for phrase in set(_phrases(words)))
    shortest = min(sample, key=len)
    covered = {
        at
        for start, phrase in enumerate(_phrases(shortest))
        if seen[phrase] >= _FIXED * len(sample)
        for at in range(start, start + _PHRASE)
    }
    return sum(len(shortest[at].encode()) + 1 for at in covered)


def _phrases(words: list[str]) -> Iterator[int]:
    return map(hash, zip(*(words[at:] for at in range(_PHRASE)), strict=False))
