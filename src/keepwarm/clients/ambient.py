"""The settings and hints that `instrument` was given.

They apply to every call in the process. Those given to `wrap` take precedence over them.
"""

from keepwarm.bounded import Bounded
from keepwarm.engine.hinting import Hints
from keepwarm.runtime import Runtime, runtime_for
from keepwarm.runtime.pinger import keep_time_for
from keepwarm.settings import Settings

Layers = tuple[Settings, ...]  # what each `wrap` of a client was given, the earliest first


def with_layer(layers: Layers, settings: Settings | None) -> Layers:
    if settings is None:
        return layers
    # Without repeats, for a program that wraps its client again for each request.
    return (*(layer for layer in layers if layer.named() != settings.named()), settings)


class Ambient:
    def __init__(self, runtime: Runtime, hints: Hints) -> None:
        self.runtime = runtime
        self.hints = hints
        self._under: Bounded[tuple[object, ...], Runtime] = Bounded(256)

    def runtime_under(self, layers: Layers) -> Runtime:
        # Equal settings can name different things, and only what is named is laid over.
        key = tuple((layer, frozenset(layer.named())) for layer in layers)
        if (runtime := self._under.get(key)) is None:
            runtime = self.runtime
            for layer in layers:
                runtime = runtime_for(layer, runtime)
            keep_time_for(runtime)
            self._under.put(key, runtime)
        return runtime


current: Ambient | None = None
