"""Gated DeltaNet's recurrent state in plain PyTorch, for the `torch` and `triton` backends.

In place of K and V for every token, such a layer keeps one state of a fixed size for a whole request. The state has two
parts: the last inputs of a short convolution, and for each value head a matrix that maps keys to values. Each token
changes it, so the tokens of a row are taken one after another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from vsgl.kernels.batch import NO_SLOT, Batch
from vsgl.kernels.host_pool import HostPool
from vsgl.kernels.interface import CONV_HISTORY, L2_EPS, DeltaHeads


class TorchStatePool:
    def __init__(self, layers: int, slots: int, heads: DeltaHeads, device: torch.device) -> None:
        shape = (layers, slots, heads.state_floats)
        self.heads = heads
        self.host = HostPool(shape, torch.float32) if device.type == "cpu" else None
        self.pool = self.host.tensor if self.host else torch.empty(shape, dtype=torch.float32, device=device)

    def release(self, slots: Sequence[int]) -> None:
        if self.host:  # Unless on a GPU, whose pool keeps its memory.
            self.host.release(slots)

    def view(self, slot: int) -> Tensor:
        return self.pool[:, slot]

    def plan(self, batch: Batch) -> "TorchRecurrence":
        heads = self.heads
        sources, targets = batch.state_slots()
        histories, matrices = self.pool.tensor_split([CONV_HISTORY * heads.channels], dim=2)
        return TorchRecurrence(
            heads,
            histories.unflatten(2, (CONV_HISTORY, heads.channels)),
            matrices.unflatten(2, (heads.value, heads.key_dim, heads.value_dim)),
            batch.bounds.tolist(),
            sources.tolist(),
            targets.tolist(),
        )


@dataclass(frozen=True)
class TorchRecurrence:
    heads: DeltaHeads
    histories: Tensor  # [layers, slots, CONV_HISTORY, channels]
    matrices: Tensor  # [layers, slots, value heads, key dim, value dim]
    bounds: list[int]
    sources: list[int]  # For each row, the slot that it starts from.
    targets: list[int]  # For each token, the slot that gets the state after it.

    def convolve(self, layer: int, qkv: Tensor, weights: Tensor) -> Tensor:
        outputs = []
        for tokens, history in self._rows(self.histories[layer]):
            inputs = torch.cat([history, qkv[tokens.start : tokens.stop].float()])
            windows = inputs.unfold(0, len(weights), 1)  # [tokens, channels, taps]
            outputs.append((windows * weights.T).sum(-1))
            for done, token in enumerate(tokens, 1):
                self._save(self.histories[layer], token, inputs[done : done + CONV_HISTORY])
        heads = self.heads
        qk, v = functional.silu(torch.cat(outputs)).tensor_split([2 * heads.key * heads.key_dim], dim=1)
        qk = qk.unflatten(1, (2, heads.key, heads.key_dim))
        q, k = (qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)).flatten(2).unbind(1)
        return torch.cat([q * heads.key_dim**-0.5, k, v], dim=1)

    def delta_rule(self, layer: int, qkv: Tensor, ba: Tensor, decay: Tensor) -> Tensor:
        heads = self.heads
        qk, v = qkv.tensor_split([2 * heads.key * heads.key_dim], dim=1)
        q, k = qk.unflatten(1, (2, heads.key, heads.key_dim, 1))[:, :, list(heads.key_of)].unbind(1)
        v = v.unflatten(1, (heads.value, 1, heads.value_dim))
        b, a = ba.float().chunk(2, dim=1)
        beta = b.sigmoid()[..., None, None]
        alpha = torch.exp(decay[0] * functional.softplus(a + decay[1]))[..., None, None]

        outputs = []
        for tokens, state in self._rows(self.matrices[layer]):  # state: [value heads, key dim, value dim]
            for token in tokens:
                state = alpha[token] * state
                delta = beta[token] * (v[token] - k[token].mT @ state)
                state = state + k[token] * delta
                outputs.append((q[token].mT @ state).flatten())
                self._save(self.matrices[layer], token, state)
        return torch.stack(outputs)

    def _rows(self, slots: Tensor) -> Iterator[tuple[range, Tensor]]:
        """Each row's tokens, and the state that it starts from."""
        for (start, end), source in zip(pairwise(self.bounds), self.sources, strict=True):
            yield range(start, end), torch.zeros_like(slots[0]) if source == NO_SLOT else slots[source]

    def _save(self, slots: Tensor, token: int, state: Tensor) -> None:
        if self.targets[token] != NO_SLOT:
            slots[self.targets[token]] = state
