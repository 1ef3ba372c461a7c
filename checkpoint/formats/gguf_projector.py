"""A vision tower in GGUF, as the spec has it. llama.cpp keeps one in a file of its own, the projector or `mmproj`.

Ollama's files have the same keys under the model's architecture, so such a file is its own projector. The keys and the
names here are those that towers share. A family's `GgufProjector` reads its own.
"""

import re
from dataclasses import dataclass, replace

from vsgl.checkpoint.families import PROJECTORS
from vsgl.checkpoint.families.family import GgufProjector
from vsgl.checkpoint.formats.format import TensorLocation
from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.checkpoint.formats.gguf_tensors import rounded_types
from vsgl.checkpoint.spec import VisionSpec
from vsgl.protocol.validation import JsonObject

ARCHITECTURE = "clip"
TOWER_PREFIXES = ("v.", "mm.")
PATCHES = "vision.patches.weight"
# A tensor's name has a layer's number or not, a module, and the part. The weights of a second frame end in ".1".
TENSOR_NAME = re.compile(r"(?:v\.blk\.(\d+)\.)?(.*)(\.weight|\.bias|(?<=patch_embd)\.weight\.1)")
OUTER_NAMES = {"v.patch_embd": "patches", "v.position_embd": "positions", "v.post_ln": "norm"}
LAYER_NAMES = {
    "attn_q": "attention.query",
    "attn_k": "attention.key",
    "attn_v": "attention.value",
    "attn_qkv": "attention.qkv",
    "attn_out": "attention.output",
    "ln1": "attention.norm",
    "ffn_up": "ffn.up",
    "ffn_down": "ffn.down",
    "ln2": "ffn.norm",
}
SWAPPED_NAMES = {"ffn_up": "ffn.down", "ffn_down": "ffn.up"}
REQUIRED_KEYS = {
    "vision.block_count": "num_hidden_layers",
    "vision.embedding_length": "hidden_size",
    "vision.attention.head_count": "num_attention_heads",
    "vision.patch_size": "patch_size",
}


@dataclass(frozen=True)
class Tower:
    spec: VisionSpec
    tensors: dict[str, TensorLocation]  # By their names in the spec.


def may_have_projector(model: GgufHeader) -> bool:
    """Most `llama` files are text models, and only the vocabulary tells them from the others."""
    tokens = model.metadata.get("tokenizer.ggml.tokens", ())
    return any(kind.image_token in tokens for kind in _kinds_for(model))


def has_own_tower(model: GgufHeader) -> bool:
    return any(name.startswith(TOWER_PREFIXES) for name in model.tensors)


def read_tower(header: GgufHeader, model: GgufHeader) -> Tower:
    """`header` is the projector's, or is `model` itself. Raises ValueError or KeyError if it cannot serve the model."""
    kind = _kind_of(header, model)
    tokens = list(model.metadata["tokenizer.ggml.tokens"])
    if kind.image_token not in tokens:
        raise ValueError(f"it is for a model that has the token {kind.image_token}, which this model lacks")
    stored = {name: one for name, one in header.tensors.items() if name.startswith(TOWER_PREFIXES)}
    rounded_types(GgufHeader({}, stored))  # This refuses a type that cannot be read.
    tensors = _named_tensors(stored, kind, header)
    outputs = tensors["vision.projector.down.weight"].shape[0]
    if outputs != (hidden := model.required("embedding_length")):
        raise ValueError(f"it is for a model whose hidden size is {outputs}, but this model's is {hidden}")
    config = {name: header.required(key) for key, name in REQUIRED_KEYS.items()} | {
        "intermediate_size": tensors["vision.layers.0.ffn.up.weight"].shape[0],
        "num_position_embeddings": tensors["vision.positions.weight"].shape[0],
        "image_token_id": tokens.index(kind.image_token),
    }
    spec = kind.read_vision(header, config)
    patches = tensors[PATCHES]
    if spec.frames > 1 and f"{PATCHES}.1" not in tensors:  # GGUF allows four axes, so Ollama joins two of the five.
        tensors[PATCHES] = replace(patches, shape=[patches.shape[0] // 3, 3, *patches.shape[1:]])
    return Tower(replace(spec, processor=spec.processor | _normalization(header)), tensors)


def _kinds_for(model: GgufHeader) -> list[GgufProjector]:
    return [kind for kind in PROJECTORS if model.metadata.get("general.architecture") in kind.architectures]


def _kind_of(header: GgufHeader, model: GgufHeader) -> GgufProjector:
    architecture = model.metadata["general.architecture"]
    if not (kinds := _kinds_for(model)):
        raise ValueError(f"vsgl runs no vision tower with a {architecture} model")
    if header is model and has_own_tower(model):
        return kinds[0]
    if header.metadata.get("general.architecture") != ARCHITECTURE:
        raise ValueError("that is not a vision projector, whose file usually has mmproj in its name")
    name = header.optional("projector_type") or header.optional("vision.projector_type")
    if not (kind := next((kind for kind in kinds if kind.name == name), None)):
        names = " or ".join(kind.name for kind in kinds)
        raise ValueError(f"its type is {name!r:.80}, but with a {architecture} model vsgl runs only {names}")
    if not header.optional("use_gelu"):
        raise ValueError("a tower whose activation is not GELU is not supported")
    return kind


def _named_tensors(
    stored: dict[str, TensorLocation], kind: GgufProjector, header: GgufHeader
) -> dict[str, TensorLocation]:
    layer_names = LAYER_NAMES | kind.layer_names
    outer_names = OUTER_NAMES | kind.outer_names
    up = stored.get("v.blk.0.ffn_up.weight")
    if up and up.shape[-1] != header.required("vision.embedding_length"):  # Older converters swapped these two names.
        layer_names |= SWAPPED_NAMES
    tensors = {}
    for name, tensor in stored.items():
        layer, module, part = found.groups() if (found := TENSOR_NAME.fullmatch(name)) else (None, "", "")
        if layer is None and module in outer_names:
            tensors[f"vision.{outer_names[module]}{part}"] = tensor
        elif layer and module in layer_names and int(layer) < header.required("vision.block_count"):
            tensors[f"vision.layers.{layer}.{layer_names[module]}{part}"] = tensor
        else:
            raise ValueError(f"it has the tensor {name!r:.80}, for which vsgl's vision tower has no place")
    return tensors


def _normalization(header: GgufHeader) -> JsonObject:
    """The file has each number as the nearest fp32."""
    given = {key: header.optional(f"vision.{key}") for key in ("image_mean", "image_std")}
    if any(values and len(values) != 3 for values in given.values()):
        raise ValueError("its image_mean and image_std must each have three numbers")
    return {key: [round(value, 7) for value in values] for key, values in given.items() if values}
