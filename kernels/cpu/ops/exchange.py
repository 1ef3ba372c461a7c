"""The exchange of data between CPU ranks on one host, and the all-reduce that a step plan builds on it.

In each round a rank writes to its own buffer in shared memory, tells every peer with one byte on a Unix socket, and
reads their buffers once they have told it. The sockets do the hard parts. A system call orders memory on any CPU, a
dead peer shows as the end of its stream, and a rank that has waited long enough can sleep.

Rounds take turns between the two halves of each buffer. No rank can be two rounds ahead of another, so no half is
written while it is read.
"""

import math
from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Array, Pointer, inlined, kernel, operation
from vsgl.kernels.cpu.plan.recording import Value
from vsgl.kernels.cpu.plan.system import floats_at, is_readable, receive_byte, send_byte, yield_core
from vsgl.kernels.cpu.vector.simd import LANES, load, load_first, store, store_first
from vsgl.protocol.errors import EngineError

POLLS = 2000  # A rank polls for about 2 ms before it sleeps, since waking takes longer than most waits.
TASK_FLOATS = 2048
# The entries of `Exchange.state`: the half that the next round writes, and whether a peer has gone.
HALF, IS_LOST = 0, 1


class PeerLostError(EngineError, ConnectionError):
    """Another rank has ended. This rank is not at fault, so it logs no traceback."""


class Buffers(NamedTuple):
    addresses: Pointer  # [2 halves, ranks]
    ranks: int
    state: Pointer


class Exchange:
    def __init__(self, rank: int, buffers: list[Array], sockets: list[int]) -> None:
        """`buffers` has each rank's fp32 buffer, and `sockets` has the descriptor of a link to each other rank."""
        self.rank = rank
        self.round_size = len(buffers[0]) // 2
        self.halves = [[buffer.reshape(2, -1)[half] for buffer in buffers] for half in (0, 1)]
        self.addresses = np.array([[buffer.ctypes.data for buffer in half] for half in self.halves])  # [2, ranks]
        self.sockets = np.array(sockets)
        self.state = np.zeros(2, np.int64)

    def own_buffer(self) -> Array:
        """Where this rank writes its part of the next round."""
        buffer: Array = self.halves[int(self.state[HALF])][self.rank]
        return buffer

    def publish(self) -> list[Array]:
        """Say that this rank's buffer is written, wait until all are, and return them."""
        _meet_from_python(self.sockets, self.state)
        self.check()
        return self.halves[1 - int(self.state[HALF])]

    def check(self) -> None:
        if self.state[IS_LOST]:
            raise PeerLostError(f"a peer of worker {self.rank} has gone")

    def all_reduce(self, x: Value) -> Value:
        """Record the sum of every rank's x, which overwrites it. Every rank adds in order of rank."""
        recording = x.recording
        recording.checks.add(self.check)
        buffers = Buffers(self.addresses, self.addresses.shape[1], self.state)
        size = math.prod(x.shape)
        for start in range(0, size, self.round_size):
            count = min(self.round_size, size - start)
            tasks = math.ceil(count / TASK_FLOATS)
            recording.add(_write_part, tasks, (x, start, count, buffers, self.rank))
            recording.add(_meet_in_plan, 1, (self.sockets, len(self.sockets), self.state))
            recording.add(_add_parts, tasks, (x, start, count, buffers))
        return x


@inlined
def _meet(sockets: Pointer, peers: int, state: Pointer) -> None:
    """End a round's writing. Once a peer has gone this waits for nothing, so that the step ends and `check` raises."""
    for peer in range(peers):
        # After a loss nothing is sent either. No rank reads any more, so the sockets would fill up and block.
        if not state[IS_LOST] and not send_byte(sockets[peer]):
            state[IS_LOST] = 1
    for peer in range(peers):
        polls = 0
        while not state[IS_LOST] and not is_readable(sockets[peer], 0 if polls < POLLS else -1):
            yield_core()  # The peer may be waiting for this very core.
            polls += 1
        if not state[IS_LOST] and not receive_byte(sockets[peer]):
            state[IS_LOST] = 1
    state[HALF] = 1 - state[HALF]


@kernel
def _meet_from_python(sockets: Array, state: Array) -> None:
    _meet(sockets, len(sockets), state)


@operation
def _meet_in_plan(_task: int, _thread: int, sockets: Pointer, peers: int, state: Pointer) -> None:
    _meet(sockets, peers, state)


@operation
def _write_part(task: int, _thread: int, x: Pointer, start: int, count: int, buffers: Buffers, rank: int) -> None:
    own = floats_at(buffers.addresses[buffers.state[HALF] * buffers.ranks + rank])
    for i in range(task * TASK_FLOATS, min(count, (task + 1) * TASK_FLOATS), LANES):
        store(own, i, load_first(x, start + i, count - i))


@operation
def _add_parts(task: int, _thread: int, x: Pointer, start: int, count: int, buffers: Buffers) -> None:
    written = buffers.addresses + (1 - buffers.state[HALF]) * buffers.ranks
    for i in range(task * TASK_FLOATS, min(count, (task + 1) * TASK_FLOATS), LANES):
        total = load(floats_at(written[0]), i)
        for rank in range(1, buffers.ranks):
            total = total + load(floats_at(written[rank]), i)
        store_first(x, start + i, total, count - i)
