"""Routing tokens to experts, and a grouped GEMM that runs all of a layer's experts in one launch.

The grid has programs for every expert, and each reads from the device which rows are its own. So the host never has to
wait to learn how the tokens were routed, and the launch can be captured in a CUDA graph.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import triton
import triton.language as tl
from vsgl.kernels.batch import Indices
from vsgl.kernels.routing import Routing

BLOCK_OUTPUTS = BLOCK_INPUTS = 64


class TensorRoutes:
    def __init__(self, logits: Tensor, routing: Routing) -> None:
        held = routing.held
        counters = routing.counters
        self.top_k = routing.top_k
        weights, experts = logits.float().softmax(-1).topk(self.top_k)  # Both are [tokens, top k].
        self.weights = weights / weights.sum(-1, keepdim=True) if routing.normalize else weights
        is_real = torch.arange(len(experts), device=experts.device) < len(experts) - counters.padding
        counters.load.index_add_(0, experts.flatten(), is_real[:, None].expand_as(experts).flatten().long())
        # Routes to other ranks' experts are sorted to the end, where the grouped GEMM gives zeros.
        local = torch.where(experts % held.step == held.start, experts // held.step, len(held)).flatten()
        self.order = local.argsort(stable=True)
        self.counts = local.new_zeros(len(held) + 1).index_add_(0, local, torch.ones_like(local))[:-1]

    def dispatch(self, x: Tensor) -> Tensor:
        return x[self.order // self.top_k]

    def combine(self, outputs: Tensor) -> Tensor:
        # Put the outputs back in the order of their tokens: [tokens, top k, hidden].
        by_token = torch.empty_like(outputs).index_copy_(0, self.order, outputs).unflatten(0, (-1, self.top_k))
        combined: Tensor = (by_token * self.weights[:, :, None]).sum(1)
        return combined.to(outputs.dtype)


@dataclass(frozen=True)
class GroupedMatrices:
    weights: Tensor  # [count, outputs, inputs]

    def __call__(self, x: Tensor, counts: Indices | Tensor) -> Tensor:
        """x may have more rows than the counts add up to. The extra rows give zeros."""
        count, outputs, inputs = self.weights.shape
        y = x.new_zeros(len(x), outputs)
        ends = torch.as_tensor(counts, device=x.device).cumsum(0)
        if y.numel() and self.weights.numel():
            block_rows = 16 if len(x) <= 16 * count else 64  # Short blocks waste less when experts have few rows.
            grid = (triton.cdiv(outputs, BLOCK_OUTPUTS), count)
            grouped_kernel[grid](
                x.contiguous(),
                self.weights,
                ends,
                y,
                OUTPUTS=outputs,
                INPUTS=inputs,
                BLOCK_ROWS=block_rows,
                BLOCK_OUTPUTS=BLOCK_OUTPUTS,
                BLOCK_INPUTS=BLOCK_INPUTS,
            )
        return y


@triton.jit
def grouped_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    y: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """A program computes one block of one expert's outputs, for all of that expert's rows."""
    expert = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    first_row = tl.load(ends + expert - 1, expert > 0, 0)
    end = tl.load(ends + expert)
    while first_row < end:
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        sums = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
        for start in range(0, INPUTS, BLOCK_INPUTS):
            k = start + tl.arange(0, BLOCK_INPUTS)
            x_pointers = x + rows * INPUTS + k[None, :]
            x_block = tl.load(x_pointers, (rows < end) & (k[None, :] < INPUTS), 0.0)  # [rows, inputs]
            w_pointers = weights + (expert * OUTPUTS + outputs) * INPUTS + k[:, None]
            w_block = tl.load(w_pointers, (outputs < OUTPUTS) & (k[:, None] < INPUTS), 0.0)  # [inputs, outputs]
            sums += tl.dot(x_block, w_block, input_precision="ieee")
        tl.store(y + rows * OUTPUTS + outputs, sums.to(y.dtype.element_ty), (rows < end) & (outputs < OUTPUTS))
        first_row += BLOCK_ROWS
