"""From settings to a warm model: choosing the device and the kernels, and sizing the KV pool."""

import math
import sys
from pathlib import Path

import torch

from vsgl.protocol.child import log
from vsgl.protocol.config import PAGE_SIZE, EngineConfig
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import ModelInfo, Row
from vsgl.protocol.resources import free_memory, usable_cores
from vsgl.qwen3.batch import Batch
from vsgl.qwen3.config import read_config
from vsgl.qwen3.kernels import Kernels
from vsgl.qwen3.kernels.reference import TorchKernels
from vsgl.qwen3.loader import Loader
from vsgl.qwen3.model import Decoder
from vsgl.qwen3.weights import Weights

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(config: EngineConfig, checkpoint: Path) -> tuple[Decoder, ModelInfo]:
    shape = read_config(checkpoint)
    context_length = config.context_length or shape.context_length
    if context_length > shape.context_length:
        raise ModelLoadError(f"--context-length is {context_length:,}, but the model's is {shape.context_length:,}")
    device = choose_device(config)
    backend = config.backend if config.backend != "auto" else "cpu" if device.type == "cpu" else "torch"
    threads = min(config.threads or usable_cores(), torch.multiprocessing.cpu_count())
    kernels = make_kernels(backend, device, config.dtype, shape.dtype, threads)
    model = Loader(shape, Weights(checkpoint), kernels).decoder(progress=sys.stderr.isatty())
    # One token through everything, so that no request waits for the compiler.
    model.logits(model.forward(Batch.of([Row(0, 0, [0], [0], sample=True)]), model.new_cache(1)))
    pages = count_pages(config, model, context_length)
    return model, ModelInfo(str(device), backend, threads, shape.vocab_size, context_length, pages)


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "auto":
        if config.backend != "cpu" and torch.cuda.is_available():
            return torch.device("cuda")
        log.info("using the CPU, since %s", "--backend is cpu" if config.backend == "cpu" else "torch sees no CUDA GPU")
        return torch.device("cpu")
    if config.device != "cpu" and config.backend == "cpu":
        raise ModelLoadError(f"--backend cpu cannot run on --device {config.device}; use --backend torch")
    if not getattr(torch, config.device).is_available():
        raise ModelLoadError(f"--device is {config.device}, but torch sees no such device; use --device cpu")
    return torch.device(config.device)


def make_kernels(backend: str, device: torch.device, dtype: str, stored_dtype: str, threads: int) -> Kernels:
    asked = DTYPES.get(dtype)
    if backend == "cpu":
        from vsgl.qwen3.kernels.cpu import CpuKernels  # Only here, since numba is slow to import.

        if asked == torch.float32:  # 16-bit weights widen exactly, so they need no copy in fp32.
            return CpuKernels(threads, None, torch.float32)
        return CpuKernels(threads, asked, torch.float16)
    torch.set_num_threads(threads)
    if asked is None and device.type == "cpu":
        return TorchKernels(device, torch.float32, torch.float16)
    chosen = asked or DTYPES.get(stored_dtype, torch.float32)
    return TorchKernels(device, chosen, chosen)


def count_pages(config: EngineConfig, model: Decoder, context_length: int) -> int:
    kernels, heads = model.kernels, model.heads
    token_bytes = len(model.layers) * 2 * heads.kv * heads.dim * kernels.kv_dtype.itemsize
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
