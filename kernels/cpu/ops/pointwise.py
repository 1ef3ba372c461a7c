"""The small kernels between the matrix products: norms, RoPE, biases and factors.

Each has a Python function that checks its arguments and records it, and an operation that takes one token at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from vsgl.kernels.cpu.jit import Array, Pointer, inlined, operation
from vsgl.kernels.cpu.plan.recording import BY_KV_HEAD, BY_ROW, Value, checked
from vsgl.kernels.cpu.vector.simd import LANES, fma, load_first, reduce_sum, splat, store_first
from vsgl.kernels.cpu.vector.simd_math import silu
from vsgl.kernels.interface import Heads


class Norm(NamedTuple):
    weight: Pointer
    eps: Pointer  # An operation takes no floats, so this points to one.


class Rotation(NamedTuple):
    angles: Pointer  # [tokens, dim]: each token's cosines, and then its sines.
    dim: int


def norm(x: Value, weight: Value | Array, eps: float) -> Value:
    tokens, width = x.shape
    y = x.recording.empty(tokens, width)
    arguments = (checked(x, tokens, width), Norm(checked(weight, width), np.array([eps])), y, width)
    x.recording.add(_norm, tokens, arguments, BY_ROW)
    return y


def layer_norm(x: Value, weight: Value | Array, bias: Value | Array, eps: float) -> Value:
    tokens, width = x.shape
    y = x.recording.empty(tokens, width)
    scaling = Norm(checked(weight, width), np.array([eps]))
    x.recording.add(_layer_norm, tokens, (checked(x, tokens, width), scaling, checked(bias, width), y, width), BY_ROW)
    return y


def norm_and_rope(qkv: Value, heads: Heads, rotation: Value, norms: Value | Array | None, eps: float) -> Value:
    tokens = len(qkv)
    has_kv = qkv.shape[1] != heads.query_width
    checked(qkv, tokens, heads.qkv_width if has_kv else heads.query_width)
    rotary_dim = min(heads.dim, rotation.shape[1])
    checked(rotation, tokens, rotary_dim)
    weights = np.empty(0, np.float32) if norms is None else checked(norms, max(2, len(norms)), heads.dim)
    scaling = Norm(weights, np.array([eps]))
    arguments = (qkv, tokens, heads, int(has_kv), Rotation(rotation, rotary_dim), len(weights), scaling)
    qkv.recording.add(_norm_and_rope, heads.kv * tokens, arguments, BY_KV_HEAD)
    return qkv


def take_rows(x: Value, which: Value) -> Value:
    rows = len(which)
    width = x.shape[1]
    y = x.recording.empty(rows, width)
    arguments = (checked(x, len(x), width), checked(which, rows, dtype=np.int64), y, width)
    x.recording.add(_take_rows, rows, arguments, BY_ROW, reads_other_rows=True)
    return y


def add_bias(x: Value, bias: Value | Array) -> Value:
    tokens, width = x.shape
    x.recording.add(_add_bias, tokens, (checked(x, tokens, width), checked(bias, width), width), BY_ROW)
    return x


def multiply(x: Value, factors: Value | Array) -> Value:
    tokens, width = x.shape
    is_one = factors.shape == (1,)
    checked(factors, *(factors if is_one else x).shape)
    x.recording.add(_multiply, tokens, (checked(x, tokens, width), factors, width, int(is_one)), BY_ROW)
    return x


def gated_norm(x: Value, gate: Value, weight: Value | Array, eps: float) -> Value:
    tokens = len(x)
    dim = len(weight)
    width = x.shape[1] // dim * dim
    y = x.recording.empty(tokens, width)
    inputs = (checked(x, tokens, width), checked(gate, tokens, width), Norm(checked(weight, dim), np.array([eps])))
    x.recording.add(_gated_norm, tokens, (*inputs, y, width, dim), BY_ROW)
    return y


@inlined
def _rms_norm(x: Pointer, weight: Pointer, eps: float, y: Pointer, width: int) -> None:
    """Normalise one token or one head. y may be x."""
    squares = splat(0.0)
    for i in range(0, width, LANES):
        values = load_first(x, i, width - i)
        squares = fma(values, values, squares)
    scale = splat(1 / math.sqrt(reduce_sum(squares) / width + eps))
    for i in range(0, width, LANES):
        left = width - i
        store_first(y, i, load_first(x, i, left) * scale * load_first(weight, i, left), left)


@operation
def _norm(token: int, _thread: int, x: Pointer, norm: Norm, y: Pointer, width: int) -> None:
    _rms_norm(x + token * width, norm.weight, norm.eps[0], y + token * width, width)


@operation
def _layer_norm(token: int, _thread: int, x: Pointer, norm: Norm, bias: Pointer, y: Pointer, width: int) -> None:
    """LayerNorm is RMSNorm of a token less its mean, and then a bias."""
    source = x + token * width
    target = y + token * width
    sums = splat(0.0)
    for i in range(0, width, LANES):
        sums = sums + load_first(source, i, width - i)
    mean = splat(reduce_sum(sums) / width)
    for i in range(0, width, LANES):
        store_first(target, i, load_first(source, i, width - i) - mean, width - i)
    _rms_norm(target, norm.weight, norm.eps[0], target, width)
    for i in range(0, width, LANES):
        store_first(target, i, load_first(target, i, width - i) + load_first(bias, i, width - i), width - i)


@operation
def _norm_and_rope(
    task: int,
    _thread: int,
    qkv: Pointer,
    tokens: int,
    heads: Heads,
    has_kv: int,
    rotation: Rotation,
    norm_count: int,
    norms: Norm,
) -> None:
    """Normalise and rotate one key head and its group of query heads, in place."""
    kv_head, token = divmod(task, tokens)
    group = heads.query // heads.kv
    half = rotation.dim // 2
    own = qkv + token * (heads.query + 2 * heads.kv * has_kv) * heads.dim
    if has_kv and norm_count > 2:
        v = own + (heads.query + heads.kv + kv_head) * heads.dim
        _rms_norm(v, norms.weight + 2 * heads.dim, norms.eps[0], v, heads.dim)
    for member in range(group + has_kv):
        is_key = member == group
        x = own + (heads.query + kv_head if is_key else kv_head * group + member) * heads.dim
        if norm_count:
            weight = norms.weight + heads.dim if is_key else norms.weight
            _rms_norm(x, weight, norms.eps[0], x, heads.dim)
        for i in range(0, half, LANES):
            left = half - i
            cos = load_first(rotation.angles, token * rotation.dim + i, left)
            sin = load_first(rotation.angles, token * rotation.dim + half + i, left)
            low = load_first(x, i, left)
            high = load_first(x, half + i, left)
            store_first(x, i, low * cos - high * sin, left)
            store_first(x, half + i, high * cos + low * sin, left)


@operation
def _take_rows(row: int, _thread: int, x: Pointer, which: Pointer, y: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store_first(y, row * width + i, load_first(x, which[row] * width + i, width - i), width - i)


@operation
def _add_bias(token: int, _thread: int, x: Pointer, bias: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        left = width - i
        store_first(x, token * width + i, load_first(x, token * width + i, left) + load_first(bias, i, left), left)


@operation
def _multiply(token: int, _thread: int, x: Pointer, factors: Pointer, width: int, is_one: int) -> None:
    end = (token + 1) * width
    for i in range(token * width, end, LANES):
        factor = splat(factors[0]) if is_one else load_first(factors, i, end - i)
        store_first(x, i, load_first(x, i, end - i) * factor, end - i)


@operation
def _gated_norm(
    token: int, _thread: int, x: Pointer, gate: Pointer, norm: Norm, y: Pointer, width: int, dim: int
) -> None:
    end = (token + 1) * width
    for head in range(token * width, end, dim):
        _rms_norm(x + head, norm.weight, norm.eps[0], y + head, dim)
    for i in range(token * width, end, LANES):
        store_first(y, i, load_first(y, i, end - i) * silu(load_first(gate, i, end - i)), end - i)
