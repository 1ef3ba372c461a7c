"""Choosing a worker's device and kernel backend, from the settings and from what the hardware can do."""

import logging
import os
from contextlib import nullcontext

import torch

from vsgl.kernels.cpu.amx_check import find_amx_fault
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.vector.target import ISA, Isa
from vsgl.kernels.interface import Kernels
from vsgl.kernels.reference import TorchKernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.compile_log import log_compiling
from vsgl.worker_proc.precision import choose_precision


def choose_device(config: EngineConfig, rank: int) -> torch.device:
    name = config.device
    gpus = torch.cuda.device_count()
    ranks = config.local_ranks
    if name == "auto" and config.backend == "cpu":
        name = "cpu"
    if name == "auto":
        if gpus < len(ranks):
            reason: str | None = f"torch sees {gpus} GPUs for {len(ranks)} ranks" if gpus else "torch sees no GPU"
        else:
            reason = _why_cuda_cannot_start()
        name = "cpu" if reason else "cuda"
        if reason and rank == ranks[0]:
            log.info("using the CPU, since %s", reason)
    if (name != "cpu" and config.backend == "cpu") or (name == "mps" and config.backend == "triton"):
        raise ModelLoadError(f"--backend {config.backend} cannot run on --device {name}; use --backend torch")
    if name == "cuda" and gpus < len(ranks):
        raise ModelLoadError(
            f"--device cuda needs a GPU for each of this host's {len(ranks)} ranks, but torch sees {gpus} GPUs; "
            "lower --tp or use --device cpu"
        )
    if name == "cuda" and (reason := _why_cuda_cannot_start()):
        raise ModelLoadError(f"--device is cuda, but {reason}; mend that or use --device cpu")
    if name == "cuda":
        torch.cuda.set_device(ranks.index(rank))
        return torch.device("cuda", ranks.index(rank))
    if not getattr(torch, name).is_available():
        raise ModelLoadError(f"--device is {name}, but torch sees no such device; use --device cpu")
    return torch.device(name)


def _why_cuda_cannot_start() -> str | None:
    """`device_count` asks NVML, which also counts the GPUs of a driver that is too old for torch's CUDA."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"CUDA cannot start ({error})"
    return None


def choose_backend(config: EngineConfig, device: torch.device, isa: Isa) -> str:
    """`triton` is not the default on CUDA until `scripts/gpu.sh` has passed on a GPU."""
    if config.backend != "auto":
        return config.backend
    return "cpu" if device.type == "cpu" and isa.converts_fp16 else "torch"


def default_dtype(config: EngineConfig, device: torch.device, stored_dtype: str, group: ProcessGroup) -> str:
    """The checkpoint's type, unless that is bf16 and a GPU can only emulate it, as those before Ampere do."""
    if config.dtype != "auto" or device.type != "cuda" or stored_dtype != "bfloat16":
        return stored_dtype
    # The ranks add up each other's activations, so one old GPU decides for all of them.
    is_old = not torch.cuda.is_bf16_supported(including_emulation=False)
    if not group.all_reduce(torch.tensor([float(is_old)], device=device)).item():
        return stored_dtype
    if not group.rank:
        log.info("using float16, since a GPU has no bfloat16; if the model overflows it, use --dtype float32")
    return "float16"


def for_encoder(config: EngineConfig, device: torch.device, isa: Isa = ISA) -> EngineConfig:
    """Encoders are published in fp32, and are bound by arithmetic. So by default they use bf16 where that is fast."""
    is_faster = choose_backend(config, device, isa) == "cpu" and (isa.has_amx or isa.has_fast_bf16_dot)
    return config.model_copy(update={"dtype": "bfloat16"}) if config.dtype == "auto" and is_faster else config


def make_kernels(
    config: EngineConfig,
    device: torch.device,
    stored_dtype: str,
    threads: int,
    is_quantized: bool = False,
    isa: Isa = ISA,
    is_first_on_host: bool = True,
) -> Kernels:
    """Choose the backend and the precision. Everything else learns of both from the result."""
    backend = choose_backend(config, device, isa)
    is_quantized = is_quantized or bool(config.quantization)
    if backend == "cpu" and config.dtype != "float32" and isa.has_amx:  # The exact mode has no use for AMX.
        isa = _check_amx(isa, threads, is_quantized and config.dtype == "bfloat16", is_first_on_host)
    else:
        isa = isa.without_amx()
    precision = choose_precision(config, backend, device, stored_dtype, isa)
    if backend == "cpu":
        # Without F16C, compiling a kernel that converts fp16 kills the process. Quantised weights have fp16 scales.
        may_have_fp16 = precision.kv != torch.float32 or stored_dtype == "float16" or is_quantized
        if may_have_fp16 and not isa.converts_fp16:
            raise ModelLoadError("--backend cpu needs F16C instructions that this CPU lacks; use --backend torch")
        return CpuKernels(threads, precision, isa.has_amx)
    if config.backend == "auto" and device.type == "cpu":
        log.warning("using the slower torch backend, since the cpu backend needs F16C instructions that this CPU lacks")
    torch.set_num_threads(threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN makes a new plan for each length of KV, so in every step.
    if is_quantized:
        log.warning("the %s backend holds quantised weights widened, so they save no memory", backend)
    kernels = TorchKernels(device, precision)
    return _with_triton(kernels) if backend == "triton" else kernels


def _check_amx(isa: Isa, threads: int, widens: bool, is_first_on_host: bool) -> Isa:
    with log_compiling() if is_first_on_host else nullcontext():
        fault = find_amx_fault(threads, widens)
    if fault:
        log.warning("not using this CPU's AMX, since %s", fault)
        return isa.without_amx()
    level = logging.INFO if is_first_on_host else logging.DEBUG
    log.log(level, "using AMX, which has passed its check against the vector kernels")
    return isa


def _with_triton(plain: TorchKernels) -> Kernels:
    if plain.device.type == "cpu":  # Unless on a GPU.
        if plain.dtype == torch.bfloat16:
            raise ModelLoadError(
                "on a CPU Triton runs in its interpreter, whose bfloat16 is wrong; use float32 or float16"
            )
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        from vsgl.kernels.triton.backend import TritonKernels  # Triton is optional, so it is imported only here.
    except ModuleNotFoundError as error:
        raise ModelLoadError(f"--backend triton needs {error.name}; install vsgl with its gpu extra") from None
    return TritonKernels(plain)
