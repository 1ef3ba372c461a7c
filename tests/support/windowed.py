"""Tiny checkpoints of the families that have a sliding window, and their GGUF files in the converter's layout."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import TINY, copy_checkpoint, edit_json, edit_tensors, make_tokenizer
from support.gguf_files import Type, add_tokenizer, finish, random_blocks

WINDOW = 21
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "tie_word_embeddings": True,
    "final_logit_softcapping": 5.0,
}
GEMMA4 = GEMMA | {"model_type": "gemma4_text", "global_head_dim": 64, "hidden_size_per_layer_input": 0}
SHAPES = {
    "mistral": {"model_type": "mistral"},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 32,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "layer_types": [SLIDING, FULL, SLIDING],
    },
    "gemma4-moe": GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4-small": GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": TINY["vocab_size"],
    },
    "gpt-oss": {"model_type": "gpt_oss", "intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 2},
}
ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "gemma4_text": "gemma4", "gpt_oss": "gpt-oss"}
RENAMED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def write_windowed(folder, name, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**TINY | {"sliding_window": WINDOW} | SHAPES[name] | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for own, weight in model.state_dict().items():  # Fresh ones would hide a loader that drops them.
        if "norm" in own or "scal" in own:
            # Gemma 4 does not scale its scores down, so its queries are small.
            weight.uniform_(0.7, 1.3).mul_(0.3 if "q_norm" in own else 1)
        elif own.endswith(("bias", "sinks")):
            weight.uniform_(-1, 1)
        elif "gate_up_proj" in own:  # Some of gpt-oss's gates then pass their limit.
            weight.normal_(0, 0.4)
    model.save_pretrained(folder)
    edit_json(folder / "generation_config.json", temperature=1.0)
    make_tokenizer().save_pretrained(folder)
    return folder


def with_mxfp4_experts(floats, folder):
    """Give a gpt-oss random experts in MXFP4. The checkpoint of floats gets what transformers makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    copy_checkpoint(floats, folder)
    widened, packed = {}, {}
    for seed, (name, weight) in enumerate(load_file(floats / "model.safetensors").items()):
        if name.endswith("_proj"):
            data = torch.from_numpy(random_blocks("MXFP4", weight.mT.shape, seed, 0.2)).unflatten(-1, (-1, 17))
            scales, blocks = data[..., 0].contiguous(), data[..., 1:].contiguous()
            widened[name] = convert_moe_packed_tensors(blocks, scales)
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(floats, widened)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return edit_tensors(folder, packed)


def write_windowed_gguf(folder, path, experts="F32", without=(), metadata=None, **keys):
    config = AutoConfig.from_pretrained(folder)
    raw = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (_keys(raw, config) | keys).items():
        if value is not None and key not in without:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text()))
    for key, value in (metadata or {}).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in _tensors(folder, raw, architecture):
        kind = Type[experts if name.endswith("exps.weight") else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(weight), kind), raw_dtype=kind)
    finish(writer)
    return path


def _keys(raw, config):
    rope = raw["rope_parameters"].get(FULL, raw["rope_parameters"])
    keys = {
        "block_count": raw["num_hidden_layers"],
        "context_length": raw["max_position_embeddings"],
        "embedding_length": raw["hidden_size"],
        "feed_forward_length": raw["intermediate_size"],
        "attention.head_count": raw["num_attention_heads"],
        "attention.head_count_kv": raw["num_key_value_heads"],
        "attention.key_length": raw["head_dim"],
        "attention.layer_norm_rms_epsilon": raw["rms_norm_eps"],
        "attention.sliding_window": raw["sliding_window"],
        "final_logit_softcapping": raw.get("final_logit_softcapping"),
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": rope["rope_type"] if "factor" in rope else None,
        "rope.scaling.factor": rope.get("factor"),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "expert_count": raw.get("num_experts") or raw.get("num_local_experts"),
        "expert_used_count": raw.get("top_k_experts") or raw.get("num_experts_per_tok"),
        "expert_feed_forward_length": raw.get("moe_intermediate_size"),
    }
    if config.model_type == "gpt_oss":
        keys["expert_feed_forward_length"] = raw["intermediate_size"]
    if config.model_type == "gemma3_text":
        keys["attention.sliding_window_pattern"] = 2
    if config.model_type == "gemma4_text":
        layers = [config.per_layer_config[number] for number in range(raw["num_hidden_layers"])]
        doubled = [mode == "reuse" for mode in config.kv_sharing_modes]
        keys |= {
            "attention.sliding_window_pattern": [kind == SLIDING for kind in raw["layer_types"]],
            "attention.key_length": layers[-1].head_dim,
            "attention.key_length_swa": raw["head_dim"],
            "attention.shared_kv_layers": raw["num_kv_shared_layers"],
            "embedding_length_per_layer_input": raw["hidden_size_per_layer_input"],
        }
        if any(doubled):
            keys["feed_forward_length"] = [raw["intermediate_size"] * (1 + one) for one in doubled]
        else:
            keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
    return keys


def _tensors(folder, raw, architecture):
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, raw["num_hidden_layers"])
    if architecture == "gemma4":
        yield "rope_freqs.weight", np.float32([1] * 8 + [1e30] * 24)
    for name, tensor in load_file(folder / "model.safetensors").items():
        weight = tensor.float().numpy()
        *_, number, own = name.split(".", 3)
        if own in RENAMED:
            yield f"blk.{number}.{RENAMED[own]}", weight
        elif own.startswith("mlp.experts"):  # gpt-oss's are transposed, and its gates and ups alternate.
            suffix, weight = ("bias", weight) if own.endswith("bias") else ("weight", weight.swapaxes(1, 2))
            parts = {"gate": weight[:, ::2], "up": weight[:, 1::2]} if "gate_up" in own else {"down": weight}
            yield from ((f"blk.{number}.ffn_{part}_exps.{suffix}", one) for part, one in parts.items())
        else:
            if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = (
                    weight.reshape(-1, 2, raw["head_dim"] // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
                )
            name += "" if name.endswith((".weight", ".bias")) else ".weight"
            yield (
                names.get_name(name, try_suffixes=[".weight", ".bias"]),
                weight + (architecture == "gemma3" and "norm" in name),
            )
