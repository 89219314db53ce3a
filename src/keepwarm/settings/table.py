"""The base class of settings: a frozen struct that checks and converts values by their types."""

import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

import msgspec
from msgspec import Struct, StructMeta
from msgspec.structs import force_setattr

from keepwarm.errors import ConfigError

Key = tuple[str, ...]


class BadSetting(ConfigError):
    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{dotted(self.key)}: {self.problem}"


def dotted(key: Key) -> str:
    """A key as TOML spells it."""
    return ".".join(
        part if re.fullmatch(r"[\w-]+", part, re.ASCII) else msgspec.json.encode(part).decode()
        for part in key
    )


class Check:
    """In an annotation: a further test of a value. `mask` hides what must not be shown of it."""

    def __init__(
        self, allowed: str, test: Callable[[Any], object], mask: Callable[[str], str] | None = None
    ) -> None:
        self.allowed, self.test, self.mask = allowed, test, mask


class FrozenMap(dict[str, Any]):
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("settings cannot be changed; make new ones")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenMap, (dict(self),)


class Origin(Struct, frozen=True):
    """How a layer was made. All origins are equal, so that layers compare by their values."""

    names: frozenset[str] = frozenset()  # those that its constructor was given
    complete: bool = False  # it already holds the file and the variables

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0


class _TableMeta(StructMeta):
    def __call__(cls, *args: Any, **values: Any) -> Any:
        # Pickling and `asdict` give every field, and with them the origin that says which count.
        origin = values.pop("_origin") if isinstance(values.get("_origin"), Origin) else None
        for name in values:
            child(cls, name)  # so that an unknown key is a ConfigError, not a TypeError
        if issubclass(cls, Layer):
            values["_origin"] = origin or Origin(frozenset(values))
        return super().__call__(*args, **values)


class Table(Struct, metaclass=_TableMeta, frozen=True, kw_only=True):
    def __post_init__(self) -> None:
        for name, kind in type(self).__annotations__.items():
            force_setattr(self, name, _under(name, kind, getattr(self, name)))

    def given(self) -> dict[str, Any]:
        """The fields that hold a value."""
        pairs = ((name, getattr(self, name)) for name in type(self).__annotations__)
        return {name: value for name, value in pairs if value is not None and value != {}}

    def named(self) -> dict[str, Any]:
        """The fields that were set, and not left to a default. None sets nothing."""
        return self.given()

    def shown(self, name: str) -> Any:
        """A field's value, with any secret in it masked."""
        value, check = getattr(self, name), unpack(child(type(self), name))[1]
        return check.mask(value) if check and check.mask and value is not None else value

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [(name, self.shown(name)) for name in self.given()]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({fields})"


class Layer(Table, frozen=True, kw_only=True):
    """A table that has defaults, and so must remember whether a value was asked for."""

    _origin: Origin = Origin()  # a field, so that it outlasts copying, pickling and `replace`

    def named(self) -> dict[str, Any]:
        defaults = _defaults_of(type(self))
        return {
            name: value
            for name, value in self.given().items()
            # `replace` goes past the constructor, so its changes are known by their values.
            if name in self._origin.names or value != getattr(defaults, name) or _has_names(value)
        }


@cache
def _defaults_of(kind: type[Layer]) -> Layer:
    return kind()


def _has_names(value: object) -> bool:
    return isinstance(value, Table) and bool(value.named())


@cache
def unpack(kind: Any) -> tuple[Any, Check | None, bool]:
    """An annotation's plain type, its check, and whether it allows None."""
    optional = get_origin(kind) in (Union, UnionType)
    if optional:
        (kind,) = (arg for arg in get_args(kind) if arg is not NoneType)
    if get_origin(kind) is Annotated:
        kind, check = get_args(kind)
        return kind, check, optional
    return kind, None, optional


def child(kind: Any, name: str) -> Any:
    """The annotation of one key of a table."""
    kind = unpack(kind)[0]
    if get_origin(kind) is Mapping:
        return get_args(kind)[1]
    if not isinstance(kind, StructMeta):
        raise BadSetting((name,), "unknown key; the setting before it is a value, not a table")
    if name not in kind.__annotations__:
        raise BadSetting((name,), f"unknown key; allowed: {', '.join(kind.__annotations__)}")
    return kind.__annotations__[name]


def one_of(choices: Sequence[str]) -> str:
    return ", ".join(f'"{choice}"' for choice in choices)


def _under(name: str, kind: Any, value: Any) -> Any:
    try:
        return _convert(kind, value)
    except BadSetting as error:
        raise BadSetting((name, *error.key), error.problem) from None


def _convert(annotation: Any, value: Any) -> Any:
    kind, check, optional = unpack(annotation)
    if value is None and optional:
        return None
    try:
        result = _as(kind, value)
        if check is None or check.test(result):
            return result
    except BadSetting:
        raise
    except (ValueError, msgspec.ValidationError):
        pass
    # A table or list in the wrong place may hold anything, so it is never echoed.
    quotable = isinstance(value, str | int | float | Decimal) and not (check and check.mask)
    what = (
        (repr(value) if isinstance(value, str) else str(value))[:80] if quotable else "this value"
    )
    raise BadSetting((), f"{what} is not allowed; use {check.allowed if check else _allowed(kind)}")


def _as(kind: Any, value: Any) -> Any:
    origin = get_origin(kind)
    if isinstance(kind, StructMeta) and isinstance(value, kind):
        return value
    if isinstance(kind, StructMeta) or origin is Mapping:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ValueError
        items = {key: _under(key, child(kind, key), item) for key, item in value.items()}
        if origin is Mapping:
            return FrozenMap(items)
        try:
            return kind(**items)
        except TypeError:  # a required key is missing
            raise ValueError from None
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise ValueError
        return tuple(_under(str(i), get_args(kind)[0], item) for i, item in enumerate(value))
    result = msgspec.convert(
        float(value) if kind is float and type(value) is Decimal else value, kind
    )
    if kind in (int, float, Decimal) and not (Decimal(result).is_finite() and result >= 0):
        raise ValueError
    if result == "":
        raise ValueError
    return result


def _allowed(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {one_of(get_args(kind))}"
    if isinstance(kind, StructMeta):
        return f"a table of {', '.join(kind.__annotations__)}"
    if isinstance(kind, type) and issubclass(kind, Enum):
        return f"one of {one_of([member.value for member in kind])}"
    number = "a number, 0 or more"
    return {
        bool: "true or false",
        int: "a whole number, 0 or more",
        float: number,
        Decimal: number,
        str: "text that is not empty",
    }.get(kind, "a table")
