"""Loading one rank's heads of an attention layer."""

import torch
from torch import Tensor

from vsgl.checkpoint.spec import SelfAttentionSpec
from vsgl.kernels.interface import Heads
from vsgl.qwen3.loader.shards import Shards, rows_of
from vsgl.qwen3.model import Attention
from vsgl.qwen3.sharding import ProcessGroup, partition_heads

MOST_BALANCING = 12  # The largest exponent that `balance_norms` moves. It matters only where a weight is zero.


def own_heads(spec: SelfAttentionSpec, group: ProcessGroup) -> Heads:
    query_heads, kv_heads = partition_heads(spec.query_heads, spec.kv_heads, group.rank, group.size)
    return Heads(len(query_heads), len(kv_heads), spec.head_dim)


def balance_norms(query: Tensor, key: Tensor, rotary_dim: int) -> list[Tensor]:
    """Move a power of two between the two weights of each channel, so that they are about equally large.

    No score changes. But a head of integers has one unit, so a large channel of the keys would cost all the others
    their precision, even if the queries nearly ignore it. Two channels that RoPE mixes must get the same factor.
    """
    sizes = torch.stack([query, key]).abs()
    pairs = sizes[:, :rotary_dim].unflatten(1, (2, -1))
    sizes[:, :rotary_dim] = pairs.amax(1).repeat(1, 2)
    exponents = (sizes[1] / sizes[0]).log2().div(2).round().nan_to_num(0).clamp(-MOST_BALANCING, MOST_BALANCING)
    return [query.ldexp(exponents), key.ldexp(-exponents)]


def load_attention(shards: Shards, spec: SelfAttentionSpec, name: str, index: int) -> Attention:
    """`index` is the layer's place in the KV cache."""
    kernels = shards.kernels
    dim = spec.head_dim
    query_heads, kv_heads = partition_heads(spec.query_heads, spec.kv_heads, shards.group.rank, shards.group.size)
    q_shard = rows_of(query_heads, dim)
    kv_shard = rows_of(kv_heads, dim)

    gate_proj = None
    if spec.gated:  # Each head's query is followed by its gate.
        halves = [range(start, start + dim) for start in range(2 * q_shard.start, 2 * q_shard.stop, dim)]
        parts = [(f"{name}.q_proj", spec.q_proj_width, half) for half in halves]
        queries = parts[::2]
        gate_proj = shards.column_parallel(*parts[1::2])
    else:
        queries = [(f"{name}.q_proj", spec.q_proj_width, q_shard)]
    keys = (f"{name}.k_proj", spec.kv_width, kv_shard)
    values = (f"{name}.v_proj", spec.kv_width, kv_shard)
    qkv_proj = shards.column_parallel(*queries, keys, values)
    o_proj = shards.row_parallel(f"{name}.o_proj", spec.query_width, q_shard)

    qkv_bias = None
    if spec.qkv_bias:
        biases = [
            shards.weights.read(f"{name}.q_proj.bias", [spec.query_width], q_shard),
            shards.weights.read(f"{name}.k_proj.bias", [spec.kv_width], kv_shard),
            shards.weights.read(f"{name}.v_proj.bias", [spec.kv_width], kv_shard),
        ]
        qkv_bias = kernels.native(torch.cat(biases).float())
    qk_norms = None
    if spec.qk_norm:
        norms = [shards.norm_weight(f"{name}.q_norm", dim), shards.norm_weight(f"{name}.k_norm", dim)]
        if not kernels.precision.kv.is_floating_point:
            norms = balance_norms(norms[0], norms[1], shards.spec.rotary_dim)
        qk_norms = kernels.native(torch.stack(norms))
    return Attention(
        kernels,
        index,
        own_heads(spec, shards.group),
        qkv_proj=qkv_proj,
        qkv_bias=qkv_bias,
        qk_norms=qk_norms,
        eps=shards.spec.rms_norm_eps,
        gate_proj=gate_proj,
        o_proj=o_proj,
    )
