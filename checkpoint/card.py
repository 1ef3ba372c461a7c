"""What a list of models says of each one. A card comes from the headers of the model's files, and keeps none open."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import QUANTIZED_BYTES, GgufSize, bytes_per_weight, count_parameters, gguf_bytes
from vsgl.checkpoint.formats.format import FormatName, TensorLocation
from vsgl.checkpoint.formats.gguf_header import NATIVE_TYPES
from vsgl.checkpoint.formats.small_files import blaming
from vsgl.checkpoint.model_task import choose_task, usual_context_length
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.status import ModelTask
from vsgl.runtime.config import EngineConfig

HELD_AS_STORED = {name for name, _, _ in NATIVE_TYPES.values()}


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

    @property
    def parameters(self) -> int:
        return count_parameters(self.spec)

    def weight_bytes(self, config: EngineConfig, on_gpu: bool) -> float:
        """The memory that the weights take once they are loaded."""
        if self.format == "gguf":
            return gguf_bytes(GgufSize(self.gguf_held_bytes, self.parameters), config, on_gpu)
        return self.parameters * bytes_per_weight(self.spec, config, on_gpu)


def read_card(path: Path, task: ModelTask | None = None) -> ModelCard:
    """`task` is the value of `--task`. Raises a `ModelLoadError` if the headers show that the model cannot run."""
    checkpoint = Checkpoint(path)
    spec = checkpoint.spec
    tensors = checkpoint.tensors.values()
    weights_by_type: Counter[str] = Counter()
    for tensor in tensors:
        weights_by_type[tensor.dtype] += math.prod(tensor.shape)
    with blaming(checkpoint.origin):
        files = [file.stat() for file in {tensor.path for tensor in tensors}]
        commonest = max(weights_by_type, key=weights_by_type.__getitem__)
    packing = spec.storage.packing
    purpose = choose_task(checkpoint, task)
    return ModelCard(
        path=path,
        spec=spec,
        task=purpose.task,
        context_length=usual_context_length(checkpoint, purpose),
        format=checkpoint.format.name,
        weight_type=f"INT{packing.bits}" if packing else commonest,
        file_bytes=sum(file.st_size for file in files),
        modified=max(file.st_mtime for file in files),
        gguf_held_bytes=sum(map(_held_bytes, tensors)),
    )


def _held_bytes(tensor: TensorLocation) -> int:
    if tensor.dtype in HELD_AS_STORED:
        return tensor.stop - tensor.start
    return int(math.prod(tensor.shape) * QUANTIZED_BYTES["int8"])
