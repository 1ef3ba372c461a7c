"""The Qwen3 decoder. Without its QK-norm it is Llama, and with a mixture of experts for the MLP it is Qwen3-MoE.

Qwen3.5 is a hybrid: three of every four layers have Gated DeltaNet in place of attention. Either is a layer's mixer,
the one part in which a token meets the others.

A step's rows are packed into one flat list of tokens, so there is no batch axis and no padding. The model calls the
`Kernels` interface and knows no backend. Nor does it know about ranks: the loader hands it layers that are split.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vsgl.kernels.batch import ALL_LAYERS, Batch, Indices, Layers
from vsgl.kernels.interface import (
    Attend,
    AttentionSpec,
    DeltaHeads,
    Heads,
    Kernels,
    KVCache,
    Matrix,
    Recurrence,
    StatePool,
    Values,
)
from vsgl.kernels.routing import ExpertCounters
from vsgl.qwen3.lora import AdapterChoice
from vsgl.qwen3.rope import RotaryEmbedding

Module = Callable[[Values], Values]


@dataclass(frozen=True)
class Context:
    """How a step's tokens reach the earlier tokens of their requests, and which of them a layer passes on."""

    rotation: Values  # The cosines and sines by which RoPE turns them.
    attend: Attend
    recurrence: Recurrence | None
    # Later tokens need only a token's K and V, or the state after it. So once the last layer has stored those, it
    # keeps only the tokens whose final hidden states are wanted. Every other layer keeps all.
    keep: Module = lambda x: x


