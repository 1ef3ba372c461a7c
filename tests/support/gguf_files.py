"""Tiny GGUF files, written by the `gguf` package in the layout of llama.cpp's converter.

`gguf` cannot round to the K and IQ types. But random bytes with sane scales are valid blocks of any type.
"""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import MOE, ROWS, TEMPLATE, TINY

Type = gguf.GGMLQuantizationType
LOSSLESS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
LOSSLESS += ["MXFP4", "Q2_K", "Q3_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
# Where a block has its fp16 scale, and the ratio to it of the offset that follows, which centres the weights.
SCALE_BYTE = {"Q6_K": 208, "Q3_K": 108, "Q2_K": 80, "TQ2_0": 64}
OFFSET_RATIO = {"Q4_1": -7.5, "Q5_1": -15.5, "Q4_K": 7.5, "Q5_K": 15.5, "Q2_K": 1.5}

WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.08}  # Rows of whole 256-weight blocks.
SHAPES = {
    "qwen3": WIDE,
    "qwen3moe": MOE | WIDE | {"num_hidden_layers": 2, "mlp_only_layers": [], "moe_intermediate_size": 256},
    "llama": WIDE | {"model_type": "llama", "tie_word_embeddings": True},
}
# As in real files, the types differ within the fused QKV. Here they also differ within gate and up.
MIX = {"attn_v": "Q6_K", "ffn_up": "Q5_K", "ffn_down": "Q6_K", "output": "Q8_0", "": "Q4_K"}
MTP_NAMES = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


def random_blocks(name, shape, seed=0, size=0.08):
    """The bytes of a tensor of this shape, whose weights are of about this size."""
    random, kind = np.random.default_rng(seed), Type[name]
    weights, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (int(np.prod(shape)) // weights, length), np.uint8)
    if name == "MXFP4":  # Its scale is a power of two, and its levels are of about the size 3.
        blocks[:, 0] = 127 + round(np.log2(size / 3)) + random.integers(-1, 2, len(blocks))
        return blocks.reshape(*shape[:-1], -1)
    ratios = [1, OFFSET_RATIO[name]] if name in OFFSET_RATIO else [1]
    scales = blocks[:, SCALE_BYTE.get(name, 0) :][:, : 2 * len(ratios)].view(np.float16)
    scales[:] = ratios
    scales[:] = random.uniform(0.5, 1.5, (len(blocks), 1)) * ratios * size / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(folder, path, types=MIX, metadata=None, tensors=None, **split):
    """Convert a checkpoint. A matrix whose type in `types` is not a float gets random blocks."""
    config = json.loads((folder / "config.json").read_text())
    architecture = _architecture(config)
    writer = gguf.GGUFWriter(path, architecture, **split)
    _add_config(writer, config)
    add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text()))
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for seed, (name, weight) in enumerate((_converted(folder, config) | (tensors or {})).items()):
        if weight is None:
            continue
        kind = types.get(name.split(".")[-2].removesuffix("_exps"), types[""])
        if weight.ndim == 1 or "gate_inp" in name or "conv1d" in name:
            writer.add_tensor(name, weight)
        elif kind in ("F32", "F16", "BF16"):
            writer.add_tensor(name, gguf.quantize(weight, Type[kind]), raw_dtype=Type[kind])
        else:
            writer.add_tensor(name, random_blocks(kind, weight.shape, seed), raw_dtype=Type[kind])
    finish(writer)
    return writer.format_shard_names(path)[0]


