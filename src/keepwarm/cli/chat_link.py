"""Sends one turn of `keepwarm chat` to a provider or the simulator, and streams the reply."""

import json
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from keepwarm.accounting.record import Record
from keepwarm.engine.call import Call
from keepwarm.engine.core import Engine
from keepwarm.engine.hinting import Hints
from keepwarm.errors import KeepwarmError
from keepwarm.formats.base import Dialect
from keepwarm.formats.writer import Assembly, error_in
from keepwarm.providers.catalog import Catalog, usual_profile
from keepwarm.providers.names import identify
from keepwarm.providers.profiles import HOMES, NAMED
from keepwarm.providers.rules import Control
from keepwarm.runtime import runtime_for
from keepwarm.settings import ProviderSettings, Settings
from keepwarm.simulator import Simulator
from keepwarm.tools.direct import REJECTIONS, Transport, dialect_named, over_http, without_key
from keepwarm.tools.probe.target import find_target
from keepwarm.tools.replay.play import out_of_shadow

_HINTS = Hints(cache=True)  # a chat's prompt comes back, whatever other traffic has taught
_LONGEST_ERROR = 400


class Answer(Struct, kw_only=True):
    assembly: Assembly
    record: Record
    expires_at: float | None  # None: nothing was cached, or the cache keeps no time
    interrupted: bool
    error: str | None


class Link:
    def __init__(
        self,
        engine: Engine,
        transport: Transport,
        url: str,
        headers: dict[str, str],
        dialect: Dialect,
        model: str,
    ) -> None:
        if (writer := dialect.writer()) is None:
            raise KeepwarmError(f"keepwarm cannot chat in the {dialect.name} dialect.")
        catalog = Catalog(engine.settings)
        self.endpoint = catalog.endpoint(url, dialect.name)
        self.rules = catalog.rules(self.endpoint, dialect.name, model)
        self.engine, self.dialect, self.model = engine, dialect, model
        self.simulated = transport is not over_http
        self._transport, self._url, self._headers = transport, url, headers
        self._usage_option, self._assembly = dialect.usage_option, writer.assembly

    def ask(self, request: dict[str, Any], most_tokens: int, show: Callable[[str], None]) -> Answer:
        """Ctrl-C and the provider's errors end in an answer too. Raises `BudgetExceeded`."""
        body = self.dialect.with_limit(self.dialect.body_from(request), self.model, most_tokens)
        url, body = self.dialect.streamed(self._url, body)
        answer = self._send(url, body | self._usage_option, show)
        if self._usage_option and answer.record.status in REJECTIONS:
            answer = self._send(url, body, show)
            if not answer.error:
                self._usage_option = {}
        return answer

    def _send(self, url: str, body: dict[str, Any], show: Callable[[str], None]) -> Answer:
        call = self.engine.prepare(url, self._headers, encode(body), hints=_HINTS)
        assembly, interrupted, error = self._assembly(), False, None
        try:
            while True:
                with self._transport(call) as (status, reply_headers, chunks):
                    call.start(status, reply_headers)
                    if (plain := call.fallback()) is None:
                        _read(call, status, chunks, assembly, show)
                        break
                call.finish()
                call = plain
        except KeyboardInterrupt:
            interrupted = True
        except KeepwarmError as problem:
            error = without_key(str(problem), self._headers)[:_LONGEST_ERROR]
        finally:
            record = call.finish()
        return Answer(
            assembly=assembly,
            record=record,
            expires_at=self._expiry(call, record),
            interrupted=interrupted,
            error=error,
        )

    def _expiry(self, call: Call, record: Record) -> float | None:
        """When the newest part lapses. What was billed counts for more than what was planned."""
        usage, rules = record.usage, self.rules
        if usage is None or not rules.read or rules.control is Control.NONE:
            return None
        if billed := [life for life in rules.lifetimes if life.name in usage.cache_write_by_ttl]:
            return record.at + billed[0].seconds
        decision = call.planned.decision if call.planned else None
        if decision is None or not (kept := [*decision.real.bill.kept.values()]):
            return record.at + rules.lifetimes[0].seconds if usage.cache_read else None
        is_unbilled = decision.real.bill.is_free and usage.total_input >= rules.minimum
        return record.at + kept[-1] if usage.cache_read or is_unbilled else None


def _read(
    call: Call,
    status: int,
    chunks: Iterable[bytes],
    assembly: Assembly,
    show: Callable[[str], None],
) -> None:
    if not 200 <= status < 300:
        words = b"".join(chunks).decode(errors="replace")
        with suppress(ValueError):
            words = error_in(json.loads(words)) or words
        raise KeepwarmError(f"The provider answered {status}. {words}")
    for chunk in chunks:
        call.feed(chunk)
        show(assembly.feed(chunk))
    show(assembly.close())
    if assembly.error:
        raise KeepwarmError(f"The provider failed. {assembly.error}")
    if assembly.stop is None:
        raise KeepwarmError("The provider's reply ended before it was complete.")
    if not assembly.text.strip():
        advice = " Raise --max-tokens." if assembly.out_of_tokens else ""
        raise KeepwarmError(f"The model stopped ({assembly.stop}) with no text.{advice}")


def to_provider(settings: Settings, provider: str, model: str, dialect: str | None) -> Link:
    if "://" in provider:
        raise KeepwarmError("--provider takes a name. Set providers.NAME.base_url to the URL.")
    target = find_target(settings, provider, model, dialect, None)
    entry = settings.providers.get(provider, ProviderSettings())
    if not entry.base_url and "base_url" in target.entry:
        # The address came from a variable, and the provider's rules hold there too.
        entry = replace(entry, base_url=target.entry["base_url"])
        settings = replace(settings, providers={**settings.providers, provider: entry})
    # Shadow and a rollout guard the user's own traffic. A chat is there to show the cache.
    engine = runtime_for(out_of_shadow(settings)).engine
    return Link(engine, over_http, target.url, target.headers, target.dialect, model)


def to_simulator(settings: Settings, model: str, dialect: str | None) -> Link:
    """With an engine of its own: no ledger, no budget, and nothing learned for real calls."""
    target = Catalog(settings).resolve(model)[0]
    if identify(target).family not in HOMES:
        raise KeepwarmError(f"The simulator has no rules for {model!r}. Give its --provider.")
    profile = NAMED[usual_profile(target, dialect)]
    chosen = dialect_named(profile.dialect if dialect is None else dialect)
    base = f"http://127.0.0.1/{profile.name}"  # only a name: it is called in this process
    own = Settings(
        prompt_cache=out_of_shadow(settings).prompt_cache,
        prompt_cache_ttl=settings.prompt_cache_ttl,
        models=settings.models,
        providers={profile.name: {"base_url": base}},
    )
    simulator = Simulator()

    def in_process(call: Call) -> Any:
        reply = simulator.respond(call.url, call.headers, call.body)
        return nullcontext((reply.status, reply.headers, reply.chunks))

    url = base + chosen.path_for(model)
    return Link(Engine(own), in_process, url, {"content-type": "application/json"}, chosen, model)
