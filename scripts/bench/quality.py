#!/usr/bin/env python3
"""What fewer bits cost: KL divergence from transformers' fp32, and perplexity, on English text.

    quality.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--gguf FILE] [--text FILE] [--windows 8] [--only REGEX]

The default text is the prose of Python's language reference, which comes with Python. `--gguf` is a file of the same
model, which both vsgl and transformers run. vsgl is run with the types of a CPU that has dot products, and of one that
has none. The kernels emulate an instruction that the host lacks. Prints one JSON line a case.
"""

import argparse
import json
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.hub import SMALL_MODEL, fetch
from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.vector.target import Isa
from vsgl.protocol.messages import PAGE_SIZE, Row
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc import devices, startup

WINDOW = 512
Logits = Callable[[Tensor], Tensor]


def default_text() -> str:
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(part.split()) for part in paragraphs if len(part) > 200 and part[0].isalpha())
    return "\n\n".join(prose)


def stock(path: Path, dtype: torch.dtype = torch.float32) -> Logits:
    source = {"gguf_file": path.name} if path.is_file() else {}
    model = AutoModelForCausalLM.from_pretrained(path.parent if source else path, dtype=dtype, **source)
    return lambda tokens: model(tokens[None]).logits[0].float()


def ours(folder: Path, quantization: str | None, dot_products: bool) -> Logits:
    isa = Isa(is_x86=True, features=frozenset(["+avx512bf16", "+sse4a", "+avx512vnni"] if dot_products else []))
    with patch.object(startup, "make_kernels", partial(devices.make_kernels, isa=isa)):
        model, _ = startup.load_model(EngineConfig(device="cpu", quantization=quantization), Checkpoint(folder))
    pages = list(range(WINDOW // PAGE_SIZE))
    cache = model.new_cache(len(pages))
    return lambda tokens: model.logits(
        model.forward(Batch.of([Row(0, "prefill", 0, tokens.tolist(), pages, True)]), cache)
    )


@torch.inference_mode()
def compare(folder: Path, file: Path | None, text: str, count: int, only: str) -> None:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text, verbose=False))
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    windows = windows[:: max(1, len(windows) // count)][:count]

    def run(logits: Logits) -> tuple[Tensor, float]:
        logprobs = torch.stack([logits(window)[:-1].log_softmax(-1) for window in windows])
        return logprobs, math.exp(-logprobs.gather(2, windows[:, 1:, None]).mean())

    truth, perplexity = run(stock(folder))
    cases = {"transformers in bf16": partial(stock, folder, torch.bfloat16)}
    if file:
        cases |= {"GGUF": partial(ours, file, None, False), "GGUF in transformers": partial(stock, file)}
    for quantization in (None, "int8", "int4"):
        cases[quantization or "16 bits"] = partial(ours, folder, quantization, False)
        cases[f"{quantization or '16 bits'}, dot products"] = partial(ours, folder, quantization, True)
    for name, make in cases.items():
        if not re.search(only, name):
            continue
        logprobs, own = run(make())
        divergence = float((truth.exp() * (truth - logprobs)).sum(-1).mean())
        rise = round(100 * (own / perplexity - 1), 3)
        print(
            json.dumps({"weights": name, "mean_kl": float(f"{divergence:.3g}"), "perplexity_rise_percent": rise}),
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"how many runs of {WINDOW} tokens")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--only", default="", help="run the cases whose names match this")
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else default_text()
    compare(fetch(args.model), args.gguf, text, args.windows, args.only)
