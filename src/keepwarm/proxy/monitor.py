"""The log line and the metrics of each call, worked out on a thread behind the request's path."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from http import HTTPStatus
from itertools import accumulate
from typing import TYPE_CHECKING

from keepwarm.accounting.record import Event, Flag, Record
from keepwarm.background import Routine
from keepwarm.forks import LEDGER_WORK, ProcessLock
from keepwarm.ledger.rows import model_check

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger("keepwarm.proxy")

_GATHER = 0.2
_MOST_WAITING = 100_000
_MOST_MODELS = 200  # clients name the models, and each name makes series of its own
_BOUNDS = (0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_MODEL = ("provider", "model")
_COUNTERS = {
    "calls": ("Model calls, pings included.", (*_MODEL, "kind", "status")),
    "partial_calls": ("Calls whose reply was cut short.", _MODEL),
    "shadowed_calls": ("Calls that went as the caller wrote them, in shadow.", _MODEL),
    "unpriced_calls": ("Accepted calls with no usage or no price.", _MODEL),
    "floor_calls": ("Calls with a fee or a higher rate that has no price.", _MODEL),
    "tokens": ("Billed tokens, in buckets that do not overlap.", (*_MODEL, "bucket")),
    "cost_usd": ("What the priced calls cost.", (*_MODEL, "simulated")),
    "uncached_cost_usd": ("What they would have cost with no caching.", (*_MODEL, "simulated")),
    "baseline_cost_usd": ("Their estimated cost without keepwarm.", (*_MODEL, "simulated")),
    "projected_cost_usd": ("Their projected cost with keepwarm fully on.", (*_MODEL, "simulated")),
    "model_error_usd": ("How far the cache model was from each bill.", (*_MODEL, "simulated")),
    "checked_caching_usd": ("The caching that this was measured on.", (*_MODEL, "simulated")),
    "misses": ("Calls that did not read what an earlier one had sent.", (*_MODEL, "cause")),
    "missed_tokens": ("The tokens that those calls did not read.", (*_MODEL, "cause")),
    "proxy_errors": ("Errors that the proxy itself answered with.", ("code",)),
}


class Monitor:
    def __init__(self) -> None:
        self._waiting: deque[Record | tuple[int, str, str]] = deque(maxlen=_MOST_WAITING)
        self._lock = ProcessLock()
        self._totals: dict[str, defaultdict[tuple[str, ...], float]] = {
            name: defaultdict(float) for name in _COUNTERS
        }
        self._durations: Counter[int] = Counter()
        self._seconds = 0.0
        self._models: set[str] = set()
        self._open = 0
        self._routine = Routine("monitor", self._step, every=_GATHER)

    def hear(self, event: Event) -> None:
        if event.type == "token_usage":
            self._put(event.record)

    def refused(self, status: int, code: str, message: str) -> None:
        self._put((status, code, message))

    def exposition(self, open_requests: int) -> bytes:
        """The metrics in Prometheus's text format. This may block."""
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        with self._lock:
            self._catch_up()
            self._open = open_requests
            return generate_latest(registry)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import core

        for name, (meaning, labels) in _COUNTERS.items():
            family = core.CounterMetricFamily(f"keepwarm_{name}", meaning, labels=labels)
            for values, total in self._totals[name].items():
                family.add_metric(values, total)
            yield family
        counts = accumulate(self._durations[at] for at in range(len(_BOUNDS) + 1))
        buckets = list(zip([*map(str, _BOUNDS), "+Inf"], counts, strict=True))
        yield core.HistogramMetricFamily(
            "keepwarm_call_seconds", "From a request to its reply's end.", buckets, self._seconds
        )
        yield core.GaugeMetricFamily("keepwarm_open_requests", "Requests under way.", self._open)

    def close(self) -> None:
        self._routine.stop()
        self._step()

    def _put(self, item: Record | tuple[int, str, str]) -> None:
        self._waiting.append(item)
        self._routine.use()

    def _step(self) -> None:
        with self._lock:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._waiting:
            item = self._waiting.popleft()
            if isinstance(item, tuple):
                if item[0] == HTTPStatus.UPGRADE_REQUIRED:  # routine: the client goes on over HTTP
                    log.info("declined status=%d code=%s %s", *item)
                else:
                    self._totals["proxy_errors"][item[1],] += 1
                    log.warning("error status=%d code=%s %s", *item)
                continue
            try:
                with LEDGER_WORK:  # a child that is forked while prices load would hang
                    self._count(item)
                if log.isEnabledFor(logging.INFO):
                    log.info("%s", line_for(item))
            except Exception as error:
                log.warning("A call is missing from the metrics (%s).", type(error).__name__)

    def _count(self, record: Record) -> None:
        model, totals = _word(record.model), self._totals
        if len(self._models) < _MOST_MODELS and record.usage is not None:
            self._models.add(model)
        key = record.provider, model if model in self._models else "other"
        totals["calls"][*key, record.kind, str(record.status or "none")] += 1
        totals["partial_calls"][key] += record.partial
        totals["shadowed_calls"][key] += Flag.SHADOW in record.flags
        totals["floor_calls"][key] += record.cost_is_floor
        if Flag.BATCH not in record.flags:  # its time is unknown
            self._durations[bisect_left(_BOUNDS, record.seconds)] += 1
            self._seconds += record.seconds
        if record.usage is not None:
            for bucket in "uncached", "cache_read", "cache_write", "output":
                totals["tokens"][*key, bucket] += getattr(record.usage, bucket)
        if (miss := record.miss) is not None and miss.is_fault:
            totals["misses"][*key, miss.cause.value] += 1
            totals["missed_tokens"][*key, miss.cause.value] += miss.lost_tokens
        if (cost := record.cost) is None:
            totals["unpriced_calls"][key] += 200 <= (record.status or 0) < 300
        else:
            # A figure that is unknown counts as no saving.
            amounts = {"cost": cost, "uncached_cost": record.uncached_cost}
            amounts |= {"baseline_cost": record.baseline_cost, **model_check(record)}
            if record.projected_cost is not None:
                amounts["projected_cost"] = record.projected_cost
            priced = *key, str(record.simulated).lower()
            for name, amount in amounts.items():
                totals[f"{name}_usd"][priced] += float(cost if amount is None else amount)


def line_for(record: Record) -> str:
    line = (
        f"{record.kind} provider={_word(record.provider)} model={_word(record.model)} "
        f"status={record.status or 'none'} seconds={record.seconds:.2f}"
    )
    if (usage := record.usage) is None:
        line += " usage=unreported"
    else:
        hit = "unreported" if "cache_unreported" in record.flags else f"{usage.hit_rate:.0%}"
        cost = "unpriced" if record.cost is None else f"${record.cost:.6f}"
        line += f" input={usage.total_input} hit={hit} output={usage.output} cost={cost}"
    if record.miss is not None:
        line += f" miss={record.miss.cause.value}"
    return line + " partial" * record.partial + " simulated" * record.simulated


def _word(text: str) -> str:
    """A client's text, unable to forge a line or a field, or to steer a terminal."""
    return ascii(text[:200])[1:-1].replace(" ", r"\x20") or "-"
