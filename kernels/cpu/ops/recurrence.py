"""The `cpu` backend's recurrent state: Gated DeltaNet's convolution and delta rule, as operations of the step plan.

A task takes a small part of a row's state through all the row's tokens, so that part stays in the L1 cache. A prefill
and a decode row run the same loop, and a state is stored in fp32 as it is. So neither chunking nor a snapshot changes
a bit. `reference_recurrence.py` has the same arithmetic in PyTorch.

A slot holds the convolution's history as [3, channels], and then each value head's matrix. The matrix's columns do not
depend on each other, so it is stored in strips of [key dim, 16 columns], and each strip is a task. Last comes a scale
for each strip. The true strip is the stored one times its scale, so a token fades it with one multiplication.

The convolution hands its result to the delta rule head by head, as [heads, tokens, dim]. A task reads one head of every
token, and a whole token apart those would all fall into the same few sets of the CPU's caches.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import NO_SLOT, Batch, indices
from vsgl.kernels.cpu.jit import Array, Pointer, inlined, operation
from vsgl.kernels.cpu.plan.recording import BY_ROW, Scratch, Value, Variable, checked
from vsgl.kernels.cpu.plan.step_plan import Planner
from vsgl.kernels.cpu.vector.simd import (
    LANES,
    Vector,
    as_array,
    fence,
    fma,
    if_greater,
    load,
    load_first,
    maximum,
    prefetch,
    reduce_sum,
    splat,
    store,
    store_first,
    store_past_cache,
)
from vsgl.kernels.cpu.vector.simd_math import exp, silu
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import CONV_HISTORY, L2_EPS, DeltaHeads, Values

FIRST_TOKEN, END_TOKEN, SOURCE, ROW_COLUMNS = range(4)  # What an operation is told of each row.

# A smaller scale is multiplied into its strip and starts again from 1, so the stored numbers stay far from overflow.
SMALLEST_SCALE = 2.0**-40
# An alpha below e to this power becomes zero. What it would keep is lost in rounding, and denormal numbers are slow.
LOWEST_LOG_ALPHA = -40.0
ATANH_SERIES = tuple(1 / power for power in range(15, 0, -2))  # For atanh(z) / z in z^2, from the highest power down.
TOKENS_AHEAD = 4  # How far ahead a task prefetches what lies a whole token apart.


class LayerStates(NamedTuple):
    """One layer's slots, and which of them a step reads and writes."""

    slots: Pointer
    slot_size: int
    rows: Pointer  # [rows, ROW_COLUMNS]
    targets: Pointer  # The slot that each token's state is stored in, or `NO_SLOT`.
    tokens: int  # How many all the rows have.


class ConvolvedHeads(NamedTuple):
    bounds: Pointer  # The first channel of each query, key and value head, and then the number of channels.
    key: int
    value: int


class StateHeads(NamedTuple):
    """This is `DeltaHeads`, for an operation."""

    key_of: Pointer  # An entry for each value head, and then the number of key heads.
    value: int
    key_dim: int
    value_dim: int


