"""A model of providers' prompt caches: it answers, bills and refuses by their rules."""

from keepwarm.simulator.billing import Bill, Total
from keepwarm.simulator.clock import VirtualClock
from keepwarm.simulator.provider import Faults, Simulator
from keepwarm.simulator.wire.answer import Reply, ToolCall

__all__ = ["Bill", "Faults", "Reply", "Simulator", "ToolCall", "Total", "VirtualClock"]
