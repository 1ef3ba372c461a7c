"""The `cpu` backend's recurrent state: Gated DeltaNet's convolution and delta rule, as operations of the step plan.

A task takes a small part of a row's state through all the row's tokens, so that part stays in the L1 cache. A prefill
and a decode row run the same loop, and a state is stored in fp32 as it is. So neither chunking nor a snapshot changes
a bit. `reference_recurrence.py` has the same arithmetic in PyTorch.

A slot holds the convolution's history as [3, channels], and then each value head's matrix. The matrix's columns do not
depend on each other, so it is stored in strips of [key dim, 16 columns], and each strip is a task.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from vsgl.kernels.batch import NO_SLOT, Batch, indices
from vsgl.kernels.cpu.jit import Array, Pointer, inlined, operation
from vsgl.kernels.cpu.plan.recording import BY_ROW, Scratch, Value, Variable, checked
from vsgl.kernels.cpu.plan.step_plan import Planner
from vsgl.kernels.cpu.vector.simd import LANES, Vector, as_array, fma, load, prefetch, reduce_sum, splat, store
from vsgl.kernels.cpu.vector.simd_math import silu
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import CONV_HISTORY, L2_EPS, DeltaHeads, Values

FIRST_TOKEN, END_TOKEN, SOURCE, ROW_COLUMNS = range(4)  # What an operation is told of each row.


class LayerStates(NamedTuple):
    """One layer's slots, and which of them a step reads and writes."""

    slots: Pointer
    slot_size: int
    rows: Pointer  # [rows, ROW_COLUMNS]
    targets: Pointer  # The slot that each token's state is stored in, or `NO_SLOT`.


class ConvolvedHeads(NamedTuple):
    bounds: Pointer  # The first channel of each query, key and value head, and then the number of channels.
    key: int
    value: int


class StateHeads(NamedTuple):
    """This is `DeltaHeads`, for an operation."""

    key_of: Pointer
    key: int
    value: int
    key_dim: int
    value_dim: int


class StripedStatePool:
    def __init__(self, layers: int, slots: int, heads: DeltaHeads, planner: Planner) -> None:
        assert heads.key_dim % LANES == heads.value_dim % LANES == 0
        self.heads = heads
        self.planner = planner
        self.pool = HostPool((layers, slots, heads.state_floats), torch.float32)
        self.layers = as_array(self.pool.tensor)
        self.head_bounds = indices(accumulate([0, *[heads.key_dim] * 2 * heads.key, *[heads.value_dim] * heads.value]))
        # A step plan serves many steps. What differs between them reaches its operations through these.
        self.rows = Variable()
        self.targets = Variable()
        self.head_tasks = Variable()
        self.strip_tasks = Variable()

    def release(self, slots: Sequence[int]) -> None:
        self.pool.release(slots)

    def plan(self, batch: Batch) -> "StripedStatePool":
        """The result is for this batch until the next call."""
        sources, targets = batch.state_slots()
        if (highest := max(sources.max(), targets.max())) >= self.layers.shape[1]:
            raise IndexError(f"the state slot {highest} is not among {self.layers.shape[1]}")
        self.rows.content = np.column_stack([batch.bounds[:-1], batch.bounds[1:], sources])
        self.targets.content = targets
        self.head_tasks.content = len(sources) * (len(self.head_bounds) - 1)
        self.strip_tasks.content = len(sources) * self.heads.value * self.heads.value_dim // LANES
        return self

    def convolve(self, layer: int, qkv: Values, weights: Values) -> Values:
        return self.planner.run(self._record_convolve, layer, qkv, weights)

    def delta_rule(self, layer: int, qkv: Values, ba: Values, decay: Values) -> Values:
        return self.planner.run(self._record_delta_rule, layer, qkv, ba, decay)

    def _states(self, layer: int) -> LayerStates:
        return LayerStates(self.layers[layer], self.heads.state_floats, self.rows, self.targets)

    def _record_convolve(self, layer: int, qkv: Value, weights: Value | Array) -> Value:
        heads = self.heads
        recording = qkv.recording
        y = recording.empty(*qkv.shape)
        checked(qkv, len(self.targets.content), heads.channels)
        checked(weights, CONV_HISTORY + 1, heads.channels)
        scratch = recording.scratch(CONV_HISTORY * max(heads.key_dim, heads.value_dim))
        sizes = ConvolvedHeads(self.head_bounds, heads.key, heads.value)
        recording.add(_convolve, self.head_tasks, (qkv, weights, y, self._states(layer), sizes, scratch))
        return y

    def _record_delta_rule(self, layer: int, qkv: Value, ba: Value, decay: Value | Array) -> Value:
        heads = self.heads
        recording = qkv.recording
        tokens = len(checked(qkv, len(self.targets.content), heads.channels))
        gates = recording.empty(tokens, 2 * heads.value)
        arguments = (checked(ba, *gates.shape), checked(decay, 2, heads.value), gates, heads.value)
        recording.add(_gates, tokens, arguments, BY_ROW)
        y = recording.empty(tokens, heads.value * heads.value_dim)
        scratch = recording.scratch(heads.key_dim * LANES)
        sizes = StateHeads(indices(heads.key_of), heads.key, heads.value, heads.key_dim, heads.value_dim)
        recording.add(_delta_rule, self.strip_tasks, (qkv, gates, y, self._states(layer), sizes, scratch))
        return y


