"""A tiny model with every part that a recovery must bring back: a hybrid MoE with an MTP head, a tower and adapters.

`PYTHONPATH=tests python -m support.soak_model FOLDER` writes it, and prints the flags for `scripts/soak.py`.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.checkpoints import HYBRID_MOE, edit_tensors, write_checkpoint
from support.lora import with_adapter
from support.mtp import with_random_head
from support.vision import write_seeing_hybrid


def write_soak_model(folder):
    text = write_checkpoint(folder / "text", **HYBRID_MOE)
    head = load_file(with_random_head(text, folder / "head") / "model.safetensors")
    model = write_seeing_hybrid(folder / "model", HYBRID_MOE)
    edit_tensors(model, {name: weight.to(torch.bfloat16) for name, weight in head.items() if name.startswith("mtp.")})
    flags = ["--model", str(model), "--images"]
    for seed, name in enumerate(["one", "two"]):
        with_adapter(text, seed, target_modules=["q_proj", "v_proj", "out_proj"]).save_pretrained(folder / name)
        flags += ["--lora", f"{name}={folder / name}"]
    return flags


if __name__ == "__main__":
    print(*write_soak_model(Path(sys.argv[1])))
