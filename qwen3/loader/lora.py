"""Placing adapters' matrices beside one rank's part of the linear layers that they adapt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vsgl.checkpoint.digests import digest
from vsgl.kernels.interface import Kernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.lora import Adapted, AdapterChoice
from vsgl.qwen3.model import Module
from vsgl.qwen3.weights import listed

Outputs = tuple[str, int, range]  # A linear layer's name, its number of outputs, and those that a rank holds.
RANK_STEP = 16  # Ranks are padded with zeros to a multiple of this, which the kernels take whole.


@dataclass(frozen=True)
class Adapter:
    """An adapter as the loader takes it, whatever its format."""

    name: str
    digest: str  # It differs between any two adapters that compute differently.
    # By the module's name in the spec, A of [rank, inputs] and B of [outputs, rank], whose product is what is added.
    # Their heads are in the order of the base checkpoint, and Gated DeltaNet's four input projections are apart.
    pairs: dict[str, tuple[Tensor, Tensor]]


def largest_ranks(adapters: Sequence[Adapter]) -> dict[str, int]:
    """By module, in the order of their names, the largest rank that any of the adapters has."""
    ranks = ((module, len(a)) for adapter in adapters for module, (a, _) in adapter.pairs.items())
    return dict(sorted(ranks))  # Of a module's ranks, the last one stays.


def served_together(adapters: Sequence[Adapter]) -> list[Adapter]:
    """The same adapters, with digests that also cover each module's largest rank.

    Those ranks decide the columns that an adapter gets, and so the order of its sums on a CPU that adds products in
    pairs. KV from a run with other ranks might then differ in its last bits, so it must have another key on disk.
    """
    ranks = largest_ranks(adapters)
    return [replace(adapter, digest=digest(adapter.digest, ranks)) for adapter in adapters]


class LoraLoader:
    def __init__(self, adapters: Sequence[Adapter], kernels: Kernels, dtype: torch.dtype) -> None:
        by_digest = {adapter.digest: adapter for adapter in adapters}
        self.choice = AdapterChoice(sorted(by_digest))
        self.adapters = [by_digest[digest] for digest in self.choice.digests]
        self.ranks = largest_ranks(self.adapters)
        self.kernels = kernels
        self.dtype = dtype
        self.placed: set[str] = set()

    def adapt(self, matrix: Module, parts: Sequence[Outputs], width: int, inputs: range) -> Module:
        """`matrix` has these outputs of some modules side by side, and these of their `width` inputs.

        The modules' As are stacked. Each module's rows of B have zeros in the other modules' columns.
        """
        for name, outputs, _ in parts:
            self._check_shapes(name, outputs, width)
        ranks = {name: self.ranks.get(name, 0) for name, _, _ in parts}
        if not any(ranks.values()):
            return matrix
        self.placed.update(ranks)
        count = 1 + len(self.adapters)
        total = math.ceil(sum(ranks.values()) / RANK_STEP) * RANK_STEP
        outputs = sum(len(rows) for _, _, rows in parts)
        all_a = torch.zeros(count, total, len(inputs), dtype=self.dtype)
        all_b = torch.zeros(count, outputs, total, dtype=self.dtype)
        for number, adapter in enumerate(self.adapters, 1):
            first_row = 0
            for name, _, rows in parts:
                if name in adapter.pairs:
                    a, b = adapter.pairs[name]
                    first = sum(list(ranks.values())[: list(ranks).index(name)])
                    own = slice(first, first + len(a))
                    all_a[number, own] = a[:, inputs.start : inputs.stop]
                    all_b[number, first_row : first_row + len(rows), own] = b[rows.start : rows.stop]
                first_row += len(rows)
        lora_a = self.kernels.matrices(all_a, (count, total, len(inputs)))
        lora_b = self.kernels.matrices(all_b, (count, outputs, total))
        return Adapted(matrix, lora_a, lora_b, self.choice)

    def check_all_placed(self) -> None:
        for adapter in self.adapters:
            if unplaced := sorted(adapter.pairs.keys() - self.placed):
                raise ModelLoadError(
                    f"the adapter {adapter.name} changes {listed(unplaced)}, but vsgl adapts only the linear layers of "
                    "this model's attention, Gated DeltaNet and dense MLPs; merge it into the model, and serve that"
                )

    def _check_shapes(self, name: str, outputs: int, inputs: int) -> None:
        for adapter in self.adapters:
            if name in adapter.pairs:
                a, b = adapter.pairs[name]
                if (a.shape[1:], b.shape) != ((inputs,), (outputs, len(a))):
                    raise ModelLoadError(
                        f"the adapter {adapter.name} was made for another model: for {name}, which is "
                        f"{[outputs, inputs]}, its A is {list(a.shape)} and its B is {list(b.shape)}"
                    )
