"""The Qwen3 decoder. Without its QK-norm it is Llama, and with a mixture of experts for the MLP it is Qwen3-MoE.

Qwen3.5 is a hybrid: three of every four layers have Gated DeltaNet in place of attention. Either is a layer's mixer,
the one part in which a token meets the others. In Gemma and gpt-oss, some layers attend only to a sliding window.

A step's rows are packed into one flat list of tokens, so there is no batch axis and no padding. The model calls the
`Kernels` interface and knows no backend. Nor does it know about ranks: the loader hands it layers that are split.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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
from vsgl.kernels.windowed_cache import WindowedCache
from vsgl.qwen3.lora import AdapterChoice
from vsgl.qwen3.per_layer import PerLayerEmbedding, PerLayerInput
from vsgl.qwen3.rope import RotaryEmbedding

Module = Callable[[Values], Values]


@dataclass(frozen=True)
class Context:
    """How a step's tokens reach the earlier tokens of their requests, and which of them a layer passes on."""

    rotation: Values  # The cosines and sines by which RoPE turns them.
    attend: Attend
    recurrence: Recurrence | None
    window_rotation: Values = None  # The layers with a window have a RoPE of their own.
    per_layer: Sequence[Values] = ()  # In Gemma 4's small models, each layer has an embedding of its own.
    # Later tokens need only a token's K and V, or the state after it. So the last layer that stores those keeps only
    # the tokens whose final hidden states are wanted. Every other layer keeps all.
    keep: Module = lambda x: x

    def of_kept_tokens(self) -> "Context":
        keep = self.keep
        window_rotation = None if self.window_rotation is None else keep(self.window_rotation)
        return Context(keep(self.rotation), self.attend, None, window_rotation, list(map(keep, self.per_layer)))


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
class Sequential:
    modules: tuple[Module, ...]

    def __call__(self, x: Values) -> Values:
        for module in self.modules:
            x = module(x)
        return x


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    layer: int  # Its place in the KV cache. A layer that has only queries reads the place of an earlier one.
    heads: Heads
    qkv_proj: Module
    qkv_bias: Values | None
    qk_norms: Values | None  # [2, head dim], or with a norm for V, [3, head dim].
    eps: float
    gate_proj: Module | None
    o_proj: Module
    window: int | None = None
    sinks: Values | None = None  # [query heads]

    def project(self, x: Values, rotation: Values) -> Values:
        qkv = self.qkv_proj(x)  # [tokens, (query heads + 2 * kv heads) * head dim]
        if self.qkv_bias is not None:
            qkv = self.kernels.add_bias(qkv, self.qkv_bias)
        return self.kernels.norm_and_rope(qkv, self.heads, rotation, self.qk_norms, self.eps)  # All but V.

    def __call__(self, x: Values, context: Context) -> Values:
        qkv = self.project(x, context.window_rotation if self.window else context.rotation)
        # Paged attention stores K and V in their slots, then attends over each request's pages.
        y = context.attend(self.layer, qkv, sinks=self.sinks)  # [kept tokens, query heads * head dim]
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
    gate_up_proj: Module
    activation: Module  # SwiGLU, or in Gemma GeGLU.
    down_proj: Module

    def __call__(self, x: Values) -> Values:
        return self.down_proj(self.activation(self.gate_up_proj(x)))


@dataclass(frozen=True)
class WithSharedExpert:
    """A mixture of experts, and beside it one MLP that every token goes through."""

    kernels: Kernels
    experts: Module
    shared_expert: Module
    gate: Module | None  # It has one output.

    def __call__(self, x: Values) -> Values:
        shared = self.shared_expert(x)
        return self.experts(x) + (self.kernels.sigmoid_gate(shared, self.gate(x)) if self.gate else shared)


