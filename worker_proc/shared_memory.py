"""Collectives for CPU ranks on one host: data goes through shared memory, and signals through Unix sockets.

`kernels/cpu/ops/exchange.py` has the method, and the all-reduce that runs inside a step. This file connects the ranks,
and has the collectives on tensors. The buffers have no name, so nothing is left behind however a rank ends.
"""

import math
import mmap
import os
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.cpu.ops.exchange import Exchange, PeerLostError
from vsgl.kernels.cpu.plan.recording import Value
from vsgl.kernels.interface import Values

ROUND_BYTES = 2**20  # A rank can publish this much at a time. A larger tensor takes several rounds.


class SharedMemoryGroup:
    def __init__(self, rank: int, size: int, folder: Path) -> None:
        self.rank = rank
        self.size = size
        own = _nameless_file(2 * ROUND_BYTES)
        self.peers: dict[int, socket.socket] = {}
        files = {rank: own}
        # Each rank sends every peer its own number and the file descriptor of its buffer.
        for link in _connect_all(rank, size, folder):
            socket.send_fds(link, [rank.to_bytes(2)], [own])
            name, descriptors, _, _ = socket.recv_fds(link, 2, 1)
            if not descriptors:
                raise PeerLostError(f"a peer of worker {rank} has gone")
            peer = int.from_bytes(name)
            self.peers[peer] = link
            files[peer] = descriptors[0]
        maps = [np.frombuffer(mmap.mmap(files[peer], 2 * ROUND_BYTES), np.float32) for peer in range(size)]
        for descriptor in files.values():
            os.close(descriptor)
        self.exchange = Exchange(rank, maps, [link.fileno() for link in self.peers.values()])

    def all_reduce(self, x: Values) -> Values:
        """Every rank adds in order of rank, so all get the same bits whatever else is in x."""
        if isinstance(x, Value):
            return self.exchange.all_reduce(x)
        total = x.float().contiguous()
        flat = total.numpy().reshape(-1)
        round_size = self.exchange.round_size
        for start in range(0, len(flat), round_size):
            part = flat[start : start + round_size]
            self.exchange.own_buffer()[: len(part)] = part
            first, second, *rest = (buffer[: len(part)] for buffer in self.exchange.publish())
            np.add(first, second, out=part)
            for other in rest:
                part += other
        return total.to(x.dtype)

    def all_to_all(self, x: Tensor, counts: Indices) -> Tensor:
        sizes = counts * math.prod(x.shape[1:])
        lane = self.exchange.round_size // self.size  # A buffer has one lane of this size for each destination.
        result = torch.empty(int(counts[:, self.rank].sum()), *x.shape[1:])
        outgoing = np.split(x.float().numpy().reshape(-1), sizes[self.rank].cumsum()[:-1])
        incoming = np.split(result.numpy().reshape(-1), sizes[:, self.rank].cumsum()[:-1])
        for start in range(0, int(sizes.max()), lane):
            for target, whole in enumerate(outgoing):
                part = whole[start : start + lane]
                self.exchange.own_buffer()[target * lane :][: len(part)] = part
            for buffer, whole in zip(self.exchange.publish(), incoming, strict=True):
                part = whole[start : start + lane]
                part[:] = buffer[self.rank * lane :][: len(part)]
        return result.to(x.dtype)


def _nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("vsgl")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def _connect_all(rank: int, size: int, folder: Path) -> list[socket.socket]:
    """Make a link to each other rank. This rank connects to those below it, and those above connect to it."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / f"peer-{rank}"))
        listener.listen(size)
        links = [_connect(folder / f"peer-{lower}") for lower in range(rank)]
        return links + [listener.accept()[0] for _ in range(rank + 1, size)]


def _connect(path: Path) -> socket.socket:
    while True:
        link = socket.socket(socket.AF_UNIX)
        if link.connect_ex(str(path)) == 0:
            return link
        link.close()
        time.sleep(0.02)
