"""The `torch` backend's paged attention: gather a row's K and V from their slots, then call PyTorch's attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from vsgl.kernels.batch import Batch
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import Attend, Heads
from vsgl.protocol.messages import PAGE_SIZE

# Attention takes a long row in spans of at least this many tokens, since one call would need memory in proportion to
# the square of the row's length. From this size up, PyTorch's CPU kernel gives a token the same bits in any span.
SPAN_TOKENS = 768


@dataclass(frozen=True)
class TorchKVCache:
    pool: Tensor  # [layers, slots, K or V, kv heads, dim]
    heads: Heads
    host: HostPool | None  # The memory behind `pool`, on a CPU.
    window: int | None

    def release(self, pages: Sequence[int]) -> None:
        if self.host:  # Unless on a GPU, whose pool keeps its memory.
            self.host.release(pages)

    def view(self, page: int) -> Tensor:
        return self.pool[:, page * PAGE_SIZE : (page + 1) * PAGE_SIZE]

    def plan(self, batch: Batch) -> Attend:
        heads = self.heads
        device = self.pool.device
        new_slots = torch.from_numpy(batch.slots).to(device)
        attend_all = self._plan_queries(batch)
        attend_outputs = attend_all if batch.outputs_all else self._plan_queries(batch.of_outputs())

        def attend(layer: int, qkv: Tensor, outputs: Tensor | None = None, sinks: Tensor | None = None) -> Tensor:
            q, kv = qkv.unflatten(1, (-1, heads.dim)).tensor_split([heads.query], dim=1)
            if kv.numel():
                # A value that is too large for the cache becomes infinite.
                stored = kv.unflatten(1, (2, heads.kv)).to(self.pool.dtype, copy=True)
                # PyTorch's softmax may pass over a score that is not finite. Adding zero times K spoils V as well.
                stored[:, 1].add_(stored[:, 0], alpha=0)
                self.pool[layer, new_slots] = stored
                q = q if outputs is None else q[outputs]
            return (attend_all if outputs is None else attend_outputs)(layer, q, sinks)

        return attend

    def _plan_queries(self, batch: Batch) -> Callable[[int, Tensor, Tensor | None], Tensor]:
        """The result takes a layer, the batch's queries and any sinks, once their K and V are in the cache."""
        device = self.pool.device
        first_visible = batch.first_visible(self.window)
        # A token sees the positions from its first up to its end.
        firsts, ends = (torch.from_numpy(bound).to(device) for bound in (first_visible, batch.visible))
        rows = []
        for row, (start, end) in enumerate(pairwise(batch.bounds.tolist())):
            block_table = torch.from_numpy(batch.pages[batch.page_bounds[row] : batch.page_bounds[row + 1]])
            slots = block_table[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)  # [pages, PAGE_SIZE]
            seen = range(first_visible[start], batch.visible[end - 1])
            sees_all = batch.visible[start] == seen.stop and first_visible[end - 1] == seen.start  # As in decode.
            cuts = [start, *range(start + SPAN_TOKENS, end - SPAN_TOKENS + 1, SPAN_TOKENS), end]
            spans = [slice(first, last) for first, last in pairwise(cuts)]
            rows.append((slots.flatten()[seen.start : seen.stop].to(device), None if sees_all else seen, spans))

        def attend(layer: int, q: Tensor, sinks: Tensor | None) -> Tensor:
            # A query that is not finite must show too, so zero times this is added to each token's output.
            checks = q.sum((1, 2), dtype=torch.float32)
            outputs = []
            for slots, seen, spans in rows:
                cached = self.pool[layer, slots].to(q.dtype)  # [positions, K or V, kv heads, dim]
                is_spoilt = _clear_spoilt(cached) if seen else False
                for span in spans:
                    mask = None
                    if seen:
                        positions = torch.arange(seen.start, seen.stop, device=device)
                        mask = (firsts[span, None] <= positions) & (positions < ends[span, None])
                        checks[span].masked_fill_((mask & is_spoilt).any(1), torch.nan)
                    outputs.append(_attention(q[span], cached, mask, sinks))
            return torch.cat(outputs).add_(checks[:, None], alpha=0)

        return attend


def _clear_spoilt(kv: Tensor) -> Tensor:
    """Zero what is not finite, and say which positions had any.

    PyTorch's attention would carry such a value through its mask, to the tokens that do not see it.
    """
    is_sound = kv[:, 1].sum((1, 2), dtype=torch.float32).isfinite()  # A spoilt slot always shows in its V.
    kv.nan_to_num_(0, 0, 0)
    return ~is_sound


def _attention(q: Tensor, kv: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
    """Grouped-query attention: [tokens, query heads, dim] -> [tokens, query heads * dim].

    `kv` is [positions, K or V, kv heads, dim], and `mask` is [tokens, positions].
    """
    if sinks is not None:  # A sink is one more position, whose K and V are zeros and whose score comes from the mask.
        bias = q.new_zeros(q.shape[1], len(q), len(kv) + 1)
        bias[:, :, -1] = sinks[:, None]
        if mask is not None:
            bias[:, :, :-1].masked_fill_(~mask, -torch.inf)
        mask = bias[None]
        kv = torch.cat([kv, torch.zeros_like(kv[:1])])
    if mask is not None:
        # Of CUDA's fused kernels, only cuDNN's takes both a mask and grouped heads. So give each query head a copy.
        kv = kv.repeat_interleave(q.shape[1] // kv.shape[2], dim=2)
    k, v = kv.permute(1, 2, 0, 3)[:, None]  # Each is [1, heads, positions, dim].
    queries = q[None].transpose(1, 2)  # [1, query heads, tokens, dim]
    output = functional.scaled_dot_product_attention(queries, k, v, mask, enable_gqa=mask is None)
    return output[0].transpose(0, 1).flatten(1)
