"""The `quantization_config` of `config.json`: how a safetensors checkpoint stores weights that are not floats."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from vsgl.protocol.validation import JsonObject

ADVICE = "use a GGUF, AWQ, GPTQ, compressed-tensors or block-FP8 checkpoint, or the unquantised one"
BITS = (4, 8)


class Packing(BaseModel):
    """Weights that are stored as small integers. `qwen3/packed_weights.py` reads them."""

    model_config = ConfigDict(frozen=True)

    method: Literal["awq", "gptq", "compressed-tensors"]
    bits: PositiveInt  # Some layers may have another width, which their tensors' shapes then show.
    group_size: int = -1  # The inputs that share a scale. -1 means a whole row.
    zero_bias: int = 0  # This is added to each stored zero point.
    reorders_inputs: bool = False  # Whether a group's inputs may be scattered, as with GPTQ's `desc_act`.


def parse_quantization(raw: JsonObject) -> JsonObject:
    """The fields of `ModelConfig` that say how the weights are stored. Raises ValueError for an unknown way."""
    if "quantization_config" not in raw:
        if isinstance(raw.get("quantization"), dict):
            raise ValueError(f"quantization in MLX's format is not supported; {ADVICE}")
        return {}
    given = raw["quantization_config"]
    match method := given.get("quant_method"):
        case "fp8":
            if not given.get("weight_block_size"):
                raise ValueError(f"FP8 with no weight_block_size is not supported; {ADVICE}")
            return {"weight_block_size": given["weight_block_size"]}
        case "awq":
            _require("AWQ", "version", str(given.get("version") or given.get("format") or "gemm").lower(), ["gemm"])
            _require("AWQ", "bits", given.get("bits", 4), [4])
            return {"packing": {"method": method, "bits": 4, "group_size": given.get("group_size", 128)}}
        case "gptq":
            return {"packing": _gptq(given)}
        case "compressed-tensors":
            return {"packing": _compressed_tensors(given)}
    raise ValueError(f"quant_method {method!r} is not supported; {ADVICE}")


def _gptq(given: JsonObject) -> JsonObject:
    version = given.get("checkpoint_format") or given.get("format") or "gptq"
    _require("GPTQ", "checkpoint_format", "marlin" if given.get("is_marlin_format") else version, ["gptq", "gptq_v2"])
    _require("GPTQ", "bits", given["bits"], BITS)
    return {
        "method": "gptq",
        "bits": given["bits"],
        "group_size": given.get("group_size", -1),
        "zero_bias": int(version == "gptq"),
        "reorders_inputs": bool(given.get("desc_act")),
    }


def _compressed_tensors(given: JsonObject) -> JsonObject:
    """Any scheme for the activations or the KV is left out, since vsgl has its own."""
    name = "compressed-tensors"
    if given.get("transform_config"):
        raise ValueError(f"{name} with a transform_config is not supported; {ADVICE}")
    _require(name, "sparsity format", (given.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    bits = [8]
    for scheme in given["config_groups"].values():
        weights = scheme["weights"]
        _require(name, "format", scheme.get("format") or given["format"], ["pack-quantized", "int-quantized"])
        _require(name, "type", weights.get("type", "int"), ["int"])
        _require(name, "strategy", weights["strategy"], ["group", "channel"])
        _require(name, "num_bits", weights["num_bits"], BITS)
        bits.append(weights["num_bits"])
    return {"method": name, "bits": min(bits)}


def _require(method: str, key: str, value: Any, allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(f"{method} with {key} {value!r} is not supported; it must be {' or '.join(map(str, allowed))}")
