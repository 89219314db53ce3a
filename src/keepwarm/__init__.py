"""Prompt caching for LLM agents: the cached price, the true bill, and the cause of every miss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keepwarm.accounting.record import LedgerReconciled, Record, TokenUsage
    from keepwarm.agent.conversation import Conversation
    from keepwarm.agent.prompt import Prompt
    from keepwarm.clients import wrap
    from keepwarm.clients.everywhere import instrument, uninstrument
    from keepwarm.clients.warming import warm
    from keepwarm.engine.call import Call
    from keepwarm.engine.core import Engine
    from keepwarm.engine.hinting import hints
    from keepwarm.errors import BudgetExceeded, ConfigError, KeepwarmError
    from keepwarm.formats.reply import Usage
    from keepwarm.runtime import flush, session_totals, subscribe
    from keepwarm.settings import Settings

__version__ = "0.3.0"

__all__ = [
    "BudgetExceeded",
    "Call",
    "ConfigError",
    "Conversation",
    "Engine",
    "KeepwarmError",
    "LedgerReconciled",
    "Prompt",
    "Record",
    "Settings",
    "TokenUsage",
    "Usage",
    "flush",
    "hints",
    "instrument",
    "session_totals",
    "subscribe",
    "uninstrument",
    "warm",
    "wrap",
]

# Names load on first use, so that a program pays only for the parts that it touches.
_HOMES = {
    "BudgetExceeded": "errors",
    "Call": "engine.call",
    "ConfigError": "errors",
    "Conversation": "agent.conversation",
    "Engine": "engine.core",
    "KeepwarmError": "errors",
    "LedgerReconciled": "accounting.record",
    "Prompt": "agent.prompt",
    "Record": "accounting.record",
    "Settings": "settings",
    "TokenUsage": "accounting.record",
    "Usage": "formats.reply",
    "flush": "runtime",
    "hints": "engine.hinting",
    "instrument": "clients.everywhere",
    "session_totals": "runtime",
    "subscribe": "runtime",
    "uninstrument": "clients.everywhere",
    "warm": "clients.warming",
    "wrap": "clients",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'keepwarm' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"keepwarm.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