def write_gguf_adapter(base, adapter, path, type_of_a="F32", **keys):
    """Convert a PEFT folder. Whichever of A and B has the heads is rearranged as the model's own matrix would be."""
    config = json.loads((base / "config.json").read_text())
    writer = gguf.GGUFWriter(path, _architecture(config))
    writer.add_type("adapter")
    writer.add_float32("adapter.lora.alpha", json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"])
    for key, value in {"adapter.type": "lora", **keys}.items():
        writer.add_string(key, value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[_architecture(config).upper()], config["num_hidden_layers"])
    for name, weight in load_file(adapter / "adapter_model.safetensors").items():
        module, letter = name.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        weight = weight.numpy()
        if (letter == "A") == module.endswith("out_proj"):
            weight = _rearranged(f"{module}.weight", weight, config)[1]
        kind = Type[type_of_a if letter == "A" else "F32"]
        own = f"{names.get_name(module)}.weight.lora_{letter.lower()}"
        writer.add_tensor(own, gguf.quantize(weight, kind), raw_dtype=kind)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _architecture(config):
    return config["model_type"].removesuffix("_text").replace("_", "")


def _add_config(writer, config):
    is_hybrid = "linear_num_key_heads" in config
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    if not (is_hybrid and "num_experts" in config):
        writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"] // (4 if is_hybrid else 1))
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if "moe_intermediate_size" in config:
        writer.add_expert_count(MOE["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if is_hybrid:
        writer.add_expert_shared_feed_forward_length(config.get("shared_expert_intermediate_size", 1))
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
        writer.add_full_attention_interval(2)


def add_tokenizer(writer, saved):
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    special = {token["content"] for token in saved["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(len(tokens), ROWS)])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * (ROWS - len(tokens)))
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_chat_template(TEMPLATE)


def _converted(folder, config):
    """The tensors under GGUF's names, with the experts stacked and Llama's Q and K interleaved."""
    architecture = gguf.MODEL_ARCH[_architecture(config).upper()]
    layers = config["num_hidden_layers"]
    names = gguf.get_tensor_name_map(architecture, layers + 1)
    saved = {name: weight.float().numpy() for name, weight in load_file(folder / "model.safetensors").items()}
    tensors = {}
    for name, weight in saved.items():
        if ".experts.0." in name:
            weight = np.stack([saved[name.replace("experts.0", f"experts.{i}")] for i in range(MOE["num_experts"])])
            name = name.replace("experts.0", "experts")
        elif ".experts." in name:
            continue
        if name.startswith("mtp."):  # The head is one more block.
            name = f"model.layers.{layers}.{MTP_NAMES.get(name, name.removeprefix('mtp.layers.0.'))}"
        name, weight = _rearranged(name, weight, config)
        own = name.replace("model.layers", "blk") if ".nextn." in name else None
        tensors[own or names.get_name(name, try_suffixes=[".weight", ".bias"])] = weight
    return tensors


def _rearranged(name, weight, config):
    if config["model_type"] == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        halves = weight.reshape(-1, 2, config["head_dim"] // 2, weight.shape[1])
        return name, halves.swapaxes(1, 2).reshape(weight.shape)
    return _converted_hybrid(name, weight, config) if "linear_num_key_heads" in config else (name, weight)


def _converted_hybrid(name, weight, config):
    """GGUF has one value head of each key head in turn, and stores some vectors as the arithmetic uses them."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if name.endswith("linear_attn.norm.weight"):
        return name, weight
    if "linear_attn" not in name:
        return name, weight + 1 if "norm" in name else weight.squeeze()
    axis = int("out_proj" in name)
    first = 2 * keys * config["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    tiled = (
        np.arange(first, first + (weight.shape[axis] - first) // values * values)
        .reshape(keys, values // keys, -1)
        .swapaxes(0, 1)
    )
    keeps_order = config["model_type"] == "qwen3_next"
    weight = (weight if keeps_order else weight.take([*range(first), *tiled.ravel()], axis)).squeeze()
    return name.replace("dt_bias", "dt_proj.bias"), -np.exp(weight) if name.endswith("A_log") else weight


def as_transformers_reads_it(path):
    config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    # transformers reads neither of these from the file, and would assume the sizes of the published models.
    config.update({"head_dim": TINY["head_dim"], "moe_intermediate_size": SHAPES["qwen3moe"]["moe_intermediate_size"]})
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, config=config, dtype=torch.float32)
