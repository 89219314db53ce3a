"""Anthropic's Message Batches. One runs as it is created, and has ended when next asked for."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from secrets import token_hex
from threading import Lock
from urllib.parse import urlsplit

from msgspec import DecodeError, Raw, Struct, json

from keepwarm.bounded import Bounded
from keepwarm.simulator.prompt import Json, Refusal
from keepwarm.simulator.route import account
from keepwarm.simulator.wire import FORMATS
from keepwarm.simulator.wire.answer import Reply, json_reply, reply_of

MOST_REQUESTS = 100_000
KEPT_BATCHES = 100
CHUNK = 2**16
PATH = re.compile(r"(.*/messages/batches)(?:/([^/]+)(/results)?)?/?")


class _Request(Struct):
    custom_id: str
    params: Raw


class _Creation(Struct):
    requests: list[_Request]


class _Batch(Struct):
    id: str
    at: datetime
    succeeded: int = 0
    errored: int = 0
    results: bytearray = bytearray()


def is_batch_path(url: str) -> bool:
    return "/batches" in url and PATH.fullmatch(urlsplit(url).path) is not None


class Batches:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._kept: Bounded[tuple[str, str], _Batch] = Bounded(KEPT_BATCHES)
        self._lock = Lock()

    def respond(
        self, url: str, headers: dict[str, str], body: bytes, run: Callable[[bytes], Reply]
    ) -> Reply:
        """`run` answers one request, or refuses it."""
        parts, owner = urlsplit(url), account(url, headers)
        found = PATH.fullmatch(parts.path)
        assert found is not None
        base, name, wants_results = found.groups()
        if name is None:
            created = self._run(body, run)
            with self._lock:
                self._kept.put((owner, created.id), created)
            return json_reply(_described(created, None))
        if (batch := self._kept.get((owner, name))) is None:
            raise Refusal("No such batch", 404)
        if wants_results:
            starts = range(0, len(batch.results), CHUNK)
            chunks = [bytes(batch.results[at : at + CHUNK]) for at in starts]
            return reply_of("application/x-jsonl", chunks)
        origin = f"{parts.scheme or 'http'}://{parts.netloc or headers.get('host', 'localhost')}"
        return json_reply(_described(batch, f"{origin}{base}/{name}/results"))

    def _run(self, body: bytes, run: Callable[[bytes], Reply]) -> _Batch:
        try:
            requests = json.decode(body, type=_Creation).requests
        except (DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise Refusal(f"Malformed batch ({error})") from error
        if not 0 < len(requests) <= MOST_REQUESTS:
            raise Refusal(f"requests: a batch has from 1 to {MOST_REQUESTS:,}")
        if len({request.custom_id for request in requests}) < len(requests):
            raise Refusal("requests: each custom_id must be unique")
        batch = _Batch(f"msgbatch_{token_hex(12)}", datetime.fromtimestamp(self._clock(), UTC))
        for request in requests:
            # What is wrong with one request comes to light only in the results.
            try:
                message = json.decode(run(bytes(request.params)).body)
                message["usage"]["service_tier"] = "batch"
                result = {"type": "succeeded", "message": message}
                batch.succeeded += 1
            except Refusal as refusal:
                result = {"type": "errored", "error": FORMATS["anthropic"].error(refusal)}
                batch.errored += 1
            batch.results += json.encode({"custom_id": request.custom_id, "result": result}) + b"\n"
        return batch


def _described(batch: _Batch, results_url: str | None) -> Json:
    counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
    if results_url:
        counts |= {"succeeded": batch.succeeded, "errored": batch.errored}
    else:
        counts["processing"] = batch.succeeded + batch.errored
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if results_url else "in_progress",
        "request_counts": counts,
        "created_at": batch.at,
        "expires_at": batch.at + timedelta(days=1),
        "ended_at": batch.at if results_url else None,
        "archived_at": None,
        "cancel_initiated_at": None,
        "results_url": results_url,
    }
