"""The engine with its files and threads: settings, ledger, budgets and subscribers."""

from keepwarm.runtime.process import Runtime, flush, runtime_for, session_totals, subscribe

__all__ = ["Runtime", "flush", "runtime_for", "session_totals", "subscribe"]