class StripedStatePool:
    def __init__(self, layers: int, slots: int, heads: DeltaHeads, planner: Planner) -> None:
        assert heads.key_dim % LANES == heads.value_dim % LANES == 0
        self.heads = heads
        self.planner = planner
        self.strips = heads.value * heads.value_dim // LANES
        scales = self.strips + -self.strips % LANES  # The padding keeps every slot aligned.
        self.pool = HostPool((layers, slots, heads.state_floats + scales), torch.float32)
        self.layers = as_array(self.pool.tensor)
        self.head_bounds = indices(accumulate([0, *[heads.key_dim] * 2 * heads.key, *[heads.value_dim] * heads.value]))
        # A step plan serves many steps. What differs between them reaches its operations through these.
        self.rows = Variable()
        self.targets = Variable()
        self.head_tasks = Variable()
        self.strip_tasks = Variable()

    def release(self, slots: Sequence[int]) -> None:
        self.pool.release(slots)

    def view(self, slot: int) -> Tensor:
        return self.pool.tensor[:, slot]

    def plan(self, batch: Batch) -> "StripedStatePool":
        """The result is for this batch until the next call."""
        sources, targets = batch.state_slots()
        if (highest := max(sources.max(), targets.max())) >= self.layers.shape[1]:
            raise IndexError(f"the state slot {highest} is not among {self.layers.shape[1]}")
        self.rows.content = np.column_stack([batch.bounds[:-1], batch.bounds[1:], sources])
        self.targets.content = targets
        self.head_tasks.content = len(sources) * (len(self.head_bounds) - 1)
        self.strip_tasks.content = len(sources) * self.strips
        return self

    def convolve(self, layer: int, qkv: Values, weights: Values) -> Values:
        return self.planner.run(self._record_convolve, layer, qkv, weights)

    def delta_rule(self, layer: int, qkv: Values, ba: Values, decay: Values) -> Values:
        return self.planner.run(self._record_delta_rule, layer, qkv, ba, decay)

    def _states(self, layer: int, tokens: int) -> LayerStates:
        return LayerStates(self.layers[layer], self.layers.shape[2], self.rows, self.targets, tokens)

    def _record_convolve(self, layer: int, qkv: Value, weights: Value | Array) -> Value:
        heads = self.heads
        recording = qkv.recording
        y = recording.empty(*qkv.shape)
        checked(qkv, len(self.targets.content), heads.channels)
        checked(weights, CONV_HISTORY + 1, heads.channels)
        scratch = recording.scratch(CONV_HISTORY * max(heads.key_dim, heads.value_dim))
        sizes = ConvolvedHeads(self.head_bounds, heads.key, heads.value)
        recording.add(_convolve, self.head_tasks, (qkv, weights, y, self._states(layer, len(y)), sizes, scratch))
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
        sizes = StateHeads(indices([*heads.key_of, heads.key]), heads.value, heads.key_dim, heads.value_dim)
        recording.add(_delta_rule, self.strip_tasks, (qkv, gates, y, self._states(layer, tokens), sizes, scratch))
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
        y = outputs + (first * states.tokens + token * dim)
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
    zero = splat(0.0)
    one = splat(1.0)
    for head in range(0, heads, LANES):
        count = heads - head
        b = 2 * token * heads + head
        store_first(gates, b, one / (one + exp(zero - load_first(ba, b, count))), count)
        a = load_first(ba, b + heads, count) + load_first(decay, heads + head, count)
        log_alpha = load_first(decay, head, count) * _softplus(a)
        store_first(gates, b + heads, if_greater(splat(LOWEST_LOG_ALPHA), log_alpha, zero, exp(log_alpha)), count)


