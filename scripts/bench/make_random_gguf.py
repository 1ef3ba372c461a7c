#!/usr/bin/env python3
"""Write a GGUF file of a published shape with random blocks, in seconds and with no checkpoint.

    make_random_gguf.py SHAPE PEER OUT.gguf [--layers N] [--recipe Q4_K_M|Q3_K_M] [--no-mtp]

The types are mixed as llama-quantize mixes them, and gpt-oss has those of its published file. PEER is make_peer.sh's
folder, whose llama.cpp has the vocabularies. The head is never tied, and the embedding is large. That keeps the tokens'
hidden states apart, so that a step reads as many experts as a real model's would.
"""

import argparse
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Tensors = Iterator[tuple[str, tuple[int, ...]]]
Type = gguf.GGMLQuantizationType

HYBRID = {
    **{"attention.key_length": 256, "attention.value_length": 256, "rope.dimension_count": 64, "rope.freq_base": 1e7},
    **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32},
    **{"ssm.inner_size": 4096, "full_attention_interval": 4, "rope.dimension_sections": [11, 11, 10, 0]},
    "nextn_predict_layers": 1,
}
GPT_OSS = {
    **{"attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 128},
    **{"rope.freq_base": 15e4, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0},
    "rope.scaling.original_context_length": 4096,
}
GEMMA = {
    **{f"attention.{part}_length": 512 for part in ("key", "value")},
    **{f"attention.{part}_length_swa": 256 for part in ("key", "value")},
    **{"rope.dimension_count": 512, "rope.dimension_count_swa": 256, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4},
    **{"attention.sliding_window": 1024, "attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0},
    "final_logit_softcapping": 30.0,
}
SIZE_KEYS = (
    "block_count",
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
)
EXPERT_KEYS = ("expert_count", "expert_used_count", "expert_feed_forward_length")
# Each has its architecture, the vocabulary's file and size, the values of the keys above, and its other keys.
SHAPES: dict[str, tuple[str, str, int, tuple[int, ...], dict[str, Any]]] = {
    "qwen3-4b": ("qwen3", "qwen2", 151936, (36, 2560, 9728, 32, 8), {"attention.key_length": 128}),
    "qwen3-0.6b": ("qwen3", "qwen2", 151936, (28, 1024, 3072, 16, 8), {"attention.key_length": 128}),
    "qwen3-30b": ("qwen3moe", "qwen2", 151936, (48, 2048, 6144, 32, 4, 128, 8, 768), {"attention.key_length": 128}),
    "qwen3.5-4b": ("qwen35", "qwen35", 248320, (32, 2560, 9216, 16, 4), HYBRID),
    "qwen3.6-35b": ("qwen35moe", "qwen35", 248320, (40, 2048, 512, 16, 2, 256, 8, 512), HYBRID),
    "gpt-oss-20b": ("gpt-oss", "qwen2", 201088, (24, 2880, 2880, 64, 8, 32, 4, 2880), GPT_OSS),
    "gemma4-26b": ("gemma4", "gemma-4", 262144, (30, 2816, 2112, 16, 8, 128, 8, 704), GEMMA),
}
SCALE_BYTE = {"Q6_K": 208, "Q3_K": 108}
OFFSET_RATIO = {"Q4_K": 7.5, "Q5_K": 15.5}
POOL_BLOCKS = 100_003  # A tensor repeats so many blocks. It is a prime, so that no two rows are alike.


def layer_tensors(architecture: str, keys: dict[str, Any], layer: int) -> Tensors:
    hidden = keys["embedding_length"]
    yield "attn_norm.weight", (hidden,)
    yield ("ffn_norm.weight" if architecture in ("qwen3", "qwen3moe") else "post_attention_norm.weight"), (hidden,)
    is_mtp = layer == keys["block_count"] - 1 and "nextn_predict_layers" in keys
    if "ssm.inner_size" in keys and layer % 4 != 3 and not is_mtp:
        yield from [("attn_qkv.weight", (8192, hidden)), ("attn_gate.weight", (4096, hidden))]
        yield from [("ssm_beta.weight", (32, hidden)), ("ssm_alpha.weight", (32, hidden))]
        yield from [("ssm_a", (32,)), ("ssm_dt.bias", (32,)), ("ssm_conv1d.weight", (8192, 4))]
        yield from [("ssm_norm.weight", (128,)), ("ssm_out.weight", (hidden, 4096))]
    else:
        yield from attention_tensors(architecture, keys, layer)
    yield from mlp_tensors(architecture, keys)
    if is_mtp:
        yield "nextn.eh_proj.weight", (hidden, 2 * hidden)
        yield from ((f"nextn.{name}norm.weight", (hidden,)) for name in ("e", "h", "shared_head_"))


def attention_tensors(architecture: str, keys: dict[str, Any], layer: int) -> Tensors:
    hidden, heads, kv_heads, dim = (keys[key] for key in (SIZE_KEYS[1], *SIZE_KEYS[3:], "attention.key_length"))
    has_v = architecture != "gemma4" or keys["attention.sliding_window_pattern"][layer]
    if architecture == "gemma4":
        kv_heads, dim = kv_heads[layer], 256 if has_v else 512
    widths = {"q": heads * dim * (2 if "ssm.inner_size" in keys else 1), "k": kv_heads * dim}
    widths |= {"v": kv_heads * dim} if has_v else {}
    yield from ((f"attn_{name}.weight", (width, hidden)) for name, width in widths.items())
    yield "attn_output.weight", (hidden, heads * dim)
    if architecture == "gpt-oss":
        yield from ((f"attn_{name}.bias", (width,)) for name, width in (widths | {"output": hidden}).items())
        yield "attn_sinks.weight", (heads,)
    else:
        yield from ((f"attn_{name}_norm.weight", (dim,)) for name in "qk")


def mlp_tensors(architecture: str, keys: dict[str, Any]) -> Tensors:
    hidden, experts = keys["embedding_length"], keys.get("expert_count")
    kinds = {"_exps": ((experts,), keys["expert_feed_forward_length"])} if experts else {}
    if architecture not in ("gpt-oss", "qwen3moe"):
        kinds["_shexp" if architecture == "qwen35moe" else ""] = ((), keys["feed_forward_length"])
    for suffix, (stack, width) in kinds.items():
        is_fused = stack and architecture == "gemma4"
        first = {"gate_up": (2 * width, hidden)} if is_fused else dict.fromkeys(["gate", "up"], (width, hidden))
        for part, shape in (first | {"down": (hidden, width)}).items():
            yield f"ffn_{part}{suffix}.weight", (*stack, *shape)
            if architecture == "gpt-oss":
                yield f"ffn_{part}{suffix}.bias", (*stack, shape[0])
    if experts:
        yield "ffn_gate_inp.weight", (experts, hidden)
    norms = ("ffn_norm", "post_ffw_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    gemma = {f"{name}.weight": hidden for name in norms} | {
        "ffn_gate_inp.scale": hidden,
        "ffn_down_exps.scale": experts,
    }
    own = {
        "gpt-oss": {"ffn_gate_inp.bias": experts},
        "qwen35moe": {"ffn_gate_inp_shexp.weight": hidden},
        "gemma4": gemma | {"layer_output_scale.weight": 1},
    }
    yield from ((name, (size,)) for name, size in own.get(architecture, {}).items())


def type_of(name: str, shape: tuple[int, ...], layer: int, layers: int, recipe: str) -> str:
    if len(shape) == 1 or any(part in name for part in ("gate_inp", "conv1d", ".bias")):
        return "F32"
    if recipe == "MXFP4":
        return "MXFP4" if "_exps" in name else "Q8_0"
    is_value, is_down = "attn_v" in name or "attn_qkv" in name, "ffn_down" in name
    if name == "output.weight":
        kind = "Q6_K"
    elif recipe == "Q3_K_M":
        is_early = layer < (2 if is_value else layers // 16) and (is_value or is_down)
        kind = "Q5_K" if is_early else "Q4_K" if is_value or is_down or "attn_output" in name else "Q3_K"
    else:
        has_more_bits = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        kind = "Q6_K" if has_more_bits and (is_value or is_down) else "Q4_K"
    return kind if shape[-1] % 256 == 0 else {"Q6_K": "Q8_0", "Q4_K": "Q5_0"}[kind]


@cache
def random_blocks(kind: str, size: float) -> np.ndarray:
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (POOL_BLOCKS, gguf.GGML_QUANT_SIZES[Type[kind]][1]), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 127 + round(np.log2(size / 3))
        return blocks
    ratios = [1, OFFSET_RATIO[kind]] if kind in OFFSET_RATIO else [1]
    scales = blocks[:, SCALE_BYTE.get(kind, 0) :][:, : 2 * len(ratios)].view(np.float16)
    scales[:] = ratios
    scales[:] = np.array(ratios) * size / gguf.dequantize(blocks[:1000], Type[kind]).std()
    return blocks


def contents(name: str, shape: tuple[int, ...], kind: str, random: np.random.Generator) -> np.ndarray:
    if kind != "F32":
        pool = random_blocks(kind, 50.0 if name == "token_embd.weight" else 0.02)
        count = np.prod(shape) // gguf.GGML_QUANT_SIZES[Type[kind]][0]
        return np.resize(np.roll(pool, random.integers(POOL_BLOCKS), 0), (count, pool.shape[1]))
    if name == "rope_freqs.weight":
        return np.float32([1] * 64 + [1e30] * 192)
    if any(part in name for part in ("norm", "scale", "ssm_a")):
        return np.full(shape, -0.1 if "ssm_a" in name else 0.1 if "q_norm" in name else 1, np.float32)
    return 0.02 * random.standard_normal(shape, np.float32)


def add_vocabulary(writer: gguf.GGUFWriter, source: Path, size: int) -> None:
    for key, field in gguf.GGUFReader(source).fields.items():
        if key.startswith("tokenizer."):
            value = field.contents()
            if key.endswith(".tokens"):
                value += [f"[PAD{index}]" for index in range(len(value), size)]
            elif key.endswith(".token_type"):
                value += [gguf.TokenType.UNUSED] * (size - len(value))
            writer.add_key_value(key, value, field.types[0], field.types[-1] if len(field.types) > 1 else None)


def write(shape: str, peer: Path, out: Path, layers: int | None, recipe: str, has_mtp: bool) -> None:
    architecture, vocabulary, vocab_size, sizes, keys = SHAPES[shape]
    keys = dict(zip(SIZE_KEYS + EXPERT_KEYS, sizes, strict=False)) | keys
    if not has_mtp:
        keys.pop("nextn_predict_layers", None)
    layers = layers or keys["block_count"]
    keys |= {"block_count": layers + keys.get("nextn_predict_layers", 0), "context_length": 131072}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "attention.value_length": keys["attention.key_length"]}
    table = (vocab_size, keys["embedding_length"])
    tensors = [("token_embd.weight", table, 0), ("output.weight", table, 0), ("output_norm.weight", table[1:], 0)]
    if architecture == "qwen35moe":
        keys["expert_shared_feed_forward_length"] = keys["feed_forward_length"]
    if architecture == "gemma4":
        pattern = keys["attention.sliding_window_pattern"] = [layer % 6 != 5 for layer in range(layers)]
        keys["attention.head_count_kv"] = [8 if has_window else 2 for has_window in pattern]
        tensors.append(("rope_freqs.weight", (256,), 0))
    for layer in range(keys["block_count"]):
        tensors += [(f"blk.{layer}.{name}", own, layer) for name, own in layer_tensors(architecture, keys, layer)]

    writer = gguf.GGUFWriter(out, architecture)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    add_vocabulary(writer, peer / f"llama.cpp/models/ggml-vocab-{vocabulary}.gguf", vocab_size)
    recipe = "MXFP4" if architecture == "gpt-oss" else recipe
    typed = [(name, own, type_of(name, own, layer, layers, recipe)) for name, own, layer in tensors]
    for name, own, type_name in typed:
        weights, length = gguf.GGML_QUANT_SIZES[Type[type_name]]
        writer.add_tensor_info(name, own, np.dtype(np.float32), int(np.prod(own)) // weights * length, Type[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, own, type_name in typed:
        writer.write_tensor_data(contents(name, own, type_name, random))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("peer", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--recipe", choices=["Q4_K_M", "Q3_K_M"], default="Q4_K_M")
    parser.add_argument("--no-mtp", action="store_true", help="leave out Qwen3.5's MTP head")
    args = parser.parse_args()
    write(args.shape, args.peer, args.out, args.layers, args.recipe, not args.no_mtp)
