"""A span for each call, through the application's own OpenTelemetry setup if it has one."""

import sys
from collections.abc import Mapping
from typing import Any

from keepwarm.accounting.record import Event, Flag, Record
from keepwarm.ledger.rows import model_check

# The convention's names, where they differ from the profiles'.
_OPERATIONS = {
    "gemini": "generate_content",
    "gemini-interactions": "generate_content",
    "other": "other",
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "deepseek-anthropic": "deepseek",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "vertex-regional": "gcp.vertex_ai",
    "xai": "x_ai",
}


def current_context(headers: Mapping[str, str]) -> object:
    """The parent of a call's span. It is taken now, as a stream may end in another context."""
    if "opentelemetry.trace" not in sys.modules:  # then nothing can be exporting
        return None
    from opentelemetry import context, propagate, trace

    if "traceparent" in headers and not trace.get_current_span().get_span_context().is_valid:
        return propagate.extract(headers)
    return context.get_current()


def emit_span(event: Event) -> None:
    record = event.record
    if event.type != "token_usage":
        return
    parent: Any = record.trace
    record.trace = None
    if "opentelemetry.trace" not in sys.modules:
        return
    from opentelemetry import context, trace

    operation = _OPERATIONS.get(record.dialect or "", "chat")
    span = trace.get_tracer("keepwarm").start_span(
        f"{operation} {record.model}".strip(),
        context=context.Context() if parent is None else parent,
        kind=trace.SpanKind.CLIENT,
        start_time=int(record.at * 1e9),
        attributes={
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _PROVIDERS.get(record.profile, record.profile),
            "gen_ai.request.model": record.model,
        },
    )
    try:
        if span.is_recording():  # pricing is spared where nobody listens
            span.set_attributes({k: v for k, v in _attributes(record).items() if v is not None})
            if record.status is None or record.status >= 400:
                span.set_attribute("error.type", str(record.status or "no_reply"))
                span.set_status(trace.StatusCode.ERROR)
    finally:
        span.end(int((record.at + record.seconds) * 1e9))


def _attributes(record: Record) -> dict[str, Any]:
    found: dict[str, Any] = {
        "gen_ai.response.model": record.served_model,
        "gen_ai.conversation.id": record.session,
        "keepwarm.call.id": record.id,
        "keepwarm.call.kind": record.kind,
        "keepwarm.tenant": record.tenant,
        "keepwarm.label": record.label,
        "keepwarm.shadow": Flag.SHADOW in record.flags,
        "keepwarm.partial": record.partial,
        "keepwarm.simulated": record.simulated,
    }
    dollars = {
        "cost_usd": record.cost,
        "uncached_cost_usd": record.uncached_cost,
        "baseline_cost_usd": record.baseline_cost,
        "projected_cost_usd": record.projected_cost,
        **{f"{name}_usd": amount for name, amount in model_check(record).items()},
    }
    if record.cost is not None:
        found["keepwarm.cost_is_floor"] = record.partial or record.cost_is_floor
    if (usage := record.usage) is not None:
        found["gen_ai.usage.input_tokens"] = usage.total_input
        found["gen_ai.usage.output_tokens"] = usage.output
        if Flag.CACHE_UNREPORTED not in record.flags:
            found["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read
            found["gen_ai.usage.cache_write.input_tokens"] = usage.cache_write
    if (miss := record.miss) is not None:
        found["keepwarm.miss.cause"] = miss.cause.value
        found["keepwarm.miss.path"] = miss.path
        found["keepwarm.miss.lost_tokens"] = miss.lost_tokens
        dollars["miss.lost_usd"] = miss.lost_usd
    return found | {f"keepwarm.{k}": float(v) for k, v in dollars.items() if v is not None}
