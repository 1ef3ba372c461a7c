"""Loading one rank's heads of a Gated DeltaNet layer.

The ranks divide the value heads, in the order that the file has them. Each rank also takes the key heads that its value
heads read. Hugging Face lists the value heads of key head 0 first. GGUF lists one value head of each key head in turn,
so there most ranks need every key head. Keeping the file's order means that no quantised weight has to be rearranged.
"""

import torch
from torch import Tensor

from vsgl.checkpoint.spec import DeltaNetSpec
from vsgl.kernels.interface import CONV_HISTORY, DeltaHeads
from vsgl.qwen3.loader.lora import Outputs
from vsgl.qwen3.loader.shards import Shards, rows_of
from vsgl.qwen3.model import GatedDeltaNet
from vsgl.qwen3.sharding import partition


def load_delta_net(shards: Shards, spec: DeltaNetSpec, name: str, index: int) -> GatedDeltaNet:
    """`index` is the layer's place in the state pool."""
    kernels = shards.kernels
    own = _OwnHeads(shards, spec, name)
    qkv, z = own.qkv_and_z()
    # An adapter has these projections apart, however the checkpoint has fused them.
    gates = [(f"{name}.in_proj_{gate}", spec.value_heads, own.value_heads) for gate in "ba"]
    return GatedDeltaNet(
        kernels,
        index,
        own.heads,
        qkv_proj=shards.adapted(kernels.matrix(tuple(shards.outputs(*part) for part in qkv)), *own.qkv),
        conv=kernels.native(own.conv()),
        ba_proj=shards.adapted(kernels.matrix(own.ba(), exact=True), *gates),
        decay=kernels.native(own.decay()),
        z_proj=shards.adapted(kernels.matrix(tuple(shards.outputs(*part) for part in z)), own.z),
        norm=kernels.native(shards.vector(f"{name}.norm", spec.value_dim)),  # This norm is not zero-centred.
        eps=shards.spec.rms_norm_eps,
        out_proj=shards.row_parallel(f"{name}.out_proj", spec.value_width, own.value_shard),
    )


def grouped_rows(spec: DeltaNetSpec, key_dim: int, value_dim: int) -> tuple[list[range], ...]:
    """Each head's rows in a projection of Qwen3-Next's, as lists for q, k, v and z.

    For each key head in turn it has the query, the key, and v and then z of that key's value heads. The two gates, b
    and a, lie as v and z would with a `value_dim` of 1 and no keys.
    """
    group = spec.value_heads // spec.key_heads
    sizes = [key_dim, key_dim, *[value_dim] * (2 * group)]
    kinds = [0, 1, *[2] * group, *[3] * group]
    rows: tuple[list[range], ...] = ([], [], [], [])
    start = 0
    for kind, size in zip(kinds * spec.key_heads, sizes * spec.key_heads, strict=True):
        rows[kind].append(range(start, start + size))
        start += size
    return rows


class _OwnHeads:
    """Which heads a rank has, and their parts of the layer's tensors."""

    def __init__(self, shards: Shards, spec: DeltaNetSpec, name: str) -> None:
        self.shards = shards
        self.weights = shards.weights
        self.spec = spec
        self.name = name
        self.value_heads = partition(spec.value_heads, shards.group.rank, shards.group.size, unit=1)
        if self.weights.conventions.tiled_value_heads:
            key_of = [head % spec.key_heads for head in self.value_heads]
        else:
            key_of = [head * spec.key_heads // spec.value_heads for head in self.value_heads]
        self.key_heads = key_heads = range(min(key_of), max(key_of) + 1)
        self.heads = DeltaHeads(tuple(key - key_heads.start for key in key_of), spec.key_dim, spec.value_dim)

        self.value_shard = rows_of(self.value_heads, spec.value_dim)
        self.channels = 2 * spec.key_width + spec.value_width
        # This rank's queries, keys and values, among the channels of the convolution.
        self.channel_shards = [
            rows_of(key_heads, spec.key_dim),
            rows_of(key_heads, spec.key_dim, offset=spec.key_width),
            rows_of(self.value_heads, spec.value_dim, offset=2 * spec.key_width),
        ]
        self.qkv = [(f"{name}.in_proj_qkv", self.channels, shard) for shard in self.channel_shards]
        self.z = (f"{name}.in_proj_z", spec.value_width, self.value_shard)

    def qkv_and_z(self) -> tuple[list[Outputs], list[Outputs]]:
        """Where the checkpoint has this rank's rows of the two."""
        spec = self.spec
        width = self.channels + spec.value_width
        if f"{(fused := f'{self.name}.in_proj_qkv_z')}.weight" in self.weights:  # Newer GGUF files have this.
            z_shard = rows_of(self.value_heads, spec.value_dim, offset=self.channels)
            return [(fused, width, shard) for shard in self.channel_shards], [(fused, width, z_shard)]
        if f"{(grouped := f'{self.name}.in_proj_qkvz')}.weight" in self.weights:
            q, k, v, z = grouped_rows(spec, spec.key_dim, spec.value_dim)
            qkv = [*(q[head] for head in self.key_heads), *(k[head] for head in self.key_heads)]
            qkv += [v[head] for head in self.value_heads]
            return [(grouped, width, rows) for rows in qkv], [(grouped, width, z[head]) for head in self.value_heads]
        return self.qkv, [self.z]

    def ba(self) -> Tensor:
        """These few rows stay floats. An error in a gate would build up in the state, token after token."""
        heads = self.spec.value_heads
        hidden = self.shards.spec.hidden_size
        fused = f"{self.name}.in_proj_b_a.weight"
        if fused in self.weights:
            both = self.weights.read(fused, [2 * heads, hidden]).chunk(2)
        elif (grouped := f"{self.name}.in_proj_ba.weight") in self.weights:
            stored = self.weights.read(grouped, [2 * heads, hidden])
            both = tuple(stored[[rows.start for rows in gate]] for gate in grouped_rows(self.spec, 0, 1)[2:])
        else:
            both = tuple(self.weights.read(f"{self.name}.in_proj_{gate}.weight", [heads, hidden]) for gate in "ba")
        return torch.cat([one[self.value_heads.start : self.value_heads.stop] for one in both])

    def conv(self) -> Tensor:
        """[taps, channels]"""
        shape = [self.channels, 1, CONV_HISTORY + 1]
        parts = [self.weights.read(f"{self.name}.conv1d.weight", shape, shard) for shard in self.channel_shards]
        return torch.cat(parts)[:, 0].T.float().contiguous()

    def decay(self) -> Tensor:
        """[2, value heads]: -exp(A_log), and dt_bias."""

        def read(tensor: str) -> Tensor:
            return self.weights.read(f"{self.name}.{tensor}", [self.spec.value_heads], self.value_heads).float()

        rate = read("A") if self.weights.conventions.decay_is_rate else -read("A_log").exp()
        return torch.stack([rate, read("dt_bias")])
