"""Public recordings and workloads, which live outside the repository."""

import base64
import json
import lzma
import os
from functools import cache
from pathlib import Path

DATA = Path(os.environ.get("TEST_DATA_DIR") or Path(__file__).parents[3] / "shared" / "data")


def need(path):
    """The path of a data file, or a skip that says what is missing."""
    if not (DATA / path).exists():
        import pytest

        pytest.skip(f"optional test data is absent: {path} (set TEST_DATA_DIR)")
    return DATA / path


@cache
def _lines(path):
    with lzma.open(need(path), "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def recorded(*names):
    names = names or ("cache_sequences", "request_shapes")
    return [row for name in names for row in _lines(f"recorded/{name}.jsonl.xz")]


def workload(name):
    return _lines(f"workloads/{name}.jsonl.xz")


def captured(name):
    return _lines(f"captured/{name}.jsonl.xz")


def reply_bytes(exchange):
    if exchange.get("response_b64"):
        return base64.b64decode(exchange["response_b64"])
    return exchange["response"].encode()
