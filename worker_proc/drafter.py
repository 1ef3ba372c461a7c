"""`Drafter`: what makes drafts on a worker. That is a draft model or the served model's own MTP head."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from torch import Tensor

from vsgl.kernels.interface import KVCache, StatePool
from vsgl.kernels.windowed_cache import WindowedCache, parts_of
from vsgl.protocol.messages import CacheKind, CacheOwner, Progress, Row, Step, cache_name
from vsgl.worker_proc.generate import GenerateTask
from vsgl.worker_proc.hidden import HiddenStates
from vsgl.worker_proc.sampler import LOGIT_LIMIT, Floats

Tasks = Mapping[int, object]  # The runner's, by request id.


class Drafter(Protocol):
    @property
    def pools(self) -> dict[str, KVCache | StatePool | None]:
        """Its own pools of memory, by the names of their `CacheSpec`s."""

    def propose(self, step: Step, tasks: Tasks) -> dict[int, list[int]]:
        """By request id, the drafts for the placeholders in the step's verify rows."""

    def follow(self, hidden: HiddenStates, progress: Mapping[int, Progress], tasks: Tasks) -> None:
        """Take in a pass of the served model, once its tokens have been chosen."""

    def forget(self, request_id: int) -> None:
        """The request has ended, or has been preempted."""


def generate_task(tasks: Tasks, row: Row) -> GenerateTask:
    """A drafter sees only the rows of requests that generate."""
    task = tasks[row.id]
    assert isinstance(task, GenerateTask)
    return task


def draft_logits(logits: Tensor, vocab_size: int) -> Floats:
    """A drafter's logits, as wide as the served model's. One that overflows may draft badly, but fails no request."""
    own = logits[:, :vocab_size].float().cpu().numpy()
    padded = np.full((len(own), vocab_size), -LOGIT_LIMIT, np.float32)
    np.copyto(padded[:, : own.shape[1]], own, where=np.isfinite(own))
    return padded


def named_pools(
    owner: CacheOwner, cache: KVCache | WindowedCache, states: StatePool | None
) -> dict[str, KVCache | StatePool | None]:
    """One model's pools of memory, by the names of their `CacheSpec`s."""
    full, window = parts_of(cache)
    pools: dict[CacheKind, KVCache | StatePool | None] = {"attention": full, "window": window, "state": states}
    return {cache_name(owner, kind): pool for kind, pool in pools.items()}
