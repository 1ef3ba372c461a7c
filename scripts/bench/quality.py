#!/usr/bin/env python3
"""What fewer bits cost: KL divergence from transformers' fp32, and perplexity, on English text.

    quality.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--gguf FILE] [--text FILE] [--only REGEX]
               [--window 512] [--windows 8] [--kv-cache-dtype int8]

The default text is the prose of Python's language reference, which comes with Python. `--gguf` is a file of the same
model, which both vsgl and transformers run. vsgl is run with the types of a CPU that has dot products, and of one that
has none. The kernels emulate an instruction that the host lacks. A host that has AMX also runs with that and --dtype
bfloat16. Prints one JSON line a case.
"""

import argparse
import json
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.hub import SMALL_MODEL, fetch
from vsgl.kernels.batch import Batch
from vsgl.kernels.cpu.vector.target import ISA, Isa
from vsgl.protocol.messages import PAGE_SIZE, Row
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc import choices, devices, startup

PLAIN = Isa(is_x86=True, features=frozenset(["+avx2"]))
WITH_DOT_PRODUCTS = Isa(is_x86=True, features=PLAIN.features | {"+avx512bf16", "+sse4a", "+avx512vnni"})
BLOCK = 256  # A long window's logits would take gigabytes, so they are made for this many tokens at a time.


class Model(NamedTuple):
    hidden: Callable[[Tensor], Tensor]  # From a window's tokens to their last hidden states.
    logits: Callable[[Tensor], Tensor]  # From some of those to their logits.


def default_text() -> str:
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(part.split()) for part in paragraphs if len(part) > 200 and part[0].isalpha())
    return "\n\n".join(prose)


def stock(path: Path, dtype: torch.dtype = torch.float32) -> Model:
    source = {"gguf_file": path.name} if path.is_file() else {}
    model = AutoModelForCausalLM.from_pretrained(path.parent if source else path, dtype=dtype, **source)
    return Model(lambda tokens: model.model(tokens[None], use_cache=False).last_hidden_state[0], model.lm_head)


def ours(path: Path, isa: Isa, **settings: str | None) -> Model:
    with patch.object(choices, "make_kernels", partial(devices.make_kernels, isa=isa)):
        model, _ = startup.load_model(EngineConfig(device="cpu", **settings), Checkpoint(path))

    def hidden(tokens: Tensor) -> Tensor:
        pages = list(range(math.ceil(len(tokens) / PAGE_SIZE)))
        batch = Batch.of([Row(0, "prefill", 0, tokens.tolist(), pages, True)])
        return model.forward(batch, model.new_cache(len(pages)), model.new_states(1))

    return Model(hidden, model.logits)


def cut_windows(folder: Path, text: str, length: int, count: int) -> Tensor:
    """[count, length], spread over the text."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text, verbose=False))
    if len(tokens) < length:
        raise SystemExit(f"the text has {len(tokens):,} tokens; give a longer --text or a shorter --window")
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    return windows[:: max(1, len(windows) // count)][:count]


def score(model: Model, truth: Model, true_hidden: list[Tensor], windows: Tensor) -> dict[str, float]:
    divergences, surprises = [], []
    for window, expected in zip(windows, true_hidden, strict=True):
        found = model.hidden(window)
        for start in range(0, len(window) - 1, BLOCK):
            following = window[start + 1 : start + 1 + BLOCK, None]
            block = slice(start, start + len(following))
            true_logprobs = truth.logits(expected[block]).log_softmax(-1)
            excess = true_logprobs - model.logits(found[block]).float().log_softmax(-1)
            divergences.append((true_logprobs.exp() * excess).sum(-1))
            surprises.append(excess.gather(1, following))
    divergence = float(torch.cat(divergences).mean())
    rise = math.exp(torch.cat(surprises).mean()) - 1
    return {"mean_kl": float(f"{divergence:.3g}"), "perplexity_rise_percent": round(100 * rise, 3)}


@torch.inference_mode()
def compare(folder: Path, file: Path | None, windows: Tensor, only: str, settings: dict[str, str]) -> None:
    truth = stock(folder)
    true_hidden = [truth.hidden(window) for window in windows]
    cases = {"transformers in bf16": partial(stock, folder, torch.bfloat16)}
    if file:
        cases |= {"GGUF": partial(ours, file, PLAIN, **settings), "GGUF in transformers": partial(stock, file)}
    for quantization in (None, "int8", "int4"):
        name = quantization or "16 bits"
        cases[name] = partial(ours, folder, PLAIN, quantization=quantization, **settings)
        cases[f"{name}, dot products"] = partial(ours, folder, WITH_DOT_PRODUCTS, quantization=quantization, **settings)
        if ISA.has_amx:
            cases[f"{name}, AMX"] = partial(ours, folder, ISA, dtype="bfloat16", quantization=quantization, **settings)
    for name, make in cases.items():
        if re.search(only, name):
            case = {"weights": name, "window": windows.shape[1], **(settings if make.func is ours else {})}
            print(json.dumps(case | score(make(), truth, true_hidden, windows)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--window", type=int, default=512, help="the tokens of a window, which is one prompt")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--kv-cache-dtype", default="auto", help="for vsgl's cases")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--only", default="", help="run the cases whose names match this")
    args = parser.parse_args()
    model_folder = fetch(args.model)
    prose = args.text.read_text("utf-8") if args.text else default_text()
    all_windows = cut_windows(model_folder, prose, args.window, args.windows)
    compare(model_folder, args.gguf, all_windows, args.only, {"kv_cache_dtype": args.kv_cache_dtype})