@operation
def _convolve(
    task: int,
    thread: int,
    qkv: Pointer,
    all_weights: Pointer,
    outputs: Pointer,
    states: LayerStates,
    heads: ConvolvedHeads,
    scratch: Scratch,
) -> None:
    """Convolve one head of one row over time, apply SiLU, and bring a query or a key to its fixed length."""
    head_count = 2 * heads.key + heads.value
    number, head = divmod(task, head_count)
    row = states.rows + number * ROW_COLUMNS
    channels = heads.bounds[head_count]
    first = heads.bounds[head]
    dim = heads.bounds[head + 1] - first
    weights = all_weights + first
    length = 1 / math.sqrt(dim) if head < heads.key else 1.0

    # The history is copied, since a token may store its own in the slot that the row started from.
    oldest = scratch.floats + thread * scratch.size
    for age in range(CONV_HISTORY):
        saved = states.slots + (row[SOURCE] * states.slot_size + age * channels + first)
        for i in range(0, dim, LANES):
            store(oldest, age * dim + i, splat(0.0) if row[SOURCE] == NO_SLOT else load(saved, i))
    older = oldest + dim
    old = older + dim

    for token in range(row[FIRST_TOKEN], row[END_TOKEN]):
        x = qkv + (token * channels + first)
        y = outputs + (token * channels + first)
        squares = splat(0.0)
        for i in range(0, dim, LANES):
            prefetch(x, 2 * channels + i)
            total = load(oldest, i) * load(weights, i)
            total = fma(load(older, i), load(weights, channels + i), total)
            total = fma(load(old, i), load(weights, 2 * channels + i), total)
            total = silu(fma(load(x, i), load(weights, 3 * channels + i), total))
            squares = fma(total, total, squares)
            store(y, i, total)
        if head < 2 * heads.key:
            scale = splat(length / math.sqrt(reduce_sum(squares) + L2_EPS))
            for i in range(0, dim, LANES):
                store(y, i, load(y, i) * scale)
        oldest, older, old = older, old, x
        if states.targets[token] != NO_SLOT:
            saved = states.slots + (states.targets[token] * states.slot_size + first)
            for i in range(0, dim, LANES):
                store(saved, i, load(oldest, i))
                store(saved, channels + i, load(older, i))
                store(saved, 2 * channels + i, load(old, i))


