"""Loading one rank's part of a decoder layer, as its `LayerSpec` says."""

from typing import assert_never

from vsgl.checkpoint.spec import DeltaNetSpec, LayerSpec, MlpSpec, MoeSpec, SelfAttentionSpec
from vsgl.qwen3.loader.attention import load_attention
from vsgl.qwen3.loader.delta_net import load_delta_net
from vsgl.qwen3.loader.mlp import MoeLoader, load_mlp
from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.model import Attention, DecoderLayer, GatedDeltaNet, Module


def load_layer(shards: Shards, moe: MoeLoader, spec: LayerSpec, name: str, index: int) -> DecoderLayer:
    """`index` is its place in the KV cache or in the state pool."""
    return DecoderLayer(
        shards.norm(f"{name}.input_layernorm"),
        _mixer(shards, spec, name, index),
        shards.norm(f"{name}.post_attention_layernorm"),
        _mlp(shards, moe, spec, name),
    )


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
            return moe.load(sparse, f"{layer}.mlp")
        case unknown:
            assert_never(unknown)
