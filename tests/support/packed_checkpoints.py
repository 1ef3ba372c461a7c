"""AWQ, GPTQ and compressed-tensors checkpoints, packed by a naive writer, and the floats that they stand for."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import copy_checkpoint, edit_json


def compressed_tensors(bits, group_size, format="pack-quantized", **weights):
    weights = {"num_bits": bits, "strategy": "group" if group_size else "channel", "group_size": group_size} | weights
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": {"weights": weights}}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
CONFIGS = {
    "awq": {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 64},
    "gptq": GPTQ,
    "gptq, desc_act": GPTQ | {"desc_act": True},
    "gptq, desc_act, groups of 16": GPTQ | {"desc_act": True, "group_size": 16},
    "gptq v2, 8 bits, whole rows": GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "compressed-tensors": compressed_tensors(4, 32),
    "compressed-tensors, asymmetric, actorder": compressed_tensors(4, 64, symmetric=False, actorder="group"),
    "compressed-tensors, 8 bits, asymmetric": compressed_tensors(8, 128, symmetric=False),
    "compressed-tensors, int8": compressed_tensors(8, None, "int-quantized"),
    "compressed-tensors, int8, asymmetric": compressed_tensors(8, None, "int-quantized", symmetric=False),
}


def pack_words(values, bits, order=None):
    """Pack the last axis into int32s, from the low bits up."""
    fields = values.reshape(*values.shape[:-1], -1, 32 // bits)[..., order or slice(None)].astype(np.uint32)
    return sum(fields[..., i] << (i * bits) for i in range(32 // bits)).view(np.int32)


def random_layer(config, outputs, inputs, random):
    """A layer's tensors by the last part of their names, and its weight."""
    method = config["quant_method"]
    scheme = config["config_groups"]["0"]["weights"] if "config_groups" in config else config
    bits = scheme.get("bits") or scheme["num_bits"]
    size = max(0, scheme["group_size"] or 0) or inputs
    is_symmetric = method == "compressed-tensors" and scheme.get("symmetric", True)
    is_scattered = scheme.get("desc_act") or scheme.get("actorder")
    group = random.permutation(inputs) // size if is_scattered else np.arange(inputs) // size
    codes = random.integers(0, 2**bits, (outputs, inputs))
    zeros = 2 ** (bits - 1) + random.integers(-2, 3, (outputs, group.max() + 1)) * (not is_symmetric)
    scales = (random.uniform(0.1, 0.4, zeros.shape) / 2**bits).astype(np.float16)
    weight = ((codes - zeros[:, group]) * scales[:, group]).astype(np.float32)
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {
            "qweight": pack_words(codes.T, 4, order),
            "qzeros": pack_words(zeros.T, 4, order),
            "scales": scales.T,
        }
    elif method == "gptq":
        stored_zeros = pack_words(zeros.T - ("checkpoint_format" not in config), bits)
        tensors = {"qweight": pack_words(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T}
        tensors |= {"g_idx": group.astype(np.int32), "bias": np.zeros(outputs, np.float16)}
    elif config["format"] == "int-quantized":
        tensors = {"weight": (codes - 128).astype(np.int8), "weight_scale": scales, "input_scale": scales[0]}
        tensors |= {} if is_symmetric else {"weight_zero_point": (zeros - 128).astype(np.int8)}
    else:
        tensors = {"weight_packed": pack_words(codes, bits), "weight_scale": scales}
        tensors |= {"weight_shape": np.array([outputs, inputs])}
        tensors |= {} if is_symmetric else {"weight_zero_point": pack_words(zeros.T, bits).T}
        tensors |= {"weight_g_idx": group.astype(np.int32)} if is_scattered else {}
    return {name: torch.from_numpy(array.copy()) for name, array in tensors.items()}, torch.from_numpy(weight)


def write_packed(source, folder, config):
    """Returns a quantised checkpoint, and one of floats. As is usual, the embedding, head and routers stay floats."""
    random = np.random.default_rng(0)
    packed, wide = (load_file(source / "model.safetensors") for _ in range(2))
    for name in [name for name in wide if name.endswith("_proj.weight")]:
        tensors, wide[name] = random_layer(config, *packed.pop(name).shape, random)
        packed = {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()} | packed
    for name, tensors in {"packed": packed, "wide": wide}.items():
        save_file(tensors, copy_checkpoint(source, folder / name) / "model.safetensors", {"format": "pt"})
    edit_json(folder / "packed/config.json", quantization_config=config)
    return folder / "packed", folder / "wide"
