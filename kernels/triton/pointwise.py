"""RMSNorm, RoPE and SwiGLU, each fused into one launch.

A program handles one token, or for SwiGLU a block of one token's columns. It computes in fp32, whatever type is stored.
Triton's blocks have sizes that are powers of two, so masks cut off the excess.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from vsgl.kernels.interface import Heads

SWIGLU_BLOCK = 1024


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    width = x.shape[1]
    norm_kernel[(len(x),)](x, weight, y, eps, width, triton.next_power_of_2(width))
    return y


def norm_and_rope(qkv: Tensor, heads: Heads, rotation: Tensor, norms: Tensor | None, eps: float) -> Tensor:
    qkv = qkv.contiguous()
    half = heads.dim // 2
    # Without norms the kernel still takes a pointer in their place, but never reads it.
    weights = rotation if norms is None else norms
    rope_kernel[(len(qkv),)](
        qkv,
        rotation,
        weights,
        eps,
        NORMED=norms is not None,
        QUERY_HEADS=heads.query,
        KV_HEADS=heads.kv,
        HALF=half,
        BLOCK_HEADS=triton.next_power_of_2(heads.query + heads.kv),
        BLOCK_HALF=triton.next_power_of_2(half),
    )
    return qkv


def swiglu(x: Tensor) -> Tensor:
    width = x.shape[1] // 2
    y = x.new_empty(len(x), width)
    if y.numel():
        grid = (len(x), triton.cdiv(width, SWIGLU_BLOCK))
        swiglu_kernel[grid](x.contiguous(), y, width, SWIGLU_BLOCK)
    return y


@triton.jit
def norm_kernel(
    x: tl.tensor, weight: tl.tensor, y: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(values * values, 0) / WIDTH + eps)
    y_pointers = y + offsets
    normed = values * scale * tl.load(weight + columns, mask, 0.0)
    tl.store(y_pointers, normed.to(y.dtype.element_ty), mask)


@triton.jit
def rope_kernel(
    qkv: tl.tensor,
    rotation: tl.tensor,
    norms: tl.tensor,
    eps: float,
    NORMED: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Normalise and rotate a token's query and key heads in place. Element i of a head pairs with element i + HALF."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    mask = (heads < QUERY_HEADS + KV_HEADS) & (pairs < HALF)
    pointers = qkv + (token * (QUERY_HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + pairs
    low = tl.load(pointers, mask, 0.0).to(tl.float32)  # [heads, HALF]
    high = tl.load(pointers + HALF, mask, 0.0).to(tl.float32)
    if NORMED:
        scale = 1 / tl.sqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        weight = norms + tl.where(heads < QUERY_HEADS, 0, 2 * HALF) + pairs  # The queries' weight, or the keys'.
        low = low * scale * tl.load(weight, mask, 0.0)
        high = high * scale * tl.load(weight + HALF, mask, 0.0)
    angles = rotation + token * 2 * HALF + pairs
    cos = tl.load(angles, pairs < HALF, 0.0)
    sin = tl.load(angles + HALF, pairs < HALF, 0.0)
    tl.store(pointers, (low * cos - high * sin).to(qkv.dtype.element_ty), mask)
    tl.store(pointers + HALF, (high * cos + low * sin).to(qkv.dtype.element_ty), mask)


@triton.jit
def swiglu_kernel(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate_pointers = x + token * 2 * WIDTH + columns
    mask = columns < WIDTH
    gate = tl.load(gate_pointers, mask, 0.0).to(tl.float32)
    up = tl.load(gate_pointers + WIDTH, mask, 0.0).to(tl.float32)
    y_pointers = y + token * WIDTH + columns
    result = gate / (1 + tl.exp(-gate)) * up
    tl.store(y_pointers, result.to(y.dtype.element_ty), mask)
