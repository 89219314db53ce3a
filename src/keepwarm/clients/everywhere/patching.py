"""Replaces a library's function or method with one that calls the original."""

from collections.abc import Callable
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any

from keepwarm.clients.private import need


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator: calls of `owner.name` go to the function, with the original as first argument.

    It raises `OutOfReach` if this version of the library has no such name.
    """
    original = need(owner, name)

    def install(hook: Callable[..., Any]) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await hook(original, *args, **kwargs)

        setattr(owner, name, wraps(original)(call_async if iscoroutinefunction(hook) else call))

    return install
