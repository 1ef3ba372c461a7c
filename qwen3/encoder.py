"""The transformer encoder, and BERT, which is little else. `vision.py` makes a vision tower of the same layers.

An encoder's tokens attend to all the tokens of their input, so nothing of one input serves another, and no K or V is
needed after its own layer. All the layers therefore take turns with one layer's worth of paged KV.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import Batch, Indices, Layers
from vsgl.kernels.interface import Attend, AttentionSpec, Heads, Kernels, KVCache, Values
from vsgl.qwen3.model import Module
from vsgl.qwen3.rope import RotaryEmbedding

NARROWEST_INTEGER_HEAD = 64  # Rounding a narrower head to integers takes longer than their products save.
Table = Callable[[Indices], Tensor]  # It looks up some rows of an embedding.


@dataclass(frozen=True, eq=False)
class Linear:
    kernels: Kernels
    matrix: Module
    bias: Values

    def __call__(self, x: Values) -> Values:
        return self.kernels.add_bias(self.matrix(x), self.bias)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    kernels: Kernels
    weight: Values
    bias: Values
    eps: float

    def __call__(self, x: Values) -> Values:
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)


@dataclass(frozen=True, eq=False)
class FeedForward:
    up_proj: Module
    activation: Module
    down_proj: Module

    def __call__(self, x: Values) -> Values:
        return self.down_proj(self.activation(self.up_proj(x)))


@dataclass(frozen=True, eq=False)
class EncoderLayer:
    """A layer has two halves, so that the second can be run for only some of the tokens."""

    kernels: Kernels
    heads: Heads
    norm_first: bool
    attention_norm: LayerNorm
    qkv_proj: Module
    o_proj: Module
    mlp_norm: LayerNorm
    mlp: FeedForward

    def project(self, x: Values, rotation: Values | None) -> Values:  # x: [tokens, hidden]
        qkv = self.qkv_proj(self.attention_norm(x) if self.norm_first else x)  # [tokens, 3 * heads * head dim]
        return qkv if rotation is None else self.kernels.norm_and_rope(qkv, self.heads, rotation, None, 0)

    def finish(self, x: Values, qkv: Values, attend: Attend, outputs: Values | None = None) -> Values:
        """The layer's result for the tokens at these indices, or for all."""
        kept = x if outputs is None else self.kernels.take_rows(x, outputs)
        x = kept + self.o_proj(attend(0, qkv, outputs))
        if self.norm_first:
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x)
        return self.mlp_norm(x + self.mlp(x))


def attention_spec(kernels: Kernels, heads: Heads) -> AttentionSpec:
    """One layer's K and V take so little memory that rounding them to int8 would gain nothing."""
    kv_dtype = kernels.precision.kv
    if not kv_dtype.is_floating_point:
        kv_dtype = torch.int16 if heads.dim >= NARROWEST_INTEGER_HEAD else torch.float32
    return AttentionSpec(1, heads, kv_dtype)


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """BERT. A token's input is the sum of the embeddings of its word, its type and its position."""

    kernels: Kernels
    words: Table
    token_types: Table
    positions: Table | None  # A model has either this or RoPE.
    rope: RotaryEmbedding | None
    norm: LayerNorm
    layers: list[EncoderLayer]

    @property
    def attention_spec(self) -> AttentionSpec:
        return attention_spec(self.kernels, self.layers[0].heads)

    @torch.inference_mode()
    @np.errstate(all="ignore")
    def forward(self, batch: Batch, types: Indices, cache: KVCache, residual: Tensor | None = None) -> Tensor:
        """This is `Decoder.forward`, for rows that are whole inputs."""
        kernels = self.kernels
        x = kernels.native(self._embed(batch, types) if residual is None else residual)
        rotation = kernels.native(self.rope(batch.positions)) if self.rope else None
        outputs = None if batch.outputs_all else kernels.native(torch.from_numpy(batch.outputs))
        return kernels.run(self._run_layers, x, rotation, cache.plan(batch), outputs, batch.layers)

    def _embed(self, batch: Batch, types: Indices) -> Tensor:
        x = self.words(batch.tokens).float().cpu() + self.token_types(types)
        if self.positions:
            x += self.positions(batch.positions)
        return x.to(self.kernels.dtype)

    def _run_layers(
        self, x: Values, rotation: Values | None, attend: Attend, outputs: Values | None, layers: Layers
    ) -> Values:
        if not layers.first:
            x = self.norm(x)
        for layer in self.layers[layers.first : layers.end]:
            x = layer.finish(x, layer.project(x, rotation), attend, outputs if layer is self.layers[-1] else None)
        return x
