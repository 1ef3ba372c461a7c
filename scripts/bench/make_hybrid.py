#!/usr/bin/env python3
"""Write a random-weight Qwen3.5 checkpoint of a published shape and in the published layout, for speed runs.

    make_hybrid.py qwen3.5-0.8b DIR       Qwen3.5-0.8B, 1.5 GB
    make_hybrid.py qwen3.5-4b-slice DIR   4 of Qwen3.5-4B's 32 layers, 2.4 GB
    make_hybrid.py qwen3.6-moe-slice DIR  4 of Qwen3.6-35B-A3B's 40 layers, 8.8 GB

The decoder stands beside a token vision tower. Its MTP head has the real shape, and is of no use.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

ROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
COMMON = {"num_key_value_heads": 2, "max_position_embeddings": 262144, "mtp_num_hidden_layers": 1}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3.5-4b-slice": {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": True,
    },
    "qwen3.6-moe-slice": {
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}


def mtp_head(weights: dict[str, torch.Tensor], hidden: int) -> dict[str, torch.Tensor]:
    """A copy of the first attention layer, and the head's own tensors."""
    full = "model.language_model.layers.3."
    head = {name.replace(full, "mtp.layers.0."): value.clone() for name, value in weights.items() if full in name}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.zeros(hidden, dtype=torch.bfloat16)
    return head | {"mtp.fc.weight": torch.randn(hidden, 2 * hidden, dtype=torch.bfloat16) / 50}


def write_checkpoint(shape: str, folder: Path, tokenizer_name: str) -> None:
    torch.manual_seed(0)
    text = SHAPES[shape]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    hidden, tied = text["hidden_size"], text["tie_word_embeddings"]
    own = {"rope_parameters": {"rope_type": "default", **ROPE}, "eos_token_id": tokenizer.pad_token_id}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": hidden}
    kind = "qwen3_5_moe" if "num_experts" in text else "qwen3_5"
    config = AutoConfig.for_model(kind, text_config=COMMON | text | own, vision_config=vision, tie_word_embeddings=tied)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    weights = {name: value for name, value in model.state_dict().items() if not (tied and name == "lm_head.weight")}
    for name, weight in weights.items():
        if name.endswith("A_log"):  # Fresh heads forget their state within a token, and trained ones do not.
            weight.uniform_(-7, -3)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(weights | mtp_head(weights, hidden), folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a hub name or a folder")
    args = parser.parse_args()
    write_checkpoint(args.shape, args.folder, args.tokenizer)