@dataclass(frozen=True)
class ImageInputs:
    """What images change in a batch's input."""

    positions: Indices  # In M-RoPE they are [tokens, 3], and an image shifts those of the text after it.
    embeddings: list[tuple[int, Tensor]]  # Each replaces the placeholders from this index of the batch's tokens on.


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
    layer: int  # Its number among the layers that have attention.
    heads: Heads
    qkv_proj: Module
    qkv_bias: Values | None
    qk_norms: Values | None  # [2, head dim]
    eps: float
    gate_proj: Module | None
    o_proj: Module

    def project(self, x: Values, rotation: Values) -> Values:
        qkv = self.qkv_proj(x)  # [tokens, (query heads + 2 * kv heads) * head dim]
        if self.qkv_bias is not None:
            qkv = self.kernels.add_bias(qkv, self.qkv_bias)
        return self.kernels.norm_and_rope(qkv, self.heads, rotation, self.qk_norms, self.eps)  # All but V.

    def __call__(self, x: Values, context: Context) -> Values:
        # Paged attention stores K and V in their slots, then attends over each request's pages.
        y = context.attend(self.layer, self.project(x, context.rotation))  # [kept tokens, query heads * head dim]
        if self.gate_proj:
            y = self.kernels.sigmoid_gate(y, self.gate_proj(context.keep(x)))
        return self.o_proj(y)


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention. A head keeps one matrix from keys to values, which fades, and which each token corrects."""

    kernels: Kernels
    layer: int  # Its number among the recurrent layers.
    heads: DeltaHeads
    qkv_proj: Module
    conv: Values  # [taps, channels]
    ba_proj: Module  # For each value head, b sets how much a token writes, and a how much of the state fades.
    decay: Values  # [2, value heads]
    z_proj: Module
    norm: Values  # [value dim]
    eps: float
    out_proj: Module

    def __call__(self, x: Values, context: Context) -> Values:
        assert context.recurrence
        qkv = context.recurrence.convolve(self.layer, self.qkv_proj(x), self.conv)  # [tokens, channels]
        y = context.keep(context.recurrence.delta_rule(self.layer, qkv, self.ba_proj(x), self.decay))
        return self.out_proj(self.kernels.gated_norm(y, self.z_proj(context.keep(x)), self.norm, self.eps))


@dataclass(frozen=True)
class MLP:
    kernels: Kernels
    gate_up_proj: Module
    down_proj: Module

    def __call__(self, x: Values) -> Values:
        return self.down_proj(self.kernels.swiglu(self.gate_up_proj(x)))


@dataclass(frozen=True)
class WithSharedExpert:
    """A mixture of experts, and beside it one MLP that every token goes through."""

    kernels: Kernels
    experts: Module
    shared_expert: MLP
    gate: Module  # It has one output.

    def __call__(self, x: Values) -> Values:
        return self.experts(x) + self.kernels.sigmoid_gate(self.shared_expert(x), self.gate(x))


@dataclass(frozen=True)
class DecoderLayer:
    mixer_norm: RMSNorm
    mixer: Attention | GatedDeltaNet
    mlp_norm: RMSNorm
    mlp: Module

    def __call__(self, x: Values, context: Context) -> Values:  # x: [tokens, hidden]
        x = context.keep(x) + self.mixer(self.mixer_norm(x), context)
        return x + self.mlp(self.mlp_norm(x))


@dataclass(frozen=True)
class MtpHead:
    """The head for multi-token prediction. From a token's final hidden state and the next token, it guesses the third.

    It is one more layer, whose K and V are the last in the KV cache. `worker_proc/mtp.py` makes drafts with it.
    """

    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    embedding_proj: Matrix  # These are the two halves of one matrix, which takes the two inputs side by side.
    hidden_proj: Matrix
    layer: DecoderLayer
    norm: RMSNorm
    short_head: Matrix | None  # The LM head's first rows, with few bits. A large vocabulary has one.

    def __call__(self, embedding: Values, hidden: Values, rotation: Values, attend: Attend) -> Values:
        return self.norm(self.layer(self._join(embedding, hidden), Context(rotation, attend, None)))

    def store(self, embedding: Values, hidden: Values, rotation: Values, attend: Attend, outputs: Values) -> Values:
        """Do only as much as stores the tokens' K and V."""
        attention = self.layer.mixer
        assert isinstance(attention, Attention)
        x = self.layer.mixer_norm(self._join(embedding, hidden))
        return attend(attention.layer, attention.project(x, rotation), outputs)

    def _join(self, embedding: Values, hidden: Values) -> Values:
        return self.embedding_proj(self.embedding_norm(embedding)) + self.hidden_proj(self.hidden_norm(hidden))


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    heads: Heads
    rope: RotaryEmbedding
    embedding: Matrix
    layers: list[DecoderLayer]
    norm: RMSNorm
    lm_head: Matrix
    expert_counters: ExpertCounters  # The sparse layers count their routes in this.
    adapters: AdapterChoice  # The linear layers that have LoRA read this.
    mtp: MtpHead | None = None

    @torch.inference_mode()
    @np.errstate(all="ignore")  # A NaN needs no warning here. It reaches the logits, and fails its own request there.
    def forward(
        self,
        batch: Batch,
        cache: KVCache,
        states: StatePool | None = None,
        residual: Tensor | None = None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        """The final hidden states of the batch's output tokens: [outputs, hidden].

        A batch that pauses before some layer gives its residual stream there, and goes on from that in a later call.
        """
        x, rotation = self.embed(batch, residual, images)
        attend = cache.plan(batch)
        recurrence = states and states.plan(batch)
        outputs = None if batch.outputs_all else self.kernels.native(torch.from_numpy(batch.outputs))
        counts = self.adapters.count(batch)
        return self.kernels.run(self._run_adapted, x, rotation, attend, recurrence, outputs, batch.layers, *counts)

    def embed(
        self, batch: Batch, residual: Tensor | None = None, images: ImageInputs | None = None
    ) -> tuple[Values, Values]:
        """The input to the batch's first layer, and the cosines and sines by which RoPE turns its tokens."""
        x = self.embedding.rows(batch.tokens) if residual is None else residual
        for first, embeddings in images.embeddings if images else ():
            x[first : first + len(embeddings)] = embeddings
        return self.kernels.native(x), self.kernels.native(self.rope((images or batch).positions))

    def run_layers(
        self,
        x: Values,
        rotation: Values,
        attend: Attend,
        recurrence: Recurrence | None = None,
        outputs: Values | None = None,
        layers: Layers = ALL_LAYERS,
    ) -> Values:
        context = Context(rotation, attend, recurrence)
        for layer in self.layers[layers.first : layers.end or -1]:
            x = layer(x, context)
        if layers.end:
            return x
        if outputs is not None:
            keep = partial(self.kernels.take_rows, which=outputs)
            context = Context(rotation, partial(attend, outputs=outputs), recurrence, keep)
        return self.norm(self.layers[-1](x, context))

    def _run_adapted(
        self,
        x: Values,
        rotation: Values,
        attend: Attend,
        recurrence: Recurrence | None,
        outputs: Values | None,
        layers: Layers,
        token_counts: Values | None,
        output_counts: Values | None,
    ) -> Values:
        """The counts have to be arguments, so that a backend that records the layers can replay them with others."""
        with self.adapters.of({len(x if outputs is None else outputs): output_counts, len(x): token_counts}):
            return self.run_layers(x, rotation, attend, recurrence, outputs, layers)

    def logits(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]

        This is separate from `forward`, since few tokens need logits, and the LM head holds a quarter of a small
        model's weights.
        """
        logits: Tensor = self.lm_head(x)
        return logits

    @property
    def recurrent_mixers(self) -> list[GatedDeltaNet]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, GatedDeltaNet)]

    @property
    def attention_spec(self) -> AttentionSpec:
        layers = sum(isinstance(layer.mixer, Attention) for layer in self.layers) + bool(self.mtp)
        return AttentionSpec(layers, self.heads, self.kernels.precision.kv)

    def new_cache(self, pages: int) -> KVCache:
        return self.kernels.kv_cache(self.attention_spec, pages)

    def new_states(self, slots: int) -> StatePool | None:
        mixers = self.recurrent_mixers
        return self.kernels.state_pool(len(mixers), slots, mixers[0].heads) if mixers else None
