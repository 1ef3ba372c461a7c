"""The collectives between threads, which share nothing but what processes would."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from vsgl import EngineError
from vsgl.worker_proc.shared_memory import ROUND_BYTES, SharedMemoryGroup


def on_every_rank(size, work):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: work(SharedMemoryGroup(rank, size, Path(folder))), range(size)))


@pytest.mark.parametrize("size", [2, 5])
def test_all_reduce_adds_in_order_of_rank(size):
    torch.manual_seed(0)
    lengths = [0, 1, ROUND_BYTES // 2 + 3, *range(2, 200)]
    inputs = [torch.randn(size, length) for length in lengths]
    results = on_every_rank(size, lambda group: [group.all_reduce(x[group.rank].clone()) for x in inputs])
    for own in results:
        assert all(torch.equal(result, sum(x)) for result, x in zip(own, inputs, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_all_to_all_takes_uneven_empty_and_large_parts(dtype, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As on macOS.
    torch.manual_seed(0)
    counts = np.array([[2, 0, 30_000], [0, 0, 0], [1, 0, 5]])
    parts = [[torch.randn(count, 7).to(dtype) for count in row] for row in counts]
    results = on_every_rank(3, lambda group: group.all_to_all(torch.cat(parts[group.rank]), counts))
    for rank, result in enumerate(results):
        assert torch.equal(result, torch.cat([sent[rank] for sent in parts]))


def test_a_dead_peer_is_noticed():
    def work(group):
        if group.rank == 1:
            for link in group.peers.values():
                link.close()
            return
        with pytest.raises(EngineError, match="has gone"):
            group.all_reduce(torch.ones(4))

    on_every_rank(3, work)
