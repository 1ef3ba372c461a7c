"""The engine's running totals."""

import time
from dataclasses import asdict, dataclass, field
from itertools import zip_longest

from vsgl.protocol.messages import Load, Status, TokenBatch
from vsgl.protocol.status import EngineStats


@dataclass
class Totals:
    requests_processed: int = 0
    requests_failed: int = 0
    requests_timeout: int = 0
    requests_aborted: int = 0
    tokens_generated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    total_latency_ms: float = 0.0
    preemptions: int = 0
    expert_load: list[int] = field(default_factory=list)
    expert_tokens_dropped: int = 0

    def add(self, batch: TokenBatch) -> None:
        self.preemptions += batch.preemptions
        self.expert_load = [old + new for old, new in zip_longest(self.expert_load, batch.experts.load, fillvalue=0)]
        self.expert_tokens_dropped += batch.experts.dropped

    def stats(self, status: Status, load: Load, queue_size: int) -> EngineStats:
        return EngineStats(
            **asdict(self),
            requests_running=load.running,
            current_queue_size=queue_size,
            cache_hit_rate=self.cached_tokens / max(1, self.prompt_tokens),
            pages_total=load.pages_total,
            pages_free=load.pages_free,
            pages_cached=load.pages_cached,
            uptime_seconds=time.time() - status.start_time,
            start_time=status.start_time,
        )
