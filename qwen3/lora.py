"""LoRA: an adapter adds B A x to a linear layer's W x, where A has few outputs. Each token may have another adapter.

A pass has its rows in order of adapter, so both products are grouped GEMMs, as the experts' are. The tokens that have
no adapter come first, and get one of zeros, which changes none of their bits. A pass with no adapter skips it all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from vsgl.kernels.batch import Batch, Indices
from vsgl.kernels.interface import Matrices, Values


@dataclass(eq=False)
class AdapterChoice:
    """Which adapter each token of a pass has. All of a model's adapted layers share one."""

    digests: Sequence[str] = ()  # Rows name their adapters by these. They are in rising order, as the rows are.
    # While a pass with adapters runs, these are its number of tokens, and the two results of `count`.
    tokens: int = 0
    token_counts: Values | None = None
    output_counts: Values | None = None

    def count(self, batch: Batch) -> tuple[Indices | None, Indices | None]:
        """How many of the batch's tokens each adapter has, and how many of its outputs."""
        if not any(row.adapter for row in batch.rows):
            return None, None
        numbers = np.array([["", *self.digests].index(row.adapter) for row in batch.rows])
        assert (np.diff(numbers) >= 0).all()
        of_token = numbers.repeat(np.diff(batch.bounds))
        size = 1 + len(self.digests)
        return np.bincount(of_token, minlength=size), np.bincount(of_token[batch.outputs], minlength=size)

    @contextmanager
    def of(self, tokens: int, token_counts: Values | None, output_counts: Values | None) -> Iterator[None]:
        self.tokens = tokens
        self.token_counts = token_counts
        self.output_counts = output_counts
        try:
            yield
        finally:
            self.token_counts = self.output_counts = None

    def counts_for(self, x: Values) -> Values | None:
        """The last layers may keep only the outputs."""
        return self.token_counts if len(x) == self.tokens else self.output_counts


@dataclass(frozen=True, eq=False)
class Adapted:
    matrix: Callable[[Values], Values]
    lora_a: Matrices
    lora_b: Matrices
    choice: AdapterChoice

    def __call__(self, x: Values) -> Values:
        if (counts := self.choice.counts_for(x)) is None:
            return self.matrix(x)
        return self.matrix(x) + self.lora_b(self.lora_a(x, counts), counts)
