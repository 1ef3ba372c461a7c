"""From settings to a warm model: choosing the device and the kernels, and sizing the KV pool."""

import math
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from vsgl.protocol.child import log
from vsgl.protocol.config import PAGE_SIZE, EngineConfig
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import ModelInfo, Row
from vsgl.protocol.resources import free_memory, usable_cores
from vsgl.qwen3.batch import Batch
from vsgl.qwen3.config import read_config, read_diffusion
from vsgl.qwen3.kernels import Kernels
from vsgl.qwen3.kernels.cpu import CpuKernels
from vsgl.qwen3.kernels.cpu.linear import rounded
from vsgl.qwen3.kernels.reference import TorchKernels
from vsgl.qwen3.loader import Loader
from vsgl.qwen3.model import Decoder
from vsgl.qwen3.sharding import Group
from vsgl.qwen3.weights import Weights
from vsgl.worker_proc.collectives import join_group
from vsgl.worker_proc.sampler import warm_up

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BITS = {"int8": 8, "int4": 4}


def load(
    config: EngineConfig, checkpoint: Path, rank: int = 0, meeting: Path = Path(), pages: int | None = None
) -> tuple[Decoder, ModelInfo]:
    """`meeting` is a folder in which the ranks find each other. `pages` is an earlier pool's size, to keep."""
    shape = read_config(checkpoint)
    diffusion = read_diffusion(checkpoint, shape)
    context_length = config.context_length or shape.context_length
    if context_length > shape.context_length:
        raise ModelLoadError(f"--context-length is {context_length:,}, but the model's is {shape.context_length:,}")
    device = choose_device(config, rank)
    backend = config.backend if config.backend != "auto" else "cpu" if device.type == "cpu" else "torch"
    threads = max(1, min(config.threads or usable_cores(), torch.multiprocessing.cpu_count()) // config.ranks)
    kernels = make_kernels(backend, device, config, shape.dtype, threads)
    group = join_group(rank, config.ranks, meeting, device, config.collectives)
    loader = Loader(
        shape, Weights(checkpoint, shape.family.tensor_names, shape.weight_block_size), kernels, group, config
    )
    model = loader.decoder(progress=rank == 0 and sys.stderr.isatty())
    time_one_token(model)  # So that no request waits for the compiler.
    warm_up()
    token_seconds = time_one_token(model)
    pages = pages or count_pages(config, model, group, context_length)
    sizes = shape.vocab_size, context_length, pages, shape.num_experts
    return model, ModelInfo(device.type, backend, threads, *sizes, token_seconds, diffusion)


def time_one_token(model: Decoder) -> float:
    started = time.perf_counter()
    model.logits(model.forward(Batch.of([Row(0, 0, [0], [0], sample=True)]), model.new_cache(1))).cpu()
    model.tally.take()
    return time.perf_counter() - started


def choose_device(config: EngineConfig, rank: int) -> torch.device:
    name, gpus = config.device, torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if config.backend != "cpu" and gpus >= config.ranks else "cpu"
        if name == "cpu" and config.backend != "cpu" and rank == 0:
            log.info(
                "using the CPU, since torch sees %s", f"{gpus} GPUs for {config.ranks} ranks" if gpus else "no GPU"
            )
    if name != "cpu" and config.backend == "cpu":
        raise ModelLoadError(f"--backend cpu cannot run on --device {name}; use --backend torch")
    if not getattr(torch, name).is_available():
        raise ModelLoadError(f"--device is {name}, but torch sees no such device; use --device cpu")
    if name != "cuda":
        return torch.device(name)
    if gpus < config.ranks:
        raise ModelLoadError(f"--tp is {config.ranks}, but there are {gpus} GPUs; use --tp {gpus} or --device cpu")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def make_kernels(backend: str, device: torch.device, config: EngineConfig, stored_dtype: str, threads: int) -> Kernels:
    asked, bits = DTYPES.get(config.dtype), BITS.get(config.quantization or "")
    if backend == "cpu":
        if asked == torch.float32:  # 16-bit weights widen exactly, so they need no copy in fp32.
            return CpuKernels(threads, None, torch.float32, bits)
        return CpuKernels(threads, asked, torch.float16, bits)
    torch.set_num_threads(threads)
    if asked is None and device.type == "cpu":
        kernels = TorchKernels(device, torch.float32, torch.float16)
    else:
        chosen = asked or DTYPES.get(stored_dtype, torch.float32)
        kernels = TorchKernels(device, chosen, chosen)
    return replace(kernels, rounded=partial(rounded, bits=bits)) if bits else kernels


def count_pages(config: EngineConfig, model: Decoder, group: Group, context_length: int) -> int:
    kernels, heads = model.kernels, model.heads
    # CPU ranks draw on one memory, and GPU ranks each on their own.
    kv_heads = int(group.all_reduce(torch.tensor([float(heads.kv)]))) if kernels.device.type == "cpu" else heads.kv
    token_bytes = len(model.layers) * 2 * kv_heads * heads.dim * kernels.kv_dtype.itemsize
    free = torch.cuda.mem_get_info(kernels.device)[0] if kernels.device.type == "cuda" else free_memory()
    room = free // token_bytes
    tokens = config.kv_cache_tokens or max(PAGE_SIZE, room // 2)
    if tokens > room:
        raise ModelLoadError(
            f"a KV cache of {tokens:,} tokens needs {tokens * token_bytes / 1e9:,.1f} GB, "
            f"but {free / 1e9:,.1f} GB is free; lower --kv-cache-tokens or use a smaller model"
        )
    if config.kv_cache_tokens:
        return tokens // PAGE_SIZE
    return min(tokens // PAGE_SIZE, config.max_concurrent * math.ceil(context_length / PAGE_SIZE))
