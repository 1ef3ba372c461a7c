"""From the running totals to `EngineStats`."""

import time
from dataclasses import asdict
from itertools import zip_longest

from vsgl.protocol.messages import Load, Status, TokenBatch, Totals
from vsgl.protocol.status import EngineStats


def count_batch(totals: Totals, batch: TokenBatch) -> None:
    totals.steps += batch.sampled
    totals.preemptions += batch.preemptions
    totals.expert_load = [old + new for old, new in zip_longest(totals.expert_load, batch.experts.load, fillvalue=0)]
    totals.expert_tokens_dropped += batch.experts.dropped


def engine_stats(totals: Totals, status: Status, load: Load, queue_size: int) -> EngineStats:
    counts = asdict(totals)
    return EngineStats(
        avg_tokens_per_step=totals.tokens_generated / max(1, counts.pop("steps")),
        **counts,
        requests_running=load.running,
        current_queue_size=queue_size,
        cache_hit_rate=totals.cached_tokens / max(1, totals.prompt_tokens),
        pages_total=load.pages_total,
        pages_free=load.pages_free,
        pages_cached=load.pages_cached,
        restarts=status.restarts,
        peak_memory_mb=status.memory.peak_mb,
        uptime_seconds=time.time() - status.start_time,
        start_time=status.start_time,
    )
