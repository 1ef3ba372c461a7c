"""Tensor parallelism: which part of each weight a rank holds, and how the parts' results are put together.

A column-parallel layer is just a matrix with some of the outputs. The row-parallel layer after it has
the matching inputs, so one all-reduce serves the pair, and the model file knows of neither.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.interface import Matrix, Values

SHARD_UNIT = 32  # Every shard but the last is a multiple of this, so that it has whole panels and quantisation groups.
Kind = TypeVar("Kind", bound=Values)


class ProcessGroup(Protocol):
    """The collectives that join the ranks. All ranks must make the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, x: Kind) -> Kind:
        """The sum of every rank's x. This may overwrite x."""

    def all_to_all(self, x: Tensor, counts: Indices) -> Tensor:
        """Rank s sends counts[s, d] rows to rank d. x is ordered by destination, and the result by source."""


class SingleRank:
    rank = 0
    size = 1

    def all_reduce(self, x: Values) -> Values:
        return x

    def all_to_all(self, x: Tensor, counts: Indices) -> Tensor:
        return x


def from_first_rank(tokens: list[int], group: ProcessGroup, device: torch.device) -> list[int]:
    """Rank 0's tokens, since only it samples. The other ranks add as many zeros to an all-reduce."""
    if group.size == 1:
        return tokens
    own = torch.tensor([tokens], dtype=torch.float32, device=device) * (group.rank == 0)
    return list(group.all_reduce(own)[0].int().tolist())


def partition(total: int, part: int, parts: int, unit: int = SHARD_UNIT) -> range:
    """Cut range(total) into `parts` runs of whole units, as evenly as can be, and return one. It may be empty."""
    units = math.ceil(total / unit)
    start, stop = (min(total, math.ceil(units * index / parts) * unit) for index in (part, part + 1))
    return range(start, stop)


def partition_heads(query_heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. The number of ranks need not divide either count."""
    group = query_heads // kv_heads  # In grouped-query attention, this many query heads share one KV head.
    if ranks <= kv_heads:  # Each rank gets whole groups.
        kv = partition(kv_heads, rank, ranks, unit=1)
        return range(kv.start * group, kv.stop * group), kv
    # Otherwise several ranks share a group. Each holds a copy of its KV head, and some of its query heads.
    head = rank * kv_heads // ranks
    sharing_ranks = partition(ranks, head, kv_heads, unit=1)
    own = partition(group, rank - sharing_ranks.start, len(sharing_ranks), unit=1)
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


@dataclass(frozen=True)
class RowParallel:
    """A matrix with only some of the inputs. The ranks' outputs add up to the whole one's."""

    matrix: Callable[[Values], Values]
    group: ProcessGroup

    def __call__(self, x: Values) -> Values:
        return self.group.all_reduce(self.matrix(x))


@dataclass(frozen=True)
class VocabParallel:
    """An embedding or a head of which each rank has a run of the rows."""

    matrix: Matrix
    shards: list[range]  # The token ids that each rank holds.
    group: ProcessGroup

    def rows(self, ids: Indices) -> Tensor:
        """Each rank looks up the ids that it holds and leaves zeros for the rest, so that the sum has them all."""
        own = self.shards[self.group.rank]
        mine = np.flatnonzero((ids >= own.start) & (ids < own.stop))
        found = self.matrix.rows(ids[mine] - own.start)
        x = found.new_zeros(len(ids), found.shape[1])
        x[torch.from_numpy(mine)] = found
        return self.group.all_reduce(x)

    def __call__(self, x: Tensor) -> Tensor:
        """Gather the logits on rank 0. The other ranks do not sample, and get no rows."""
        counts = np.zeros((self.group.size, self.group.size), np.int64)
        counts[:, 0] = [len(x) * len(own) for own in self.shards]
        gathered = self.group.all_to_all(self.matrix(x).flatten(), counts)
        if self.group.rank:
            return gathered
        parts = zip(gathered.split(counts[:, 0].tolist()), self.shards, strict=True)
        return torch.cat([part.view(len(x), len(own)) for part, own in parts], dim=1)
