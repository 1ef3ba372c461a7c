"""Per-layer embeddings, which Gemma 4's small models have.

Each layer gets a short vector for each token, from a large table and from the token's usual embedding. The table holds
much of what the model knows, and costs no arithmetic. A layer multiplies the vector by a gate, and adds the result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from vsgl.kernels.batch import Indices
from vsgl.kernels.interface import Kernels, Matrix, Values


@dataclass(frozen=True)
class PerLayerEmbedding:
    kernels: Kernels
    table: Matrix  # [vocabulary, layers * width]
    projection: Matrix
    norm: Callable[[Values], Values]
    width: int

    def __call__(self, tokens: Indices, embeddings: Tensor) -> list[Values]:
        """For each layer, [tokens, width]."""
        projected = self.projection(embeddings) / math.sqrt(embeddings.shape[1])
        normed = self.norm(projected.view(-1, self.width))
        looked_up = self.table.rows(tokens).reshape(-1, self.width) * math.sqrt(self.width)
        both = ((normed + looked_up) / math.sqrt(2)).view(len(tokens), -1, self.width)
        return list(self.kernels.native(both.transpose(0, 1).contiguous()))


@dataclass(frozen=True)
class PerLayerInput:
    kernels: Kernels
    layer: int
    gate: Callable[[Values], Values]
    projection: Callable[[Values], Values]
    norm: Callable[[Values], Values]

    def __call__(self, x: Values, embedding: Values) -> Values:
        gate = self.kernels.gelu(self.gate(x), tanh=True)
        return self.norm(self.projection(self.kernels.multiply(gate, embedding)))
