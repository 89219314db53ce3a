"""The interface of a lesson store: a log that workers append to, and a snapshot of its start."""

from typing import Protocol

from msgspec import Struct

from keepwarm.errors import KeepwarmError


class StoreError(KeepwarmError):
    """The store cannot be used now. The same work may succeed later."""


class StoreBusy(StoreError):
    """Another process is using the store, which is nothing to warn of."""


class StoreUnwritable(StoreError):
    """The store could not even be made, as on a read-only disk."""


class Newer(StoreError):
    """What is there must be left as it is."""

    def __str__(self) -> str:
        return "a newer keepwarm wrote it"


class News(Struct, frozen=True):
    cursor: str  # where the next read goes on from; empty while there is no log
    batches: list[bytes] = []
    # The reader's place is gone, or it had none. It starts again from `snapshot`, or from nothing.
    restart: bool = False
    snapshot: bytes | None = None


class LessonStore(Protocol):
    """Holds opaque bytes and fails with `StoreError`. One thread uses it at a time."""

    def append(self, batch: bytes) -> int:
        """Add to the log. Returns how many bytes of it the snapshot does not cover."""

    def read(self, cursor: str | None) -> News:
        """What came after `cursor`, in order, from one consistent view."""

    def compact(self, snapshot: bytes, cursor: str, *, erase: bool = False) -> None:
        """Let `snapshot` stand for the log up to `cursor`, unless a later one already does.

        With `erase`, no trace of that log stays, so a reader who is behind starts again.
        """

    def discard(self) -> None:
        """Forget everything, because it is damaged."""

    def close(self) -> None:
        """The next use connects again."""
