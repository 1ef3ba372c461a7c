"""Paged attention with an online softmax, in the manner of FlashAttention.

A Triton program takes one KV head for a span of one request's tokens. Its rows are the queries that share that KV head.
It goes through the request's K and V a block of positions at a time, and keeps for each row the largest score and the
sums so far, so the scores never go to memory. One kernel serves decode, prefill chunks and denoising passes, which
differ only in how many positions each token sees.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

import triton
import triton.language as tl
from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Attend, AttentionSpec
from vsgl.protocol.messages import PAGE_SIZE

MIN_DOT_SIZE = 16  # `tl.dot` needs each side of its operands to be at least this long.
PREFILL_ROWS = 64  # The rows of a program, unless every request has only one token in the step.
BLOCK_SLOTS = 64  # The positions that a program reads at a time, from a 16-bit cache.


class PagedCache:
    def __init__(self, spec: AttentionSpec, pages: int, device: torch.device) -> None:
        self.heads = spec.heads
        self.pages = pages
        shape = (spec.layers, pages * PAGE_SIZE, 2, spec.heads.kv, spec.heads.dim)  # The axis of 2 is K or V.
        self.pool = torch.empty(shape, dtype=spec.kv_dtype, device=device)

    def release(self, pages: Sequence[int]) -> None:
        """A pool on a GPU keeps its memory."""

    def view(self, page: int) -> Tensor:
        return self.pool[:, page * PAGE_SIZE : (page + 1) * PAGE_SIZE]

    def plan(self, batch: Batch, fixed: Tensor | None = None) -> Attend:
        """Send the step's indices to the device in one copy.

        A CUDA graph reads them from the address that it was captured with, so its owner passes that buffer as `fixed`.
        """
        batch.check_pages(self.pages)
        kv_width = 2 * self.heads.kv * self.heads.dim
        block_width = triton.next_power_of_2(kv_width)
        largest = torch.finfo(self.pool.dtype).max
        slots, attend_all = self._plan_queries(batch, fixed)
        attend_outputs = attend_all if batch.outputs_all else self._plan_queries(batch.of_outputs())[1]

        def attend(layer: int, qkv: Tensor, outputs: Tensor | None = None, sinks: Tensor | None = None) -> Tensor:
            assert sinks is None
            qkv = qkv.contiguous()
            pool = self.pool[layer]
            store_kernel[(len(qkv),)](qkv, pool, slots, largest, qkv.shape[1], kv_width, block_width)
            return attend_all(qkv, pool) if outputs is None else attend_outputs(qkv[outputs], pool)

        return attend

    def _plan_queries(
        self, batch: Batch, fixed: Tensor | None = None
    ) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """The batch's indices on the device, which start with its slots, and its attention over one layer's pool."""
        heads = self.heads
        tokens = len(batch.tokens)
        group = heads.group
        decoding = tokens == len(batch.bounds) - 1
        block_rows = max(triton.next_power_of_2(group), MIN_DOT_SIZE if decoding else PREFILL_ROWS)
        sizes = {
            "QUERY_HEADS": heads.query,
            "KV_HEADS": heads.kv,
            "DIM": heads.dim,
            "BLOCK_DIM": max(MIN_DOT_SIZE, triton.next_power_of_2(heads.dim)),
            "BLOCK_ROWS": block_rows,
            "BLOCK_SLOTS": BLOCK_SLOTS * 2 // self.pool.itemsize,  # Half as many in fp32, to fit in shared memory.
            "PAGE": PAGE_SIZE,
        }
        scale = 1 / math.sqrt(heads.dim)

        spans = batch.spans(block_rows // group)
        # The kernels rely on this order: the slot mapping, the visible lengths, the spans, then the block tables.
        indices = torch.from_numpy(np.concatenate([batch.slots, batch.visible, spans.ravel(), batch.pages]))
        metadata = indices.to(self.pool.device) if fixed is None else fixed[: len(indices)].copy_(indices)

        def attend(qkv: Tensor, pool: Tensor) -> Tensor:
            y = qkv.new_empty(tokens, heads.query * heads.dim)
            attend_kernel[(len(spans), heads.kv)](qkv, pool, metadata, y, tokens, len(spans), scale, **sizes)
            return y

        return metadata, attend


@triton.jit
def store_kernel(
    qkv: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    largest: float,
    QKV_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program copies one token's K and V, which end its QKV, to its slot.

    If one is NaN or beyond ±`largest`, the slot is spoilt (see `KVCache`). K is then stored as NaN, and V as zeros,
    since a token multiplies the V of the slots that it does not see by zero.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    source = qkv + (token + 1) * QKV_WIDTH - KV_WIDTH + columns
    mask = columns < KV_WIDTH
    kv = tl.load(source, mask, 0.0).to(tl.float32)
    fits = tl.min((tl.abs(kv) <= largest).to(tl.int32), 0) == 1
    kv = tl.where(fits, kv, tl.where(columns < KV_WIDTH // 2, float("nan"), 0.0))
    slot = tl.load(slots + token)
    tl.store(pool + slot * KV_WIDTH + columns, kv.to(pool.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["token_count", "span_count"])
def attend_kernel(
    qkv: tl.tensor,
    pool: tl.tensor,
    metadata: tl.tensor,
    y: tl.tensor,
    token_count: int,
    span_count: int,
    scale: float,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    spans = metadata + 2 * token_count
    span = spans + 3 * tl.program_id(0)
    kv_head = tl.program_id(1)
    group = QUERY_HEADS // KV_HEADS
    first_token = tl.load(span)
    span_tokens = tl.load(span + 1)
    block_table = spans + 3 * span_count + tl.load(span + 2)

    # A row is one query head of one token. Blocks have sizes that are powers of two, so masks cut off the excess.
    rows = tl.arange(0, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    tokens = first_token + rows // group
    heads = kv_head * group + rows % group
    row_mask = rows // group < span_tokens
    q_mask = row_mask[:, None] & (dims < DIM)
    q_pointers = qkv + (tokens * (QUERY_HEADS + 2 * KV_HEADS) + heads)[:, None] * DIM + dims
    q = tl.load(q_pointers, q_mask, 0.0)  # [rows, dim]
    visible = tl.load(metadata + token_count + tokens, row_mask, 1)
    end = tl.max(visible, 0).to(tl.int32)

    peak = tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)
    denominator = tl.zeros((BLOCK_ROWS,), tl.float32)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    for start in range(0, end, BLOCK_SLOTS):
        positions = start + tl.arange(0, BLOCK_SLOTS)
        pages = tl.load(block_table + positions // PAGE, positions < end, 0)
        slots = pages * PAGE + positions % PAGE
        k_pointers = pool + (slots[:, None] * 2 * KV_HEADS + kv_head) * DIM + dims
        # Slots from `end` on may hold anything, and a NaN there would survive being multiplied by zero.
        kv_mask = (positions[:, None] < end) & (dims < DIM)
        k = tl.load(k_pointers, kv_mask, 0.0).to(q.dtype)  # [positions, dim]
        v = tl.load(k_pointers + KV_HEADS * DIM, kv_mask, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale  # [rows, positions]
        scores = tl.where(positions[None, :] < visible[:, None], scores, float("-inf"))

        # The online softmax: when a row's largest score rises, rescale all that was summed under the old one.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        numerators = tl.exp(scores - new_peak[:, None])
        rescale = tl.exp(peak - new_peak)
        peak = new_peak
        denominator = denominator * rescale + tl.sum(numerators, 1)
        sums = sums * rescale[:, None] + tl.dot(numerators.to(q.dtype), v, input_precision="ieee")
    result = (sums / denominator[:, None]).to(y.dtype.element_ty)
    tl.store(y + (tokens * QUERY_HEADS + heads)[:, None] * DIM + dims, result, q_mask)
