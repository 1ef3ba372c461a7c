"""The activation functions and the gates. Each is recorded and run as those in `pointwise.py` are."""

import numpy as np

from vsgl.kernels.cpu.jit import Pointer, inlined, operation
from vsgl.kernels.cpu.plan.recording import BY_ROW, Value, checked
from vsgl.kernels.cpu.vector.simd import LANES, Vector, fma, load_first, maximum, minimum, splat, store_first
from vsgl.kernels.cpu.vector.simd_math import erf_gelu, exp, silu, tanh_gelu
from vsgl.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT

SWIGLU, GEGLU, CLAMPED_SWIGLU = range(3)  # The kinds of gated linear unit.


def glu(x: Value, kind: int) -> Value:
    rows = len(x)
    width = x.shape[1] // 2
    y = x.recording.empty(rows, width)
    x.recording.add(_glu, rows, (checked(x, rows, 2 * width), y, width, kind), BY_ROW)
    return y


def gelu(x: Value, tanh: bool) -> Value:
    tokens, width = x.shape
    x.recording.add(_gelu, tokens, (checked(x, tokens, width), width, int(tanh)), BY_ROW)
    return x


def sigmoid_gate(x: Value, gate: Value) -> Value:
    tokens, width = x.shape
    gate_width = 1 if gate.shape[1] == 1 else width
    y = x.recording.empty(tokens, width)
    arguments = (checked(x, tokens, width), checked(gate, tokens, gate_width), y, width, gate_width)
    x.recording.add(_sigmoid_gate, tokens, arguments, BY_ROW)
    return y


def soft_cap(x: Value, cap: float) -> Value:
    tokens, width = x.shape
    x.recording.add(_soft_cap, tokens, (checked(x, tokens, width), width, np.array([cap])), BY_ROW)
    return x


@operation
def _glu(row: int, _thread: int, x: Pointer, y: Pointer, width: int, kind: int) -> None:
    for i in range(0, width, LANES):
        left = width - i
        gate = load_first(x, 2 * row * width + i, left)
        up = load_first(x, (2 * row + 1) * width + i, left)
        if kind == SWIGLU:
            gated = silu(gate) * up
        elif kind == GEGLU:
            gated = tanh_gelu(gate) * up
        else:
            gated = _clamped_swiglu(gate, up)
        store_first(y, row * width + i, gated, left)


@inlined
def _clamped_swiglu(gate: Vector, up: Vector) -> Vector:
    limit = splat(SWIGLU_LIMIT)
    gate = minimum(gate, limit)
    up = maximum(minimum(up, limit), splat(-SWIGLU_LIMIT))
    return gate / (splat(1.0) + exp(gate * splat(-SWIGLU_ALPHA))) * (up + splat(1.0))


@operation
def _gelu(token: int, _thread: int, x: Pointer, width: int, uses_tanh: int) -> None:
    end = (token + 1) * width
    for i in range(token * width, end, LANES):
        values = load_first(x, i, end - i)
        store_first(x, i, tanh_gelu(values) if uses_tanh else erf_gelu(values), end - i)


@operation
def _sigmoid_gate(token: int, _thread: int, x: Pointer, gates: Pointer, y: Pointer, width: int, columns: int) -> None:
    end = (token + 1) * width
    for i in range(token * width, end, LANES):
        gate = splat(gates[token]) if columns == 1 else load_first(gates, i, end - i)
        store_first(y, i, load_first(x, i, end - i) / (splat(1.0) + exp(splat(0.0) - gate)), end - i)


@operation
def _soft_cap(token: int, _thread: int, x: Pointer, width: int, cap: Pointer) -> None:
    """tanh(z) is 1 - 2 / (1 + e^2z). Zero times the input is added, so that an infinity still shows."""
    rate = splat(2 / cap[0])
    highest = splat(cap[0])
    end = (token + 1) * width
    for i in range(token * width, end, LANES):
        values = load_first(x, i, end - i)
        capped = highest - (highest + highest) / (splat(1.0) + exp(values * rate))
        store_first(x, i, fma(values, splat(0.0), capped), end - i)
