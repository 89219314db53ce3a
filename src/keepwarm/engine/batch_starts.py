"""Remembers who created each batch, since its results may be read days later by another process."""

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.bounded import Bounded
from keepwarm.cache.tree import Lesson
from keepwarm.formats.reader import Keyed


class BatchStart(Struct, frozen=True, array_like=True):
    """What the call that created a batch knew, for the rows of its results."""

    at: float
    account: int
    session: str | None
    tenant: str | None
    label: str | None
    is_on: bool  # keepwarm was: it was neither off nor in shadow
    ours_alone: bool  # it had markers of keepwarm's, and none of the caller's


class BatchNamed(Lesson, frozen=True):
    name: int  # for the batch, or for its output file
    start: BatchStart


class Pruned(Lesson, frozen=True):
    """The user has deleted some calls, so their batches are to keep no names."""

    tenant: int | None = None  # a keyed hash; None for all
    before: float | None = None


class BatchStarts:
    def __init__(self, keyed: Keyed) -> None:
        self._keyed = keyed
        self.by_name: Bounded[int, BatchStart] = Bounded(10_000)

    def forget_names(self, pruned: Pruned) -> bool:
        """Whether there were any. Those batches' results are still counted, with no hints."""
        named = {
            name: replace(start, session=None, tenant=None, label=None)
            for name, start in self.by_name.items()
            if (start.session or start.tenant or start.label)
            and (pruned.before is None or start.at < pruned.before)
            and pruned.tenant in (None, self._keyed(ascii(start.tenant)))
        }
        self.by_name.update(named)
        return bool(named)
