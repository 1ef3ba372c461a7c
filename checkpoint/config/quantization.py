"""The `quantization_config` of `config.json`: how a safetensors checkpoint stores weights that are not floats."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from vsgl.protocol.validation import JsonObject

ADVICE = "use a GGUF, AWQ, GPTQ, compressed-tensors or block-FP8 checkpoint, or the unquantised one"
BITS = (4, 8)
# ModelOpt, and the first releases of AutoGPTQ and AutoAWQ, describe their weights only in a file beside `config.json`.
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
# AutoRound writes the tensors of other methods. Each of its `packing_format`s is given in that method's terms.
AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": {"quant_method": "gptq", "checkpoint_format": "gptq"},
    "auto_round:gptqmodel": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:auto_awq": {"quant_method": "awq", "version": "gemm"},
}
ROTATION_KEYS = ("rotation_config", "hadamard_config", "transform_config")  # The inputs would have to be rotated too.


class Packing(BaseModel):
    """Weights that are stored as small integers. `qwen3/sources/packed.py` reads them."""

    model_config = ConfigDict(frozen=True)

    method: Literal["awq", "gptq", "compressed-tensors", "mxfp4"]  # The last is only for gpt-oss's experts.
    bits: PositiveInt  # Some layers may have another width, which their tensors' shapes then show.
    group_size: int = -1  # The inputs that share a scale. -1 means a whole row.
    zero_bias: int = 0  # This is added to each stored zero point.
    reorders_inputs: bool = False  # Whether a group's inputs may be scattered, as with GPTQ's `desc_act`.


@dataclass(frozen=True)
class Storage:
    """What the config says about the numbers in which the weights are stored."""

    dtype: str | None  # The type of the floats, if it is given.
    fp8_block: tuple[int, int] | None  # The outputs and inputs of a block of FP8 weights, which share a scale.
    packing: Packing | None


def parse_quantization(raw: JsonObject) -> JsonObject:
    """The fields of `DecoderConfig` that say how the weights are stored. Raises ValueError for an unknown way."""
    if "quantization_config" not in raw:
        if isinstance(raw.get("quantization"), dict):
            raise ValueError(f"quantization in MLX's format is not supported; {ADVICE}")
        return {}
    given = raw["quantization_config"]
    if rotations := [key for key in ROTATION_KEYS if given.get(key)]:
        raise ValueError(f"{given.get('quant_method')} with a {rotations[0]} is not supported; {ADVICE}")
    if given.get("quant_method") == "auto-round":
        given = given | _auto_round(given)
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


def check_side_file(described: JsonObject) -> None:
    """This is for a checkpoint whose `config.json` does not say that it is quantised."""
    if "quantization" not in described:
        raise ValueError(f"the weights are quantised, but config.json has no quantization_config; {ADVICE}")
    # ModelOpt names no algorithm if it has left the weights alone, and has only measured scales for the KV.
    if algorithm := described["quantization"]["quant_algo"]:
        raise ValueError(f"ModelOpt's {algorithm} is not supported; {ADVICE}")


def _auto_round(given: JsonObject) -> JsonObject:
    backend = given.get("backend", "")  # Early releases gave the format under this name.
    packing = given.get("packing_format") or (backend if backend.startswith("auto_round") else "auto_round:auto_gptq")
    _require("AutoRound", "packing_format", packing, AUTO_ROUND_FORMATS)
    _require("AutoRound", "data_type", given.get("data_type", "int"), ["int"])
    for layer in (given.get("extra_config") or {}).values():
        _require("AutoRound", "bits", layer.get("bits", 4), [*BITS, 16, 32])
    return AUTO_ROUND_FORMATS[packing]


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