@inlined
def _softplus(x: Vector) -> Vector:
    """ln(1 + e^x) is max(x, 0) + ln(1 + u), with u = e^-|x|. That logarithm is 2 atanh(z), with z = u / (2 + u)."""
    zero = splat(0.0)
    u = exp(zero - maximum(x, zero - x))
    z = u / (splat(2.0) + u)
    series = splat(ATANH_SERIES[0])
    for term in range(1, len(ATANH_SERIES)):
        series = fma(series, z * z, splat(ATANH_SERIES[term]))
    return fma(z + z, series, maximum(x, zero))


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
    """Take one strip of one row's state through the row's tokens, in one pass over the strip for each."""
    key_dim = heads.key_dim
    key_width = heads.key_of[heads.value] * key_dim
    width = heads.value * heads.value_dim
    number, column = divmod(task * LANES, width)
    head, head_column = divmod(column, heads.value_dim)
    row = states.rows + number * ROW_COLUMNS
    queries = qkv + heads.key_of[head] * key_dim * states.tokens
    keys = queries + key_width * states.tokens
    values = qkv + ((2 * key_width + head * heads.value_dim) * states.tokens + head_column)
    matrices = states.slots + CONV_HISTORY * (2 * key_width + width)
    strips = matrices + column * key_dim
    scales = matrices + (width * key_dim + column // LANES)
    unsaved = scratch.floats + thread * scratch.size  # The strip lies here unless it is updated in place.

    if row[SOURCE] == NO_SLOT:
        state = unsaved
        scale = np.float32(1)
        for line in range(key_dim):
            store(state, line * LANES, splat(0.0))
    else:
        state = strips + row[SOURCE] * states.slot_size
        scale = scales[row[SOURCE] * states.slot_size]

    has_streamed = False
    recalled = _recall(state, keys + row[FIRST_TOKEN] * key_dim, key_dim)
    for token in range(row[FIRST_TOKEN], row[END_TOKEN]):
        prefetch(values, (token + TOKENS_AHEAD) * heads.value_dim)
        prefetch(y, (token + TOKENS_AHEAD) * width + column)
        target = states.targets[token]
        saved = strips + target * states.slot_size
        is_in_place = target != NO_SLOT and target == row[SOURCE]
        new = saved if is_in_place else unsaved
        beta = gates[2 * token * heads.value + head]
        scale *= gates[(2 * token + 1) * heads.value + head]
        error = fma(recalled, splat(-scale), load(values, token * heads.value_dim))
        if scale < SMALLEST_SCALE:
            for line in range(key_dim):
                store(new, line * LANES, load(state, line * LANES) * splat(scale))
            state = new
            scale = np.float32(1)
        delta = error * splat(beta / scale)
        q = queries + token * key_dim
        k = keys + token * key_dim
        if token + 1 < row[END_TOKEN]:  # Each call has a constant, so each compiles to a loop with no branch.
            output, recalled = _update(state, new, delta, q, k, key_dim, False)
        else:
            output, _ = _update(state, new, delta, q, k, key_dim, True)
        store(y, token * width + column, output * splat(scale))
        if target != NO_SLOT:
            scales[target * states.slot_size] = scale
        if target != NO_SLOT and not is_in_place:  # A usual store would first read what the slot had, for nothing.
            has_streamed = True
            for line in range(key_dim):
                store_past_cache(saved, line * LANES, load(new, line * LANES))
        state = new
    if has_streamed:
        fence()


@inlined
def _recall(state: Pointer, k: Pointer, key_dim: int) -> Vector:
    """The value that a strip has for a key. It must add in the order of `_update`, or chunking would change bits."""
    even = odd = splat(0.0)
    for line in range(0, key_dim, 2):
        even = fma(load(state, line * LANES), splat(k[line]), even)
        odd = fma(load(state, (line + 1) * LANES), splat(k[line + 1]), odd)
    return even + odd


@inlined
def _update(
    old: Pointer, new: Pointer, delta: Vector, q: Pointer, k: Pointer, key_dim: int, is_last: bool
) -> tuple[Vector, Vector]:
    """Store old + k * delta in `new`, which may be `old`. Returns its values for the query and for the next key.

    Each has a sum for the even lines and one for the odd, so that no addition has to wait for the one before it.
    """
    next_k = k if is_last else k + key_dim  # After a row's last token, the second result is not used.
    even_output = odd_output = even_recalled = odd_recalled = splat(0.0)
    for pair in range(key_dim // 2):
        line = 2 * pair
        if is_last:  # The thread's next task is likely to be the next strip.
            prefetch(old, (key_dim + line) * LANES)
            prefetch(old, (key_dim + line + 1) * LANES)
        even = fma(splat(k[line]), delta, load(old, line * LANES))
        store(new, line * LANES, even)
        even_output = fma(even, splat(q[line]), even_output)
        even_recalled = fma(even, splat(next_k[line]), even_recalled)
        odd = fma(splat(k[line + 1]), delta, load(old, (line + 1) * LANES))
        store(new, (line + 1) * LANES, odd)
        odd_output = fma(odd, splat(q[line + 1]), odd_output)
        odd_recalled = fma(odd, splat(next_k[line + 1]), odd_recalled)
    return even_output + odd_output, even_recalled + odd_recalled
