"""What follows pooling: sentence-transformers' dense layers, or the head of an encoder that reranks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vsgl.kernels.interface import Kernels, Matrix


@dataclass(frozen=True)
class Dense:
    kernels: Kernels
    matrix: Matrix
    bias: Tensor
    activation: torch.nn.Module

    def __call__(self, vector: Tensor) -> Tensor:
        """It takes one vector at a time, since torch's functions may round by a number's place in a longer tensor."""
        product = self.matrix(self.kernels.native(vector[None].to(self.kernels.dtype)))[0]
        result: Tensor = self.activation(product.float().cpu() + self.bias)
        return result
