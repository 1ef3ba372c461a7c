"""The KV of a model with a sliding window, on any backend. It is two caches, each with its own pages."""

from dataclasses import dataclass

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Attend, KVCache, Values


@dataclass(frozen=True)
class WindowedCache:
    full: KVCache | None  # Every layer may have the window.
    window: KVCache
    full_layers: int  # The layers with a window are numbered from here on.

    def plan(self, batch: Batch) -> Attend:
        full = self.full.plan(batch) if self.full else None
        return AttendEither(full, self.window.plan(batch.in_window()), self.full_layers)


@dataclass(frozen=True)
class AttendEither:
    """It compares by value, so that a backend that records a step recognises it in the next."""

    full: Attend | None
    window: Attend
    full_layers: int

    def __call__(self, layer: int, qkv: Values, outputs: Values | None = None, sinks: Values | None = None) -> Values:
        if self.full and layer < self.full_layers:
            return self.full(layer, qkv, outputs, sinks)
        return self.window(layer - self.full_layers, qkv, outputs, sinks)


def parts_of(cache: KVCache | WindowedCache) -> tuple[KVCache | None, KVCache | None]:
    """The cache of the layers with no window, and that of the others."""
    return (cache.full, cache.window) if isinstance(cache, WindowedCache) else (cache, None)
