"""One rank's part of the kinds of weight that all layers are made of: linear layers and norms."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vsgl.checkpoint.spec import ModelSpec
from vsgl.kernels.interface import Kernels
from vsgl.kernels.quantized_weight import Part
from vsgl.qwen3.loader.lora import LoraLoader, Outputs
from vsgl.qwen3.model import Module, RMSNorm, Sequential
from vsgl.qwen3.sharding import ProcessGroup, RowParallel
from vsgl.qwen3.weights import Weights


@dataclass(frozen=True)
class Shards:
    """Each method that takes a name takes that of a module, such as `model.layers.0.mlp.up_proj`."""

    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    group: ProcessGroup
    lora: LoraLoader

    def outputs(self, name: str, width: int, shard: range) -> Part:
        """Some outputs of a [width, hidden] weight: this rank's part of a column-parallel layer."""
        hidden = self.spec.hidden_size
        return self.weights.matrix(f"{name}.weight", [width, hidden], shard, range(hidden))

    def inputs(self, name: str, width: int, shard: range) -> Part:
        """Some inputs of a [hidden, width] weight: this rank's part of a row-parallel layer."""
        hidden = self.spec.hidden_size
        return self.weights.matrix(f"{name}.weight", [hidden, width], range(hidden), shard)

    def column_parallel(self, *parts: Outputs) -> Module:
        """Some outputs of each of these linear layers, as one."""
        return self.adapted(self.kernels.matrix(tuple(self.outputs(*part) for part in parts)), *parts)

    def adapted(self, matrix: Module, *parts: Outputs) -> Module:
        """A matrix that is made of these outputs, with what any adapters add to them."""
        hidden = self.spec.hidden_size
        return self.lora.adapt(matrix, parts, hidden, range(hidden))

    def row_parallel(self, name: str, width: int, shard: range) -> Module:
        own = self.to_hidden(name, width, shard)
        return RowParallel(own, self.group) if self.group.size > 1 else own

    def to_hidden(self, name: str, width: int, shard: range) -> Module:
        """A matrix that is made of these inputs, with what any adapters add to it."""
        hidden = self.spec.hidden_size
        matrix = self.kernels.matrix(self.inputs(name, width, shard))
        return self.lora.adapt(matrix, [(name, hidden, range(hidden))], width, shard)

    def with_bias(self, linear: Module, name: str, size: int) -> Module:
        bias = self.weights.read(f"{name}.bias", [size]).to(torch.float32, copy=True)
        return Sequential((linear, partial(self.kernels.add_bias, bias=self.kernels.native(bias))))

    def norm(self, name: str, size: int | None = None) -> RMSNorm:
        weight = self.kernels.native(self.norm_weight(name, size or self.spec.hidden_size))
        return RMSNorm(self.kernels, weight, self.spec.rms_norm_eps)

    def norm_weight(self, name: str, size: int) -> Tensor:
        """What the norm multiplies by."""
        return self.vector(name, size) + self.weights.norm_offset

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.read(f"{name}.weight", [size]).to(torch.float32, copy=True)


def rows_of(heads: range, dim: int, offset: int = 0) -> range:
    """The rows that these heads have in a weight whose first head starts at `offset`."""
    return range(offset + heads.start * dim, offset + heads.stop * dim)
