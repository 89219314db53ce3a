"""For your own tests: collect an agent's requests, and fail if they would not cache.

It needs no key, network or ledger, and works with any test runner.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from keepwarm.engine.hinting import Hints, hints_for
from keepwarm.engine.parsing import credential_in, owner_of
from keepwarm.settings import Settings
from keepwarm.simulator import Reply, Simulator, ToolCall, VirtualClock
from keepwarm.simulator.provider import Script
from keepwarm.tools.check import NotChecked, Verdict, check
from keepwarm.tools.request_files import entry_from, read_requests

__all__ = ["Recorder", "ToolCall", "Verdict", "assert_cacheable"]


class Recorder(Simulator):
    """A `Simulator` that keeps each request in `requests`, for `assert_cacheable`.

    Requests are timed only if a clock is given, so that a slow machine cannot fail a test.
    """

    def __init__(
        self, clock: Callable[[], float] | None = None, *, reply: Script | None = None
    ) -> None:
        super().__init__(clock or VirtualClock(), reply=reply)
        self.requests: list[dict[str, Any]] = []
        self._timer = clock
        self._accounts: dict[object, int] = {}
        self._others: Counter[str] = Counter()

    def respond(self, url: str, headers: Mapping[str, str], body: bytes) -> Reply:
        reply = super().respond(url, headers, body)
        if reply.bill is None:
            self._others["were rejected" if reply.status >= 400 else "called no model"] += 1
            return reply
        # A query may hold a key.
        row: dict[str, Any] = {"url": url.partition("?")[0], "request": json.loads(body)}
        headers = {name.lower(): value for name, value in headers.items()}
        hints = hints_for(headers, Hints())
        owner = owner_of(credential_in(headers, urlsplit(url).query), headers)
        # Keys are numbered, so that none is saved.
        account = self._accounts.setdefault(owner, len(self._accounts))
        facts = {
            "at": self._timer() if self._timer else None,
            "session": hints.session,
            "tenant": hints.tenant,
            "account": account or None,
        }
        self.requests.append(row | {name: v for name, v in facts.items() if v is not None})
        return reply

    def save(self, path: str | PathLike[str]) -> None:
        """Write the requests, prompts included, for `keepwarm check`, `explain` and `replay`."""
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in self.requests))


def assert_cacheable(
    requests: Recorder | Iterable[Mapping[str, Any]] | str | PathLike[str],
    *,
    min_hit_rate: float | None = None,
    allow: Collection[str] = (),
    settings: Settings | None = None,
) -> Verdict:
    """Fail if a request changes a cached prefix, or the simulated hit rate is too low.

    `requests` is a `Recorder`, request bodies, or a file of them. `min_hit_rate` is a share such as
    0.8. `allow` names the causes of a miss that should not fail the test.
    """
    __tracebackhide__ = True
    if isinstance(requests, Recorder) and not requests.requests:
        others = "".join(f" {n:,} {what}." for what, n in requests._others.items())
        raise NotChecked(f"The recorder got no model call.{others or ' Point the client at it.'}")
    if isinstance(requests, str | PathLike):
        entries = [(f"{requests}:{each.line}", each) for each in read_requests(Path(requests))]
    else:
        rows = requests.requests if isinstance(requests, Recorder) else requests
        entries = [
            (f"request {number}", entry_from(Path("requests"), number, dict(row)))
            for number, row in enumerate(rows, 1)
        ]
    verdict = check(entries, settings or Settings(), min_hit_rate=min_hit_rate, allow=allow)
    if not verdict.passed:
        raise AssertionError(f"These requests would not cache well.\n{verdict}")
    return verdict
