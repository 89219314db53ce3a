"""A request as the cache sees it: its prefixes, their lengths, and where a marker can go."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping

from msgspec import Struct

from keepwarm.formats.blocks import Block, Request, Section
from keepwarm.formats.reader import Keyed
from keepwarm.lazy import lazy
from keepwarm.providers.rules import Lifetime, Rules

# Text may have this many times the tokens that its bytes suggest, as a table of figures does.
_DOUBT = 2
_SLIGHT_DOUBT = 1.01  # likewise, once the provider has counted a longer prefix


class Marker(Struct, frozen=True):
    index: int  # of the block that ends the prefix
    lifetime: Lifetime


class Marking(Struct, frozen=True):
    """All that a request says about what to cache."""

    markers: tuple[Marker, ...] = ()  # in order
    lifetime: Lifetime | None = None  # for the whole request, where it is set that way
    explicit: bool = False  # the provider's own breakpoint is turned off


class Layout:
    """Blocks are named by their index. The index -1 stands for the empty prefix."""

    def __init__(
        self,
        request: Request,
        rules: Rules,
        *,
        keyed: Keyed,
        cache: int,
        accepts: Callable[[Block], bool],
        theirs: Marking,
        apart: int = 0,
    ) -> None:
        self.request, self.blocks, self.rules = request, request.blocks, rules
        self.cache = cache  # names the account and model
        self.theirs = theirs  # what the caller has asked for
        self.apart = apart  # the tokens that are in no block, and are never cached
        self.tools, self.system, self.messages = map(request.span, Section)
        self.last = len(self.blocks) - 1
        self.scale = 1.0  # the application's real tokens for each estimated one
        self._accepts = accepts
        self.counts: dict[int, int] = {}  # the lengths that bills have shown, by block in order
        self._counted = [-1]  # the keys of `counts`, after the empty prefix
        self._tokens: dict[int, int] = {-1: 0}
        # ids[i] names the prefix that ends with block i. Chains restart with each run, so that a
        # changed system prompt leaves the messages' hashes valid; the salt joins them up.
        self.ids: list[int] = []
        self._stops = [*(run.start for run in request.runs[1:]), len(self.blocks)]
        self._bases: list[tuple[float, float]] = []  # tokens before each run, and bytes to a token
        tokens, rates = 0.0, rules.tokens
        for run, stop in zip(request.runs, self._stops, strict=False):
            settings = [request.settings.get(name) for name in run.settings]
            salt = keyed(self.ids[-1] if self.ids else cache, settings)
            self.ids += [block.chain ^ salt for block in self.blocks[run.start : stop]]
            rate = rates.tools if run.section is Section.TOOLS else rates.prose
            if run.section is Section.MESSAGES:
                tokens += rates.framing + (rates.tool_overhead if self.tools else 0)
            self._bases.append((tokens, rate))
            tokens += self.blocks[stop - 1].size / rate

    @property
    def prompt(self) -> int:
        """A name for the whole prompt, as this cache knows it."""
        return self.ids[-1] if self.ids else self.cache

    # Lengths

    def counted(
        self, counts: Mapping[int, int], scale: float, apart: int | None = None
    ) -> "Layout":
        """A copy that knows the provider's own count of some prefixes, by block."""
        layout = object.__new__(type(self))  # as `copy` would, in a fifth of the time
        layout.__dict__.update(self.__dict__)
        layout.scale, layout.apart = scale, self.apart if apart is None else apart
        kept: list[tuple[int, int]] = []
        for count in sorted(counts.items()):
            while kept and kept[-1][1] > count[1]:  # a longer prefix's bill has contradicted it
                kept.pop()
            kept.append(count)
        layout.counts = dict(kept)
        layout._counted, layout._tokens = [-1, *layout.counts], {-1: 0} | layout.counts
        return layout

    def beside(self, other: "Layout", total: int) -> "Layout":
        """A copy with its length corrected, given that `other`, an edit of it, has `total` tokens.

        `other` may also be this very layout, or the request that this one is an edit of.
        """
        if other.blocks is not self.blocks and self.blocks and other.blocks:
            whole = other.estimate(other.last) + other.apart
            more = self.estimate(self.last) + self.apart - whole
            if opaque := other.opaque(other.last):  # they hold what the text does not explain
                each = max(0, total - whole * other.scale) / opaque
                total += round(more * other.scale + each * (self.opaque(self.last) - opaque))
            else:
                total += round(more * total / max(whole, 1))
        tokens = max(0, total - self.apart) if self.blocks else 0
        counts = self.counts | {self.last: tokens} if self.blocks else {}
        return self.counted(counts, self.scale, max(0, total - tokens))

    @property
    def total(self) -> int:
        return self.tokens(self.last) + self.apart

    def tokens(self, index: int) -> int:
        """The length of the prefix that ends with this block."""
        if (tokens := self._tokens.get(index)) is None:
            tokens = self._tokens[index] = round(self._interpolate(index))
        return tokens

    def estimate(self, index: int) -> float:
        """The length of that prefix, estimated from its bytes alone."""
        if index < 0:
            return 0.0
        base, rate = self._bases[bisect_right(self._stops, index)]
        return base + self.blocks[index].size / rate

    def opaque(self, index: int) -> int:
        """How many images, files and encrypted blocks the messages have, up to this block."""
        return self.blocks[index].opaque if index in self.messages else 0

    def _interpolate(self, index: int) -> float:
        at = bisect_left(self._counted, index)
        start = self._counted[at - 1]
        least, added = self._tokens[start], self.estimate(index) - self.estimate(start)
        if at == len(self._counted):
            return least + added * self.scale
        end = self._counted[at]
        most, span = self._tokens[end], self.estimate(end) - self.estimate(start)
        if not (opaque := self.opaque(end) - self.opaque(start)):
            return least + (most - least) * added / (span or 1)
        # What the text does not explain belongs to the files, images and encrypted blocks.
        each = (most - least - span * self.scale) / opaque
        tokens = least + added * self.scale + each * (self.opaque(index) - self.opaque(start))
        return min(max(tokens, least), most)

    def is_cacheable(self, index: int) -> bool:
        """Whether that prefix may reach the provider's minimum.

        A marker under the minimum is ignored at no charge, but a missing one loses the cache. So
        doubt counts in its favour.
        """
        if index < 0:
            return False
        if (tokens := self.tokens(index)) >= self.rules.minimum:
            return True
        start = self._counted[-1]
        if index <= start:
            return index not in self._counted and tokens * _SLIGHT_DOUBT >= self.rules.minimum
        least = self._tokens[start]
        is_opaque = self.opaque(index) > self.opaque(start)
        return is_opaque or least + (tokens - least) * _DOUBT >= self.rules.minimum

    # Places

    def markable(self, index: int) -> bool:
        return self._accepts(self.blocks[index])

    def markable_before(self, stop: int, start: int = 0) -> int | None:
        """The last block of `range(start, stop)` that can take a marker."""
        return next(filter(self.markable, range(stop - 1, start - 1, -1)), None)

    @lazy
    def previous_turn(self) -> int | None:
        """Where the request before this one ended, if this one adds a reply and more to it."""
        replied = False
        for index in reversed(self.messages):
            if self.blocks[index].role == "assistant":
                replied = True
            elif replied:
                return index
        return None
