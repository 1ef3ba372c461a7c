"""What a family's file declares. Nothing outside that file asks which family a model belongs to."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from vsgl.checkpoint.config.sampling import Default
from vsgl.checkpoint.formats.format import Conventions, TensorLocation
from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.checkpoint.formats.gguf_layouts import DECODER, GgufLayout
from vsgl.checkpoint.spec import ModelSpec, VisionSpec
from vsgl.protocol.validation import JsonObject


@dataclass(frozen=True)
class GgufArchitecture:
    """A family as GGUF has it. The header is translated into a `config.json`, which the family then reads as usual.

    `formats/gguf_config.py` and `formats/gguf_layouts.py` know the keys and the tensors that architectures share.
    """

    name: str  # The value of `general.architecture`.
    model_type: str
    layout: GgufLayout = DECODER
    has_experts: bool | None = False  # With None, the header says whether it has.
    conventions: Conventions = field(default_factory=Conventions)
    embedder_suffix: str | None = None  # An embedder needs this token after a text, even if its file does not say so.
    has_layers_without_heads: bool = False  # If so, a list that gives a size for each layer may have zeros.
    sizes_by_layer: tuple[str, ...] = ()  # These sizes may differ between the layers, and `own_config` reads them.
    # Given the header and what the shared keys say, this gives the rest of the config. It reads `own_keys`.
    own_config: Callable[[GgufHeader, JsonObject], JsonObject] = lambda header, config: {}
    own_keys: tuple[str, ...] = ()
    # Given the header, this gives the tokenizer's keys that some converters leave out or get wrong.
    tokenizer_keys: Callable[[GgufHeader], JsonObject] = lambda header: {}
    # Given a tensor and its name within a block, this gives both as the spec has them, or None for a shared tensor.
    own_tensor: Callable[[str, TensorLocation], tuple[str, TensorLocation] | None] = lambda name, tensor: None


@dataclass(frozen=True)
class GgufProjector:
    """A family's vision tower as GGUF has it. `formats/gguf_projector.py` knows what towers share."""

    name: str  # The value of `clip.projector_type`.
    architectures: tuple[str, ...]  # Those of the models that it is for.
    image_token: str
    read_vision: Callable[[GgufHeader, JsonObject], VisionSpec]  # It is given the header and what the shared keys say.
    # These map its own modules, outside the layers and within one, to the ends of their names in the spec.
    outer_names: dict[str, str]
    layer_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # The values of `model_type` in config.json.
    # This raises ValueError for what the decoder cannot run, and KeyError for a key that is missing.
    read_config: Callable[[JsonObject], ModelSpec]
    gguf: tuple[GgufArchitecture, ...] = ()
    projector: GgufProjector | None = None
    # Given the names in a checkpoint's safetensors, this maps parts of the spec's tensor names to those. They are
    # replaced in this order.
    tensor_names: Callable[[Collection[str]], dict[str, str]] = lambda stored: {}
    # These are from its model cards. If a family can think, they are those for thinking, which its templates do unless
    # told otherwise. The penalties are left out, since they differ between the models of one family.
    sampling: dict[str, Default] = field(default_factory=dict)


def prefix_of(ending: str, stored: Collection[str]) -> str:
    """What comes before this ending in a stored tensor's name. It depends on the class that saved the model."""
    return next((name.removesuffix(ending) for name in stored if name.endswith(ending)), "")
