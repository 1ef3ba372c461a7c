"""Loading one rank's part of a decoder layer, as its `LayerSpec` says."""

from dataclasses import replace
from functools import partial
from typing import assert_never

from vsgl.checkpoint.spec import DeltaNetSpec, LayerSpec, MlpSpec, MoeSpec, SelfAttentionSpec
from vsgl.qwen3.loader.attention import load_attention
from vsgl.qwen3.loader.delta_net import load_delta_net
from vsgl.qwen3.loader.mlp import MoeLoader, load_mlp
from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.model import Attention, DecoderLayer, GatedDeltaNet, Module, Sequential


def load_layer(shards: Shards, moe: MoeLoader, spec: LayerSpec, name: str, index: int) -> DecoderLayer:
    """`index` is its place in the KV cache or in the state pool."""
    between = shards.norm(f"{name}.post_attention_layernorm")
    mixer = _mixer(shards, spec, name, index)
    layer = DecoderLayer(shards.norm(f"{name}.input_layernorm"), mixer, between, _mlp(shards, moe, spec, name))
    if spec.norms_outputs:  # The norm between the two halves then ends the first.
        has_own_norms = isinstance(spec.mlp, MoeSpec) and spec.mlp.has_own_norms
        mlp_norm = Sequential(()) if has_own_norms else shards.norm(f"{name}.pre_feedforward_layernorm")
        mlp = Sequential((layer.mlp, shards.norm(f"{name}.post_feedforward_layernorm")))
        layer = replace(layer, after_mixer=between, mlp_norm=mlp_norm, mlp=mlp)
    if spec.has_scalar and f"{name}.layer_scalar.weight" in shards.weights:  # A file may leave out a factor of one.
        scalar = shards.kernels.native(shards.vector(f"{name}.layer_scalar", 1))
        layer = replace(layer, scale=partial(shards.kernels.multiply, factors=scalar))
    return layer


def _mixer(shards: Shards, spec: LayerSpec, layer: str, index: int) -> Attention | GatedDeltaNet:
    match spec.mixer:
        case SelfAttentionSpec() as attention:
            return load_attention(shards, attention, f"{layer}.self_attn", index)
        case DeltaNetSpec() as delta_net:
            return load_delta_net(shards, delta_net, f"{layer}.linear_attn", index)
        case unknown:
            assert_never(unknown)


def _mlp(shards: Shards, moe: MoeLoader, spec: LayerSpec, layer: str) -> Module:
    match spec.mlp:
        case MlpSpec() as dense:
            return load_mlp(shards, dense, f"{layer}.mlp")
        case MoeSpec() as sparse:
            return moe.load_with_norms(sparse, layer) if sparse.has_own_norms else moe.load(sparse, f"{layer}.mlp")
        case unknown:
            assert_never(unknown)
