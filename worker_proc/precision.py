"""Choosing a model's `Precision`, from the settings, the checkpoint's type and what the hardware does quickly."""

from dataclasses import replace

import torch

from vsgl.kernels.cpu.vector.target import Isa
from vsgl.kernels.precision import InputTypes, Precision
from vsgl.protocol.errors import ModelLoadError
from vsgl.runtime.config import EngineConfig

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_precision(
    config: EngineConfig, backend: str, device: torch.device, stored_dtype: str, isa: Isa
) -> Precision:
    asked = DTYPES.get(config.dtype)  # It is None for "auto".
    stored = DTYPES.get(stored_dtype, torch.float32)
    precision = _for_cpu_backend(asked, stored, isa) if backend == "cpu" else _for_torch(asked, stored, device)
    if config.kv_cache_dtype == "int8":
        if backend != "cpu":
            raise ModelLoadError(f"--kv-cache-dtype int8 needs the cpu backend, but this is {backend}; leave it out")
        precision = replace(precision, kv=torch.int8)
    # A weight that will be rounded to another type is first widened to fp32, so that it is rounded only once.
    stays_bf16 = asked in (None, torch.bfloat16) and not config.quantization
    fp8_as = torch.bfloat16 if stays_bf16 else torch.float32
    return replace(precision, fp8_as=fp8_as, quantization=config.quantization)


def _for_cpu_backend(asked: torch.dtype | None, stored: torch.dtype, isa: Isa) -> Precision:
    """Activations are rounded to bf16, or for 8-bit weights to int8, only where a dot product makes that pay.

    Likewise attention is in integers only on x86. NEON multiplies int16 no faster than floats. Quantised weights use
    AMX only if bf16 is asked for, since that slows one stream down by as much as it speeds a prefill up.
    """
    if asked == torch.float32:  # 16-bit weights widen exactly, so they need no copy in fp32.
        return Precision()
    has_bf16_products = isa.has_fast_bf16_dot or isa.has_amx
    inputs = InputTypes(
        bf16_weights=torch.bfloat16 if (asked or stored) == torch.bfloat16 and has_bf16_products else torch.float32,
        byte_weights=torch.int8 if isa.has_int8_dot else torch.int16,
        narrow_weights=torch.int8,
        widens_to_bf16=isa.has_amx and asked == torch.bfloat16,
    )
    return Precision(weights=asked, kv=torch.int16 if isa.has("avx2") else torch.float16, inputs=inputs)


def _for_torch(asked: torch.dtype | None, stored: torch.dtype, device: torch.device) -> Precision:
    if asked is None and device.type == "cpu":
        return Precision(weights=torch.float32, kv=torch.float16)
    return Precision(weights=asked or stored, kv=asked or stored)
