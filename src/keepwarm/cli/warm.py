"""`keepwarm warm`: write the prompts of a file to the provider's cache."""

import sys
from itertools import islice
from pathlib import Path
from typing import Any

import click

from keepwarm.cli.common import current_settings, json_option, print_json, printable, show_count
from keepwarm.cli.display import dollars
from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.errors import KeepwarmError
from keepwarm.formats import DIALECTS
from keepwarm.formats.pings import with_turn
from keepwarm.runtime import runtime_for
from keepwarm.tools.direct import address, send, without_key
from keepwarm.tools.request_files import BadFile, SavedRequest, compact, read_requests

MOST_REQUESTS = 100  # each is paid for, so a whole log is more likely a slip


@click.command(epilog="FILE is a request body, or several as JSON Lines.")
@click.argument("file", type=Path)
@click.option("--provider", metavar="NAME", help="Who serves it. Default: the model's maker.")
@json_option
def warm(file: Path, provider: str | None, as_json: bool) -> None:
    entries = list(islice(read_requests(file), MOST_REQUESTS + 1))
    if len(entries) > MOST_REQUESTS:
        raise BadFile(file, None, f"holds more than {MOST_REQUESTS} requests; nothing was sent")
    runtime = runtime_for(current_settings())
    for entry in entries:  # all are checked before any is paid for
        try:
            _prepare(runtime.engine, entry, provider)
        except KeepwarmError as error:
            raise BadFile(file, entry.line, str(error)) from None
    results = []
    for number, entry in enumerate(entries, 1):
        show_count(f"Warming {number} of {len(entries)}")
        results.append({"line": entry.line} | _send(_prepare(runtime.engine, entry, provider)))
        if not as_json:
            print(printable(_describe(results[-1])))
        if results[-1]["status"] != 200:
            break
    runtime.flush()
    if as_json:
        print_json({"requests": results, "not_sent": len(entries) - len(results)})
    if any(result["problem"] for result in results):
        sys.exit(1)


def _prepare(engine: Engine, entry: SavedRequest, provider: str | None) -> Call:
    if entry.dialect is None or not (model := entry.model):
        raise KeepwarmError("is no model call, or names no model")
    dialect = DIALECTS[entry.dialect]
    # Never the file's own URL: a file from elsewhere must not decide where a key goes.
    if not (provider := provider or dialect.usual_provider(model)):
        raise KeepwarmError(f"Say with --provider who serves {model!r}.")
    url, headers = address(engine.settings, provider, dialect, model)
    request = with_turn(dialect, dialect.body_from(entry.request))
    return engine.prepare_warming(url, headers, compact(request))


def _send(call: Call) -> dict[str, Any]:
    try:
        body = send(call).decode(errors="replace")
    except KeepwarmError as error:
        body = str(error)
    record = call.finish()
    usage, problem = record.usage, None
    assert call.planned is not None
    rules = call.planned.parsed.rules
    if usage is None:
        body = without_key(body, call.headers)
        problem = f"Status {record.status}: {body[:400]}" if record.status else body
    elif usage.cache_read or usage.cache_write:
        pass
    elif usage.total_input < rules.minimum:
        problem = f"Nothing was cached: {usage.total_input:,} tokens, of {rules.minimum:,} needed."
    elif rules.lifetimes[0].write > 1:
        problem = "Nothing was cached."
    facts = ("provider", "model", "status", "simulated", "usage", "cost")
    written = usage and usage.cache_write
    return {name: getattr(record, name) for name in facts} | {
        "written": written,
        "problem": problem,
    }


def _describe(result: dict[str, Any]) -> str:
    usage = result["usage"]
    opening = f"{result['model']}{' (simulated)' * result['simulated']}"
    if result["problem"]:
        return f"{opening}, line {result['line']}: {result['problem']}"
    parts = [f"wrote {n:,} tokens for {ttl}" for ttl, n in usage.cache_write_by_ttl.items()]
    if usage.cache_read:
        parts.append(f"found {usage.cache_read:,} tokens already cached")
    done = ", ".join(parts) or f"sent {usage.total_input:,} tokens; writes are not reported"
    return f"{opening}: {done}. Cost: {dollars(result['cost'])}."
