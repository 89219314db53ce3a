"""The base of every object that keepwarm puts in the place of one of an SDK's."""

from typing import Any


class StandIn:
    """Passes for `inner`, in `isinstance` too, except in what a subclass defines.

    SDKs check the class of their HTTP client and of its streams, and those classes come from
    httpx, httpx2 or the user. A subclass lists its own attributes in `__slots__`.
    """

    __slots__ = ("__weakref__", "inner")
    inner: Any

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.inner.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.inner, name, value)


def bare(thing: Any) -> Any:
    return thing.inner if isinstance(thing, StandIn) else thing
