"""One rank's share of a Gated DeltaNet layer's weights, in the layout of Hugging Face or of GGUF.

The ranks divide the value heads, in the order that the file has them. Each rank also takes the key heads that its value
heads read. Hugging Face lists the value heads of key head 0 first. GGUF lists one value head of each key head in turn,
so there most ranks need every key head. Keeping the file's order means that no quantised weight has to be rearranged.
"""

import torch
from torch import Tensor

from vsgl.checkpoint.hybrid_config import HybridConfig
from vsgl.kernels.interface import CONV_HISTORY, DeltaHeads
from vsgl.kernels.quantized_weight import Part, Weight, join
from vsgl.qwen3.sharding import ProcessGroup, partition
from vsgl.qwen3.weights import Weights


class DeltaNetWeights:
    """Each method takes the name of a layer's `linear_attn` module."""

    def __init__(self, config: HybridConfig, weights: Weights, group: ProcessGroup) -> None:
        self.weights = weights
        self.hidden = weights.checkpoint.config.hidden_size
        self.is_gguf = weights.checkpoint.is_gguf
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        self.all_heads = values
        self.own_heads = partition(values, group.rank, group.size, unit=1)
        key_of = [head % keys if self.is_gguf else head * keys // values for head in self.own_heads]
        own_keys = range(min(key_of), max(key_of) + 1)
        self.heads = DeltaHeads(tuple(key - own_keys.start for key in key_of), key_dim, value_dim)

        self.width = values * value_dim
        self.shard = _scaled(self.own_heads, value_dim)
        self.channels = 2 * keys * key_dim + self.width
        # This rank's queries, keys and values, among the channels of the convolution.
        self.channel_shards = [
            _scaled(own_keys, key_dim),
            _scaled(own_keys, key_dim, offset=keys * key_dim),
            _scaled(self.own_heads, value_dim, offset=2 * keys * key_dim),
        ]

    def qkv_and_z(self, name: str) -> tuple[Weight, Part]:
        def read(tensor: str, outputs: int, shard: range) -> Part:
            return self.weights.matrix(f"{name}.{tensor}.weight", [outputs, self.hidden], shard, range(self.hidden))

        if f"{name}.in_proj_qkv_z.weight" in self.weights:  # Newer GGUF files have the two in one tensor.
            shards = [*self.channel_shards, _scaled(self.shard, 1, offset=self.channels)]
            *qkv, z = (read("in_proj_qkv_z", self.channels + self.width, shard) for shard in shards)
            return join(*qkv), z
        qkv = [read("in_proj_qkv", self.channels, shard) for shard in self.channel_shards]
        return join(*qkv), read("in_proj_z", self.width, self.shard)

    def ba(self, name: str) -> Tensor:
        """These few rows stay floats. An error in a gate would build up in the state, token after token."""
        if f"{name}.in_proj_b_a.weight" in self.weights:
            both = self.weights.read(f"{name}.in_proj_b_a.weight", [2 * self.all_heads, self.hidden]).chunk(2)
        else:
            shape = [self.all_heads, self.hidden]
            both = tuple(self.weights.read(f"{name}.in_proj_{gate}.weight", shape) for gate in "ba")
        return torch.cat([one[self.own_heads.start : self.own_heads.stop] for one in both])

    def conv(self, name: str) -> Tensor:
        """[taps, channels]"""
        shape = [self.channels, 1, CONV_HISTORY + 1]
        shards = [self.weights.read(f"{name}.conv1d.weight", shape, shard) for shard in self.channel_shards]
        return torch.cat(shards)[:, 0].T.float().contiguous()

    def decay(self, name: str) -> Tensor:
        """[2, value heads]: -exp(A_log), and dt_bias. GGUF stores the first in that form."""
        rate, bias = (
            self.weights.read(f"{name}.{tensor}", [self.all_heads], self.own_heads).float()
            for tensor in ("A" if self.is_gguf else "A_log", "dt_bias")
        )
        return torch.stack([rate if self.is_gguf else -rate.exp(), bias])

    def out(self, name: str) -> Part:
        shape = [self.hidden, self.width]
        return self.weights.matrix(f"{name}.out_proj.weight", shape, range(self.hidden), self.shard)


def _scaled(heads: range, dim: int, offset: int = 0) -> range:
    return range(offset + heads.start * dim, offset + heads.stop * dim)