@operation
def _gates(token: int, _thread: int, ba: Pointer, decay: Pointer, gates: Pointer, heads: int) -> None:
    """For each head, beta says how much of the new value is written, and alpha how much of the old state is kept."""
    for head in range(heads):
        b = 2 * token * heads + head
        a = np.float64(ba[b + heads] + decay[heads + head])
        softplus = max(a, 0.0) + math.log1p(math.exp(-abs(a)))
        gates[b] = 1 / (1 + math.exp(-np.float64(ba[b])))
        gates[b + heads] = math.exp(decay[head] * softplus)


@operation
def _delta_rule(
    task: int,
    thread: int,
    qkv: Pointer,
    gates: Pointer,
    y: Pointer,
    states: LayerStates,
    heads: StateHeads,
    scratch: Scratch,
) -> None:
    """Take one strip of one row's state through the row's tokens."""
    key_dim = heads.key_dim
    width = heads.value * heads.value_dim
    channels = 2 * heads.key * key_dim + width
    number, column = divmod(task * LANES, width)
    head = column // heads.value_dim
    row = states.rows + number * ROW_COLUMNS
    strips = states.slots + (CONV_HISTORY * channels + column * key_dim)
    unsaved = scratch.floats + thread * scratch.size  # The strip lies here after a token that has no slot.

    state = strips + row[SOURCE] * states.slot_size
    if row[SOURCE] == NO_SLOT:
        state = unsaved
        for line in range(key_dim):
            store(state, line * LANES, splat(0.0))

    for token in range(row[FIRST_TOKEN], row[END_TOKEN]):
        q = qkv + (token * channels + heads.key_of[head] * key_dim)
        k = q + heads.key * key_dim
        v = qkv + ((token + 1) * channels - width + column)
        prefetch(v, channels)
        for i in range(channels, channels + key_dim, LANES):
            prefetch(q, i)
            prefetch(k, i)
        beta = splat(gates[2 * token * heads.value + head])
        alpha = splat(gates[(2 * token + 1) * heads.value + head])
        delta = beta * (load(v, 0) - alpha * _recall(state, k, key_dim))
        new = unsaved if states.targets[token] == NO_SLOT else strips + states.targets[token] * states.slot_size
        store(y, token * width + column, _update(state, new, alpha, delta, k, q, key_dim))
        state = new


@inlined
def _recall(state: Pointer, k: Pointer, key_dim: int) -> Vector:
    """The value that the state has for a key. With four sums, no addition has to wait for the one before it."""
    first = second = third = fourth = splat(0.0)
    for line in range(0, key_dim, 4):
        first = fma(load(state, line * LANES), splat(k[line]), first)
        second = fma(load(state, (line + 1) * LANES), splat(k[line + 1]), second)
        third = fma(load(state, (line + 2) * LANES), splat(k[line + 2]), third)
        fourth = fma(load(state, (line + 3) * LANES), splat(k[line + 3]), fourth)
    return (first + second) + (third + fourth)


@inlined
def _update(old: Pointer, new: Pointer, alpha: Vector, delta: Vector, k: Pointer, q: Pointer, key_dim: int) -> Vector:
    """Store alpha * old + k * delta in `new`, which may be `old`. Returns the new state's value for the query."""
    first = second = third = fourth = splat(0.0)
    for line in range(0, key_dim, 4):
        first = fma(_update_line(old, new, alpha, delta, k, line, key_dim), splat(q[line]), first)
        second = fma(_update_line(old, new, alpha, delta, k, line + 1, key_dim), splat(q[line + 1]), second)
        third = fma(_update_line(old, new, alpha, delta, k, line + 2, key_dim), splat(q[line + 2]), third)
        fourth = fma(_update_line(old, new, alpha, delta, k, line + 3, key_dim), splat(q[line + 3]), fourth)
    return (first + second) + (third + fourth)


@inlined
def _update_line(
    old: Pointer, new: Pointer, alpha: Vector, delta: Vector, k: Pointer, line: int, key_dim: int
) -> Vector:
    prefetch(old, (key_dim + line) * LANES)  # The thread's next task is likely to be the next strip.
    updated = fma(load(old, line * LANES), alpha, splat(k[line]) * delta)
    store(new, line * LANES, updated)
    return updated
