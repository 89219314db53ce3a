"""Checks the numbers in users' files, and says what is wrong with one that cannot be used."""

import json
import math
from collections.abc import Iterator


def whole_number(name: str, value: object, least: int, most: int) -> int:
    """Raises ValueError, with a message that names the field, its value and the fix."""
    found = number(name, value, least, most)
    if found != int(found):
        raise ValueError(f"{name} is {found}; write a whole number")
    return int(found)


def number(name: str, value: object, least: int, most: int) -> float:
    if isinstance(value, str):
        raise ValueError(f"{name} is the text {shown(value)}; write a number, with no quotes")
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise ValueError(f"{name} is {shown(value)}; write a number from {least:,} to {most:,}")
    return value


def require_finite(request: object) -> None:
    """Python writes NaN and Infinity as if they were JSON, and no provider takes them."""
    try:
        json.dumps(request, allow_nan=False)  # far quicker than the search below
    except ValueError:
        for name, value in _floats(request):
            if not math.isfinite(value):
                problem = f"{name} is {shown(value)}, which JSON does not allow"
                raise ValueError(f"{problem}; write a finite number, or leave it out") from None
        raise


def shown(value: object) -> str:
    """As a file would have it, and short."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 40 else f"{text[:40]}..."


def _floats(value: object, path: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, float):
        yield path.removeprefix("."), value
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _floats(each, f"{path}.{key}")
    elif isinstance(value, list):
        for index, each in enumerate(value):
            yield from _floats(each, f"{path}[{index}]")
