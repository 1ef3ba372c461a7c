import os
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from support.ranks import on_every_rank
from support.servers import wait_until
from vsgl.kernels.cpu.plan.step_plan import Planner
from vsgl.worker_proc.shared_memory import ROUND_BYTES, SharedMemoryGroup


def on_tensors(group, x):
    return group.all_reduce(x.clone())


def in_a_plan(group, x):
    return Planner(1).run(group.all_reduce, x.clone())


def in_turns(group, x):
    return (in_a_plan if len(x) % 3 else on_tensors)(group, x)


@pytest.mark.parametrize(("size", "all_reduce"), [(2, on_tensors), (2, in_a_plan), (5, in_turns)])
def test_all_reduce_adds_in_order_of_rank(size, all_reduce):
    torch.manual_seed(0)
    lengths = [0, 1, ROUND_BYTES // 2 + 3, *range(2, 200)]
    inputs = [torch.randn(size, length) for length in lengths]
    results = on_every_rank(size, lambda group: [all_reduce(group, x[group.rank]) for x in inputs])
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


def test_ranks_wait_for_one_that_is_late():
    def work(rank):
        time.sleep(0.2 * (rank == 0))
        group = SharedMemoryGroup(rank, 2, Path(folder))
        time.sleep(0.2 * (rank == 1))
        return group.all_reduce(torch.ones(1)).item()

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [2, 2]


@pytest.mark.parametrize("how", [socket.SHUT_RDWR, socket.SHUT_WR], ids=["before it is told", "while it is awaited"])
@pytest.mark.parametrize("all_reduce", [on_tensors, in_a_plan])
def test_a_dead_peer_is_noticed(how, all_reduce):
    first, second = on_every_rank(2, lambda group: group)
    second.peers[0].shutdown(how)
    with pytest.raises(ConnectionError, match="has gone"):
        all_reduce(first, torch.ones(4))


def test_after_a_loss_a_rank_ends_its_step_without_filling_the_sockets_of_the_living():
    first, _living, dead = on_every_rank(3, lambda group: group)
    dead.peers[0].shutdown(socket.SHUT_RDWR)

    def many_layers(x):
        for _ in range(2000):
            x = first.all_reduce(x)
        return x

    with pytest.raises(ConnectionError, match="has gone"):
        Planner(1).run(many_layers, torch.ones(4))


def test_a_peer_that_dies_while_the_ranks_meet_is_noticed():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor() as pool:
        meeting = pool.submit(SharedMemoryGroup, 0, 2, Path(folder))
        with socket.socket(socket.AF_UNIX) as peer:
            wait_until(lambda: peer.connect_ex(f"{folder}/peer-0") == 0)
            peer.shutdown(socket.SHUT_WR)
            assert "has gone" in str(meeting.exception(30))
