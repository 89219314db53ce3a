"""Acts on a module once the program has imported it, and never imports it first."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from keepwarm.clients.private import StandIn

Action = Callable[[ModuleType], None]

_finding: ContextVar[str | None] = ContextVar("keepwarm_finding", default=None)


class Watcher:
    """A finder for `sys.meta_path`, which leaves the finding to the others."""

    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions = actions

    # The list is replaced, not changed, as another thread's import may be going through it.
    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def catch_up(self) -> None:
        for name, act in self._actions.items():
            if sys.modules.get(name) is not None:
                with suppress(ImportError):
                    act(import_module(name))  # which waits for a thread that is still importing it

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._actions or _finding.get() == name or name in sys.modules:
            return None
        token = _finding.set(name)
        try:
            spec = find_spec(name)
        finally:
            _finding.reset(token)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec.loader, self._actions[name])
            spec.loader = loader
        return spec


class _Loader(StandIn):
    __slots__ = ("_act",)

    def __init__(self, loader: Any, act: Action) -> None:
        super().__init__(loader)
        self._act = act

    def exec_module(self, module: Any) -> None:
        if module.__spec__.loader is self:
            module.__loader__ = module.__spec__.loader = self.inner
        self.inner.exec_module(module)
        self._act(module)
