"""Joining the ranks: through shared memory, or through torch.distributed."""

import os
import sys
from pathlib import Path

import torch
from torch import Tensor, distributed

from vsgl.qwen3.batch import Indices
from vsgl.qwen3.sharding import Alone, Group
from vsgl.worker_proc.shared_memory import SharedMemoryGroup


class DistributedGroup:
    """Gloo on CPUs and NCCL on GPUs."""

    def __init__(self, rank: int, size: int, folder: Path, backend: str) -> None:
        self.rank, self.size = rank, size
        # With a file for the rendezvous and the loopback interface, nothing opens to the network or needs a host name.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        distributed.init_process_group(backend, f"file://{folder}/rendezvous", rank=rank, world_size=size)

    def all_reduce(self, x: Tensor) -> Tensor:
        distributed.all_reduce(x)
        return x

    def all_to_all(self, x: Tensor, counts: Indices) -> Tensor:
        sent, received = counts[self.rank].tolist(), counts[:, self.rank].tolist()
        result = x.new_empty(sum(received), *x.shape[1:])
        distributed.all_to_all_single(result, x.contiguous(), received, sent)
        return result


def join_group(rank: int, size: int, folder: Path, device: torch.device, collectives: str) -> Group:
    if size == 1:
        return Alone()
    if device.type == "cpu" and collectives != "gloo":
        return SharedMemoryGroup(rank, size, folder)
    return DistributedGroup(rank, size, folder, "gloo" if device.type == "cpu" else "nccl")
