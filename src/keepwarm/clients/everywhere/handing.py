"""The class attribute that gives an SDK a delegate in place of its HTTP client.

After `uninstrument` the attribute stays on its class, and gives the real HTTP client. If it were
removed between the editing of a request and its sending, nothing would filter that request's reply
or withdraw a rejected edit.
"""

from collections.abc import Callable
from inspect import getattr_static
from typing import Any
from weakref import WeakKeyDictionary

from keepwarm.clients import ambient
from keepwarm.clients.attempt import EVERYWHERE, Attempt, settled
from keepwarm.clients.over_httpx import HttpxDelegate
from keepwarm.clients.pinging import TokenSource
from keepwarm.clients.private import OutOfReach, StandIn
from keepwarm.runtime.unseen import warn_unseen

Offer = Callable[[Any, Any], Any]  # from the owner and what it stores, to what is handed out

_ABSENT = object()
_attempts: WeakKeyDictionary[Any, Attempt] = WeakKeyDictionary()
_unsent: "WeakKeyDictionary[Any, Delegate]" = WeakKeyDictionary()  # by whom each was built


def hand_out(kind: type, name: str, offer: Offer) -> None:
    uses = [getattr(member, "__code__", None) for member in vars(kind).values()]
    declared = name in vars(kind) or name in getattr(kind, "__annotations__", ())
    if not declared and not any(code and name in code.co_names for code in uses):
        raise OutOfReach(f"{kind.__name__}.{name} is gone from this version of the SDK.")
    setattr(kind, name, _Attribute(name, getattr_static(kind, name, _ABSENT), offer))


class _Attribute:
    def __init__(self, name: str, earlier: Any, offer: Offer) -> None:
        self._name = name
        self._earlier = earlier  # what the class had: a property, a default or nothing
        self._is_property = hasattr(earlier, "__set__")
        self._offer = offer

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        stored = self._stored(owner, kind)
        # `ambient` is None in a finalizer that runs at shutdown.
        if owner is None or ambient is None or (ambient.current is None and not _unsent):
            return stored
        try:
            return self._offer(owner, stored)
        except Exception as error:
            warn_unseen(
                f"{type(owner).__name__}'s calls, as reaching them raised {type(error).__name__}"
            )
            return stored

    def _stored(self, owner: Any, kind: type | None) -> Any:
        if owner is not None and not self._is_property and self._name in owner.__dict__:
            return owner.__dict__[self._name]
        if self._earlier is _ABSENT:
            raise AttributeError(self._name, name=self._name, obj=owner)
        bind = getattr(self._earlier, "__get__", None)
        return bind(owner, kind) if bind else self._earlier

    def __set__(self, owner: Any, value: Any) -> None:
        if issubclass(type(value), Delegate):  # as when a client is copied
            value = value.inner
        if self._is_property:
            self._earlier.__set__(owner, value)
        else:
            owner.__dict__[self._name] = value

    def __delete__(self, owner: Any) -> None:
        if self._is_property:
            self._earlier.__delete__(owner)
        elif owner.__dict__.pop(self._name, _ABSENT) is _ABSENT:
            raise AttributeError(self._name)


def is_httpx(http_client: object) -> bool:
    """False for a wrapped client's delegate, which has its own hook, and for a test's mock."""
    return any(
        base.__module__.partition(".")[0] in ("httpx", "httpx2") and hasattr(base, "build_request")
        for base in type(http_client).__mro__
    )


class Delegate(HttpxDelegate):
    """Made anew at each use, so that a client holds nothing of ours and is freed as before.

    Code that never asked for keepwarm can come by one, so it passes for the client in more ways.
    """

    __slots__ = ()

    def __init__(
        self, http_client: Any, signer: Any = None, token: TokenSource | None = None
    ) -> None:
        super().__init__(http_client, EVERYWHERE, signer, token)
        self._attempts = _attempts

    def edited(self, request: Any) -> Any:
        if ambient.current is None:
            return request
        request = super().edited(request)
        if request in _attempts:
            _unsent[request] = self
        return request

    async def _send(self, request: Any, **options: Any) -> Any:
        builder = _unsent.pop(request, self)
        if ambient.current is None and request not in _attempts:
            return await settled(self.inner.send(request, **options))
        sender = builder if builder.inner is self.inner else self
        return await HttpxDelegate._send(sender, request, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in HttpxDelegate.__slots__ or name in StandIn.__slots__:
            object.__setattr__(self, name, value)
        else:  # a patch of `send` has to outlast this delegate
            setattr(self.inner, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.inner, name)

    def __eq__(self, other: object) -> bool:
        return self.inner is (other.inner if isinstance(other, Delegate) else other)

    def __hash__(self) -> int:
        return hash(self.inner)

    def __repr__(self) -> str:
        return repr(self.inner)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.inner.__reduce_ex__(protocol)

    def __enter__(self) -> Any:
        return self.inner.__enter__()

    def __exit__(self, *error: object) -> Any:
        return self.inner.__exit__(*error)

    def __aenter__(self) -> Any:
        return self.inner.__aenter__()

    def __aexit__(self, *error: object) -> Any:
        return self.inner.__aexit__(*error)


async def admit(request: Any) -> None:
    if (attempt := _attempts.get(request)) is not None:
        await attempt.admit()
