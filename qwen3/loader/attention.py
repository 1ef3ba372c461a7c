"""Loading one rank's heads of an attention layer."""

import math

import torch
from torch import Tensor

from vsgl.checkpoint.spec import SelfAttentionSpec
from vsgl.kernels.interface import AttentionSpec, Heads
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
    values = keys if spec.v_from_k else (f"{name}.v_proj", spec.kv_width, kv_shard)
    qkv_proj = shards.column_parallel(*queries, *([] if spec.shares_kv else [keys, values]))
    if spec.shares_kv:  # Some checkpoints have these all the same.
        shards.weights.skip(f"{name}.k_", f"{name}.v_")
    o_proj = shards.row_parallel(f"{name}.o_proj", spec.query_width, q_shard)
    if spec.output_bias:
        o_proj = shards.with_bias(o_proj, f"{name}.o_proj", shards.spec.hidden_size)
    sinks = None
    if spec.has_sinks:
        sinks = kernels.native(shards.vector(f"{name}.sinks", spec.query_heads)[query_heads.start : query_heads.stop])

    qkv_bias = None
    if spec.qkv_bias:
        biases = [
            shards.weights.read(f"{name}.q_proj.bias", [spec.query_width], q_shard),
            shards.weights.read(f"{name}.k_proj.bias", [spec.kv_width], kv_shard),
            shards.weights.read(f"{name}.v_proj.bias", [spec.kv_width], kv_shard),
        ]
        qkv_bias = kernels.native(torch.cat(biases).float())
    return Attention(
        kernels,
        index,
        own_heads(spec, shards.group),
        qkv_proj=qkv_proj,
        qkv_bias=qkv_bias,
        qk_norms=kernels.native(_norms(shards, spec, name)) if spec.qk_norm else None,
        eps=shards.spec.rms_norm_eps,
        gate_proj=gate_proj,
        o_proj=o_proj,
        window=spec.window,
        sinks=sinks,
    )


def _norms(shards: Shards, spec: SelfAttentionSpec, name: str) -> Tensor:
    """The kernels scale the scores in the usual way, so any other factor goes into the queries' norm."""
    dim = spec.head_dim
    query = shards.norm_weight(f"{name}.q_norm", dim) * (spec.scale * math.sqrt(dim) if spec.scale else 1)
    norms = [query, torch.ones(dim) if spec.shares_kv else shards.norm_weight(f"{name}.k_norm", dim)]
    # Keys that several layers read cannot be balanced against the queries of one.
    has_shared_keys = any(one.shares_kv for one in shards.spec.attention_mixers)
    if not (shards.kernels.precision.kv.is_floating_point or has_shared_keys):
        norms = balance_norms(norms[0], norms[1], dim if spec.window else shards.spec.rotary_dim)
    return torch.stack(norms + [torch.ones(dim)] * spec.v_norm)


def cache_spec(shards: Shards, windowed: bool, more_layers: int = 0) -> AttentionSpec:
    """What the layers with a window keep, or what the others do."""
    mixers = shards.spec.attention_mixers
    own = shards.spec.kv_mixers(windowed)
    first = (own or mixers)[0]
    is_plain = not any(one.window or one.has_sinks or one.shares_kv for one in mixers)
    heads = own_heads(first, shards.group)
    return AttentionSpec(len(own) + more_layers, heads, shards.kernels.precision.kv, first.window, is_plain)
