#!/usr/bin/env python3
"""Write a random Qwen3.5 checkpoint so small that two cores fill an agent's context in seconds."""

import argparse
import runpy
from pathlib import Path

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "tie_word_embeddings": True,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3.5-0.8B", help="a hub name or a folder, with its template")
    args = parser.parse_args()
    hybrid = runpy.run_path(str(Path(__file__).parents[1] / "bench/make_hybrid.py"))
    hybrid["SHAPES"]["tiny"] = SHAPE
    hybrid["write_checkpoint"]("tiny", args.folder, args.tokenizer)
