"""The Qwen3 decoder. Without its QK-norm it is Llama, and with a mixture of experts for the MLP it is Qwen3-MoE.

A step's rows are packed into one flat list of tokens, so there is no batch axis and no padding. The model calls the
`Kernels` interface and knows no backend. Nor does it know about ranks: the loader hands it layers that are split.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Attend, Heads, Kernels, KVCache, Matrix, Values
from vsgl.qwen3.device_moe import DeviceExpertCounters
from vsgl.qwen3.moe import ExpertCounters
from vsgl.qwen3.rope import RotaryEmbedding

Module = Callable[[Values], Values]


@dataclass(frozen=True)
class RMSNorm:
    kernels: Kernels
    weight: Values
    eps: float

    def __call__(self, x: Values) -> Values:
        return self.kernels.norm(x, self.weight, self.eps)


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    layer: int
    heads: Heads
    qkv_proj: Matrix
    qk_norms: Values | None  # [2, head dim]
    eps: float
    o_proj: Module

    def __call__(self, x: Values, rotation: Values, attend: Attend) -> Values:
        qkv = self.qkv_proj(x)  # [tokens, (query heads + 2 * kv heads) * head dim]
        qkv = self.kernels.norm_and_rope(qkv, self.heads, rotation, self.qk_norms, self.eps)  # V stays as it is.
        # Paged attention stores K and V in their slots, then attends over each request's pages.
        x = attend(self.layer, qkv)  # [tokens, query heads * head dim]
        return self.o_proj(x)


@dataclass(frozen=True)
class MLP:
    kernels: Kernels
    gate_up_proj: Matrix
    down_proj: Module

    def __call__(self, x: Values) -> Values:
        return self.down_proj(self.kernels.swiglu(self.gate_up_proj(x)))


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: Module

    def __call__(self, x: Values, rotation: Values, attend: Attend) -> Values:  # x: [tokens, hidden]
        x = x + self.attention(self.attention_norm(x), rotation, attend)
        return x + self.mlp(self.mlp_norm(x))


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    heads: Heads
    rope: RotaryEmbedding
    embedding: Matrix
    layers: list[DecoderLayer]
    norm: RMSNorm
    lm_head: Matrix
    expert_counters: ExpertCounters | DeviceExpertCounters  # The sparse layers count their routes in this.

    @torch.inference_mode()
    @np.errstate(all="ignore")  # A NaN needs no warning here. It reaches the logits, and fails its own request there.
    def forward(self, batch: Batch, cache: KVCache) -> Tensor:
        """The final hidden state of every token: [tokens, hidden]."""
        x, rotation = self.embed(batch)
        return self.kernels.run(self.run_layers, x, rotation, cache.plan(batch))

    def embed(self, batch: Batch) -> tuple[Values, Values]:
        """The tokens' embeddings, and the cosines and sines by which RoPE turns them."""
        native = self.kernels.native
        return native(self.embedding.rows(batch.tokens)), native(self.rope(batch.positions))

    def run_layers(self, x: Values, rotation: Values, attend: Attend) -> Values:
        for layer in self.layers:
            x = layer(x, rotation, attend)
        return self.norm(x)

    def logits(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]

        This is separate from `forward`, since few tokens need logits, and the LM head holds a quarter of a small
        model's weights.
        """
        logits: Tensor = self.lm_head(x)
        return logits

    def new_cache(self, pages: int) -> KVCache:
        return self.kernels.kv_cache(len(self.layers), pages, self.heads)
