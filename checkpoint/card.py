"""What a list of models says of each one. A card comes from the headers of the model's files, and keeps none open."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import (
    QUANTIZED_BYTES,
    GgufSize,
    bytes_per_weight,
    count_parameters,
    count_tower_parameters,
    gguf_bytes,
)
from vsgl.checkpoint.formats.format import FormatName, TensorLocation
from vsgl.checkpoint.formats.gguf_header import NATIVE_TYPES
from vsgl.checkpoint.formats.small_files import blaming
from vsgl.checkpoint.model_task import choose_task, usual_context_length
from vsgl.checkpoint.spec import ModelSpec, VisionSpec
from vsgl.protocol.status import ModelTask
from vsgl.runtime.config import EngineConfig

HELD_AS_STORED = {name for name, _, _ in NATIVE_TYPES.values()}
HELD_BITS = dict.fromkeys(["IQ2_XXS", "IQ2_XS", "IQ2_S"], 3.625) | dict.fromkeys(["IQ3_XXS", "IQ3_S"], 4.375)


@dataclass(frozen=True)
class ModelCard:
    path: Path  # This is what `Checkpoint` opens.
    spec: ModelSpec
    task: ModelTask
    context_length: int  # This is the default of `--context-length`.
    format: FormatName
    weight_type: str  # The type of most of its weights, such as BF16 or Q4_K.
    file_bytes: int
    modified: float  # In seconds since the epoch.
    gguf_held_bytes: int  # The `cpu` backend holds a GGUF file's tensors in this many.
    vision: VisionSpec | None = None  # This is None if the model reads only text.
    gguf_tower_bytes: int = 0  # The tensors of a projector are counted here instead.

    @property
    def parameters(self) -> int:
        return count_parameters(self.spec)

    def weight_bytes(self, config: EngineConfig, on_gpu: bool) -> float:
        """The memory that the weights take once they are loaded."""
        if self.format == "gguf":
            return gguf_bytes(GgufSize(self.gguf_held_bytes, self.parameters), config, on_gpu)
        return self.parameters * bytes_per_weight(self.spec, config, on_gpu)

    def tower_bytes(self, config: EngineConfig, on_gpu: bool) -> float:
        """The memory that the vision tower's weights take, from the first image on."""
        if not self.vision:
            return 0
        parameters = count_tower_parameters(self.spec, self.vision)
        # A tower is never rounded to fewer than 8 bits, and AWQ and its like leave it as floats.
        config = config.model_copy(update={"quantization": config.quantization and "int8"})
        if self.format == "gguf":
            return gguf_bytes(GgufSize(self.gguf_tower_bytes, parameters), config, on_gpu)
        unpacked = replace(self.spec, storage=replace(self.spec.storage, packing=None))
        return parameters * bytes_per_weight(unpacked, config, on_gpu)


def read_card(path: Path, task: ModelTask | None = None, mmproj: str | None = None) -> ModelCard:
    """`task` and `mmproj` are those flags. Raises a `ModelLoadError` if the headers show that the model cannot run."""
    checkpoint = Checkpoint(path, mmproj)
    spec = checkpoint.spec
    tower = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith("vision.")]
    tensors = [tensor for name, tensor in checkpoint.tensors.items() if not name.startswith("vision.")]
    weights_by_type: Counter[str] = Counter()
    for tensor in tensors:
        weights_by_type[tensor.dtype] += math.prod(tensor.shape)
    with blaming(checkpoint.origin):
        files = [file.stat() for file in {tensor.path for tensor in [*tensors, *tower]}]
        commonest = max(weights_by_type, key=weights_by_type.__getitem__)
    packing = spec.storage.packing
    purpose = choose_task(checkpoint, task)
    return ModelCard(
        path=path,
        spec=spec,
        task=purpose.task,
        context_length=usual_context_length(checkpoint, purpose),
        format=checkpoint.format.name,
        weight_type=("MXFP4" if packing.method == "mxfp4" else f"INT{packing.bits}") if packing else commonest,
        file_bytes=sum(file.st_size for file in files),
        modified=max(file.st_mtime for file in files),
        gguf_held_bytes=sum(map(_held_bytes, tensors)),
        vision=checkpoint.vision,
        gguf_tower_bytes=sum(map(_held_bytes, tower)),
    )


def _held_bytes(tensor: TensorLocation) -> int:
    if bits := HELD_BITS.get(tensor.dtype):
        return int(math.prod(tensor.shape) * bits / 8)
    if tensor.dtype in HELD_AS_STORED:
        return tensor.stop - tensor.start
    return int(math.prod(tensor.shape) * QUANTIZED_BYTES["int8"])
