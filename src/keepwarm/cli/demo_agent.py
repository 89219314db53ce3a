"""The demo's made-up agent, played through the real engine against the simulator."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct

from keepwarm.accounting.record import Record
from keepwarm.engine.core import Engine
from keepwarm.misses.loss import input_cost, total
from keepwarm.settings import ProviderSettings, Settings
from keepwarm.simulator import Simulator, VirtualClock
from keepwarm.tools.replay.play import send

MODEL = "claude-sonnet-4-6"
TICKETS = 5
_BASE_URL = "http://127.0.0.1"  # only a name: the simulator is called in this process
_HEADERS = {"content-type": "application/json", "x-api-key": "demo"}
_STEPS = ("find_customer", "list_orders", "read_order", "check_stock", "quote_refund", "reship")
_TOOLS = [
    {
        "name": name,
        "description": f"Run the shop's {name.replace('_', ' ')} action for one ticket.",
        "input_schema": {"type": "object", "properties": {"ticket": {"type": "integer"}}},
    }
    for name in _STEPS
]
_POLICY = "You are the support agent of a bicycle shop.\n" + "\n".join(
    f"Rule {n}: parts in group {n} can be returned for {10 + n % 20} days. Check the order first, "
    f"and ask the customer before refunding more than ${20 + 5 * n}."
    for n in range(1, 101)
)


class Run(Struct, frozen=True, kw_only=True):
    calls: int
    total_input: int
    cache_read: int
    cache_write: int
    hit_rate: float
    input_cost: Decimal
    cost: Decimal


def run(*, cached: bool) -> Run:
    clock = VirtualClock()
    simulator = Simulator(clock)
    settings = Settings(
        prompt_cache="auto" if cached else "off",
        providers={"anthropic": ProviderSettings(base_url=_BASE_URL)},
    )
    engine = Engine(settings, clock=clock)
    records = []
    for ticket in range(1, TICKETS + 1):
        for body in _requests(ticket):
            call = engine.prepare(f"{_BASE_URL}/v1/messages", _HEADERS, body)
            records.append(send(call, simulator)[1])
            clock.advance(15)
        clock.advance(60)
    return _add_up(records)


def _requests(ticket: int) -> Iterator[bytes]:
    """A tool loop: each request is the last one, and one more call and result."""
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": f"Ticket {ticket}: my order came with the wrong part."}
    ]
    request = {"model": MODEL, "max_tokens": 512, "system": _POLICY, "tools": _TOOLS}
    yield json.dumps(request | {"messages": messages}).encode()
    for name in _STEPS:
        use = f"toolu_{ticket}_{name}"
        lines = [f"{name} line {n}: part {ticket * 100 + n}, {n % 4} in stock" for n in range(30)]
        asked = {"type": "tool_use", "id": use, "name": name, "input": {"ticket": ticket}}
        result = {"type": "tool_result", "tool_use_id": use, "content": "\n".join(lines)}
        messages.append({"role": "assistant", "content": [asked]})
        messages.append({"role": "user", "content": [result]})
        yield json.dumps(request | {"messages": messages}).encode()


def _add_up(records: list[Record]) -> Run:
    cost, for_input = total(record.cost for record in records), input_cost(records)
    if cost is None or for_input is None:
        raise RuntimeError("A demo call was not billed.")
    usages = [record.usage for record in records if record.usage]
    tokens, read = sum(each.total_input for each in usages), sum(each.cache_read for each in usages)
    return Run(
        calls=len(records),
        total_input=tokens,
        cache_read=read,
        cache_write=sum(each.cache_write for each in usages),
        hit_rate=read / tokens,
        input_cost=for_input,
        cost=cost,
    )
