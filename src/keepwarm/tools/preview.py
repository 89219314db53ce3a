"""What `stabilize` and `defer_trims` would edit in a file. Nothing is sent or stored."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from keepwarm.engine.core import Engine
from keepwarm.engine.edits import Repair
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Budgets, Settings
from keepwarm.simulator.requests import home_url, with_model
from keepwarm.tools.replay.logs import RequestLog
from keepwarm.tools.replay.play import changed, out_of_shadow, play
from keepwarm.tools.replay.traffic import Traffic
from keepwarm.tools.request_files import NO_MODEL, BadFile, compact, read_requests


class Shares(NamedTuple):
    """Simulated input costs, as shares of the uncached cost."""

    without: float
    stabilized: float


class Preview:
    def __init__(self, file: Path, model: str | None, settings: Settings, *, split: bool) -> None:
        """It shows `stabilize = true`, unless `split` or the settings ask for less."""
        self._file, self._model = file, model
        self._settings = changed(
            out_of_shadow(settings),
            stabilize="split" if split else settings.stabilize or True,
            keep_alive=False,
            budgets=Budgets(),
        )
        self._log = RequestLog(model, settings)

    def edits(self) -> Iterator[tuple[int, tuple[Repair, ...], bytes]]:
        """Each request's line, repairs and body as it would be sent. It learns as it goes."""
        now, model = time.time(), self._model
        engine = Engine(self._settings, lambda: now)
        for entry in read_requests(self._file):
            if entry.dialect is None:
                continue
            if not (name := model or entry.model):
                raise BadFile(self._file, entry.line, NO_MODEL)
            url, request = entry.url, entry.request
            if model or not url or "://" not in url:
                url = home_url(entry.dialect, name)
                request = with_model(request, entry.dialect, name)
            now = time.time() if entry.at is None else entry.at
            call = engine.prepare(url, {}, compact(request))
            call.start(200, {})
            call.finish()
            with suppress(KeepwarmError):  # its edits can be shown, though it cannot be simulated
                self._log.add(self._file, entry)
            yield entry.line, call.planned.repairs if call.planned else (), call.body

    def shares(self) -> Shares | None:
        """Of the requests that `edits` has read. None if the simulator takes none of them."""
        try:
            traffic = Traffic([call.request for call in self._log.in_order()])
        except KeepwarmError:
            return None
        without = changed(self._settings, stabilize=False, defer_trims=False)
        return Shares(play(traffic, without).share, play(traffic, self._settings).share)
