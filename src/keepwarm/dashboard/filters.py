"""The filters and the page number in a dashboard URL's query."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.accounting.miss import Cause, Change
from keepwarm.cli.common import parse_since
from keepwarm.cli.display import moment
from keepwarm.errors import KeepwarmError
from keepwarm.ledger.rows import storable
from keepwarm.ledger.selection import Selection
from keepwarm.ledger.views import ProblemKey

_NAMED = ("model", "session", "tenant", "label", "site")
_FILTERS = ("since", "until", *_NAMED, "calls")
# These say where the reader is among the filtered calls, so a link to elsewhere drops them.
_POSITION = ("search", "list", "page", *ProblemKey._fields, "within", "call", "show", "row")
_CHOICES = {
    "calls": ("real", "simulated"),
    "list": tuple(f"{name}s" for name in _NAMED),
    "cause": tuple(Cause),
    "kind": tuple(Change),
    "within": ("session",),  # the cause was chosen among those of one session
    "show": ("misses",),
}
_COUNTED = ("page", "row")


class BadFilter(KeepwarmError):
    pass


class Filters(Struct, frozen=True):
    given: dict[str, str]
    selection: Selection

    @property
    def simulated(self) -> bool | None:
        """None: real calls, or simulated ones if there are no others."""
        return self.given["calls"] == "simulated" if "calls" in self.given else None

    @property
    def problem(self) -> ProblemKey | None:
        cause, place, kind = (self.given.get(name) for name in ProblemKey._fields)
        return None if cause is None else ProblemKey(cause, place and storable(place), kind)

    @property
    def search(self) -> str:
        """To look for in a name that is casefolded too. With no search, every name has it."""
        return self.given.get("search", "").strip().casefold()

    def link(self, **changes: object) -> str:
        """To another page, under the same filters."""
        return self.here(**dict.fromkeys(_POSITION) | changes)

    def here(self, **changes: object) -> str:
        return "?" + urlencode({name: x for name, x in (self.given | changes).items() if x})

    def since(self, at: float) -> "Filters":
        """From a moment on. The address has whole microseconds, so it names the one before."""
        text = moment(at - 1e-6, "%Y-%m-%dT%H:%M:%S.%f")
        return Filters(self.given | {"since": text}, replace(self.selection, since=at))

    def choose(self, present: Iterable[bool]) -> bool | None:
        """Whether to show the simulated calls, of the kinds that are present. None if neither."""
        return min((kind for kind in present if self.simulated in (None, kind)), default=None)


def read_filters(query: Iterable[tuple[str, str]], now: float) -> Filters:
    """Whatever cannot be obeyed is refused, since totals that ignore a filter look right."""
    given: dict[str, str] = {}
    for name, text in query:
        _check(name, text)
        if text and given.setdefault(name, text) != text:
            raise BadFilter(f"The address gives {name} twice. Keep one.")
    if "cause" not in given and given.keys() & ProblemKey._fields:
        raise BadFilter("In the address, place and kind need a cause.")
    try:
        since, until = (
            parse_since(given[name], now, f"In the address, {name}") if name in given else None
            for name in ("since", "until")
        )
    except KeepwarmError as error:
        raise BadFilter(str(error)) from None
    if since is not None and until is not None and until <= since:
        raise BadFilter("The time range must end after it starts.")
    names = {name: given.get(name) for name in _NAMED}
    return Filters(given, Selection(since=since, until=until, among=None, **names))


def _check(name: str, text: str) -> None:
    if name not in (*_FILTERS, *_POSITION):
        close = get_close_matches(name.lower(), (*_FILTERS, *_POSITION), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"There are {', '.join(_FILTERS)}."
        raise BadFilter(f"The address has {name!r}, which is not a filter. {hint}")
    if text and name in _CHOICES and text not in _CHOICES[name]:
        choices = " or ".join(f'"{choice}"' for choice in _CHOICES[name])
        raise BadFilter(f"In the address, {name} must be {choices}.")
    if text and name in _COUNTED and not re.fullmatch(r"[1-9][0-9]{0,11}", text):
        raise BadFilter(f"In the address, {name} must be a number from 1.")
