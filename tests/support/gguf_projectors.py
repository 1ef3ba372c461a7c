"""A tiny Qwen3.5 or SmolVLM that can see, as llama.cpp's converter and Ollama's write it."""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file, save_file

from support.checkpoints import ROWS, TOKENS, make_tokenizer
from support.gguf_files import Type, write_gguf
from support.vision import PROCESSOR, TEMPLATE

SPECIAL_TOKENS = {
    "qwen3_5": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    "idefics3": ["<fake_token_around_image>", "<image>", "<global-img>"],
}
MERGER_NAMES = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
OLLAMA_NAMES = {"model.visual": "v", "embed.proj": "embed", "blocks": "blk", "attn.proj": "attn_out"}


def _read(folder):
    """The config, the decoder's tensors and the tower's."""
    saved = load_file(folder / "model.safetensors")
    is_tower = {name: any(word in name for word in ("visual", "vision_model", "connector")) for name in saved}
    tower = {name: weight.float().numpy() for name, weight in saved.items() if is_tower[name]}
    text = {
        name.replace("language_model.", "").replace("text_model.", ""): saved[name] for name in saved.keys() - tower
    }
    return json.loads((folder / "config.json").read_text()), text, tower


def write_seeing_gguf(folder, path, with_tower=False, metadata=None):
    """The language model, in F32. Ollama's files are `with_tower`."""
    config, text, tower = _read(folder)
    tokenizer = make_tokenizer()
    special = SPECIAL_TOKENS[config["model_type"]]
    tokens = [*tokenizer.convert_ids_to_tokens(range(TOKENS)), *special]
    kinds = [
        gguf.TokenType.CONTROL if len(token) > 1 and token[0] == "<" else gguf.TokenType.NORMAL for token in tokens
    ]
    own = {
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in range(len(tokens), ROWS)],
        "tokenizer.ggml.token_type": [*map(int, kinds), *[int(gguf.TokenType.UNUSED)] * (ROWS - len(tokens))],
        "tokenizer.chat_template": TEMPLATE,
    }
    if section := config["text_config"]["rope_parameters"].get("mrope_section"):
        own["qwen35.rope.dimension_sections"] = [*section, 0]
    if with_tower:
        own |= {f"qwen35.vision.{key}": value for key, value in _tower_keys(config).items()}
    with tempfile.TemporaryDirectory() as plain:
        tokenizer.save_pretrained(plain)
        Path(plain, "config.json").write_text(json.dumps(config["text_config"]))
        save_file(text, Path(plain, "model.safetensors"))
        tensors = dict(_as_in_ollama(tower)) if with_tower else None
        return write_gguf(Path(plain), path, {"": "F32"}, own | (metadata or {}), tensors)


def _tower_keys(config):
    vision = config["vision_config"]
    keys = {"embedding_length": vision["hidden_size"], "patch_size": vision["patch_size"]}
    if config["model_type"] == "idefics3":
        return keys | {
            "block_count": vision["num_hidden_layers"],
            "attention.head_count": vision["num_attention_heads"],
            "attention.layer_norm_epsilon": vision["layer_norm_eps"],
            "image_size": vision["image_size"],
            "projector.scale_factor": config["scale_factor"],
        }
    return keys | {
        "block_count": vision["depth"],
        "attention.head_count": vision["num_heads"],
        "spatial_merge_size": vision["spatial_merge_size"],
        "image_mean": PROCESSOR["image_mean"],
        "image_std": PROCESSOR["image_std"],
        **PROCESSOR["size"],
    }


def _as_in_ollama(tower):
    for name, weight in tower.items():
        for theirs, ollamas in OLLAMA_NAMES.items():
            name = name.replace(theirs, ollamas)
        if "attn.qkv" in name:
            yield from zip((name.replace("attn.qkv", f"attn_{one}") for one in "qkv"), np.split(weight, 3), strict=True)
        else:
            yield name, weight.reshape(-1, *weight.shape[2:]) if weight.ndim == 5 else weight


def _as_in_llama_cpp(tower):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    for name, weight in tower.items():
        if weight.ndim == 5:
            yield from {"v.patch_embd.weight": weight[:, :, 0], "v.patch_embd.weight.1": weight[:, :, 1]}.items()
        elif "merger" in name:
            *_, module, part = name.split(".")
            yield f"{MERGER_NAMES[module]}.{part}", weight
        else:
            yield names.get_name(name.replace("model.visual", "visual"), try_suffixes=[".weight", ".bias"]), weight


def write_projector(folder, path, kind="BF16", metadata=None, tensors=None, is_swapped=False):
    """A key or a tensor that is given as None is left out."""
    config, _, tower = _read(folder)
    writer = gguf.GGUFWriter(path, "clip")
    own = {f"clip.vision.{key}": value for key, value in _tower_keys(config).items()}
    own["clip.projector_type"] = "idefics3" if config["model_type"] == "idefics3" else "qwen3vl_merger"
    for key, value in (own | {"clip.use_gelu": True} | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in (dict(_as_in_llama_cpp(tower)) | (tensors or {})).items():
        if is_swapped:
            name = name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")
        if weight is not None:
            is_rounded = weight.ndim == 2 and "embd" not in name and not weight.shape[1] % 32
            stored = Type[kind if is_rounded else "F32"]
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(weight), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