@dataclass(frozen=True)
class DecoderLayer:
    mixer_norm: RMSNorm
    mixer: Attention | GatedDeltaNet
    mlp_norm: Module
    mlp: Module
    # The rest is Gemma's. It also has a norm after the MLP, which the loader makes a part of that.
    after_mixer: Module = lambda x: x
    per_layer: PerLayerInput | None = None
    scale: Module = lambda x: x

    def __call__(self, x: Values, context: Context) -> Values:  # x: [tokens, hidden]
        x = context.keep(x) + self.after_mixer(self.mixer(self.mixer_norm(x), context))
        x = x + self.mlp(self.mlp_norm(x))
        if self.per_layer:
            x = x + self.per_layer(x, context.keep(context.per_layer[self.per_layer.layer]))
        return self.scale(x)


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
    attention_spec: AttentionSpec  # This is for the layers with no window, of which there may be none.
    rope: RotaryEmbedding
    embedding: Matrix
    layers: list[DecoderLayer]
    norm: RMSNorm
    lm_head: Matrix
    expert_counters: ExpertCounters  # The sparse layers count their routes in this.
    adapters: AdapterChoice  # The linear layers that have LoRA read this.
    mtp: MtpHead | None = None
    window_spec: AttentionSpec | None = None
    window_rope: RotaryEmbedding | None = None
    per_layer: PerLayerEmbedding | None = None
    sharing_layers: int = 0  # So many of the last layers store no K and V, but read those of earlier ones.
    embedding_scale: float = 1
    logit_cap: float | None = None

    @torch.inference_mode()
    @np.errstate(all="ignore")  # A NaN needs no warning here. It reaches the logits, and fails its own request there.
    def forward(
        self,
        batch: Batch,
        cache: KVCache | WindowedCache,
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
        window_rotation = self.window_rope and self.kernels.native(self.window_rope(batch.positions))
        per_layer = self.per_layer(batch.tokens, self._look_up(batch.tokens)) if self.per_layer else []
        arguments = (x, rotation, attend, recurrence, outputs, batch.layers, window_rotation, *per_layer)
        return self.kernels.run(self._run_adapted, *self.adapters.count(batch), *arguments)

    def embed(
        self, batch: Batch, residual: Tensor | None = None, images: ImageInputs | None = None
    ) -> tuple[Values, Values]:
        """The input to the batch's first layer, and the cosines and sines by which RoPE turns its tokens."""
        x = self._look_up(batch.tokens) if residual is None else residual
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
        window_rotation: Values = None,
        *per_layer: Values,
    ) -> Values:
        context = Context(rotation, attend, recurrence, window_rotation, per_layer)
        last = len(self.layers) - self.sharing_layers - 1  # This is the last layer that stores anything.
        for layer in self.layers[layers.first : layers.end or last]:
            x = layer(x, context)
        if layers.end:
            return x
        if outputs is not None:
            keep = partial(self.kernels.take_rows, which=outputs)
            context = replace(context, attend=partial(attend, outputs=outputs), keep=keep)
        x = self.layers[last](x, context)
        if self.sharing_layers:
            context = context.of_kept_tokens()
        for layer in self.layers[last + 1 :]:
            x = layer(x, context)
        return self.norm(x)

    def _run_adapted(self, token_counts: Values | None, output_counts: Values | None, x: Values, *rest: Any) -> Values:
        """The counts have to be arguments, so that a backend that records the layers can replay them with others."""
        with self.adapters.of(len(x), token_counts, output_counts):
            return self.run_layers(x, *rest)

    def _look_up(self, tokens: Indices) -> Tensor:
        rows = self.embedding.rows(tokens)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def logits(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]

        This is separate from `forward`, since few tokens need logits, and the LM head holds a quarter of a small
        model's weights.
        """
        logits: Tensor = self.lm_head(x)
        if self.logit_cap and len(logits):  # Only rank 0 gets any.
            logits = self.kernels.soft_cap(logits, self.logit_cap)
        return logits

    @property
    def recurrent_mixers(self) -> list[GatedDeltaNet]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, GatedDeltaNet)]

    def new_cache(self, pages: int, window_pages: int | None = None) -> KVCache | WindowedCache:
        """By default the layers with a window have as many pages as the others, for rows that have one block table."""
        full = self.kernels.kv_cache(self.attention_spec, pages) if self.attention_spec.layers else None
        if not self.window_spec:
            assert full
            return full
        window = self.kernels.kv_cache(self.window_spec, window_pages or pages)
        return WindowedCache(full, window, self.attention_spec.layers)

    def new_states(self, slots: int) -> StatePool | None:
        mixers = self.recurrent_mixers
        return self.kernels.state_pool(len(mixers), slots, mixers[0].heads) if mixers else None
