"""The GGUF container: the header with which each file starts.

The `gguf` package has a reader, but it takes seconds and hundreds of megabytes for a large vocabulary, and it believes
whatever sizes a damaged header gives. This one checks each size against the file before it acts on it.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vsgl.checkpoint.formats.format import TensorLocation

MAGIC = b"GGUF"
VERSIONS = (2, 3)
# These are the types of a value in the header. The others are numbers, each given with its code for `struct`.
STRING, ARRAY = 8, 9
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
MAX_ITEMS = 2**22  # No vocabulary comes near this, and a longer list could take gigabytes.
MAX_STRING_BYTES = 2**26
MAX_AXES = 4
DEFAULT_ALIGNMENT = 32
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, TensorLocation]

    def required(self, key: str) -> Any:
        """The value of one of the architecture's keys, such as `block_count` for `qwen3.block_count`."""
        return self.metadata[self._full_key(key)]

    def optional(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(self._full_key(key), default)

    def _full_key(self, key: str) -> str:
        return f"{self.metadata.get('general.architecture')}.{key}"


def trained_dtype(matrix: TensorLocation) -> str:
    """A quantised file does not say what type its model had. Nearly all were trained in bf16."""
    return FLOAT_TYPES.get(matrix.dtype, "bfloat16")


def read_header(path: Path) -> GgufHeader:
    """Raises ValueError if the file is not GGUF, or is damaged."""
    with path.open("rb") as file:
        if not path.stat().st_size:
            raise ValueError("the file is empty")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _HeaderReader(path, data).header()


class _HeaderReader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.data = data
        self.offset = 0

    def header(self) -> GgufHeader:
        if self.data[: len(MAGIC)] != MAGIC:
            raise ValueError("that is no GGUF file; give one, or a folder of config.json and .safetensors files")
        self.offset = len(MAGIC)
        if (version := self.number("I")) not in VERSIONS:
            raise ValueError(f"GGUF version {version} is not supported; vsgl reads versions 2 and 3, little-endian")
        tensor_count = self.count("tensors")
        metadata = {self.string(): self.value(self.number("I")) for _ in range(self.count("metadata keys"))}
        entries = [self.tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r:.40}")
        data_start = self.offset + -self.offset % alignment
        tensors = {name: self.locate(name, shape, kind, data_start + offset) for name, shape, kind, offset in entries}
        if len(tensors) < len(entries):
            raise ValueError("two tensors have the same name")
        return GgufHeader(metadata, tensors)

    def tensor_entry(self) -> tuple[str, list[int], int, int]:
        """A tensor's name, shape, type, and offset from the end of the header."""
        name = self.string()
        if not 1 <= (axes := self.number("I")) <= MAX_AXES:
            raise ValueError(f"the tensor {name!r:.80} has {axes} axes")
        return name, self.numbers("Q", axes)[::-1], self.number("I"), self.number("Q")

    def locate(self, name: str, shape: list[int], type_number: int, start: int) -> TensorLocation:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # It is slow to import, and few models need it.

        if type_number not in GGML_QUANT_SIZES:
            raise ValueError(
                f"the tensor {name!r:.80} has the type {type_number}, which the gguf package does not know"
            )
        kind = GGMLQuantizationType(type_number)
        block_weights, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block_weights or not all(shape):
            raise ValueError(f"the tensor {name!r:.80} of shape {shape} does not fill whole blocks of {kind.name}")
        stop = start + math.prod(shape) // block_weights * block_bytes
        if stop > len(self.data):
            raise ValueError(
                f"the file is cut off or damaged: it has {len(self.data):,} bytes, but {name!r:.80} ends at {stop:,}"
            )
        return TensorLocation(self.path, start, stop, kind.name, shape)

    def value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self.items(kind, 1)[0]
        return self.items(self.number("I"), self.count("items in one list"))

    def items(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind not in NUMBER_CODES:
            raise ValueError(f"the header is damaged: a value before byte {self.offset:,} has the type {kind}")
        return self.numbers(NUMBER_CODES[kind], count)

    def count(self, what: str, most: int = MAX_ITEMS) -> int:
        if (count := int.from_bytes(self.take(8), "little")) > most:
            raise ValueError(f"the header is damaged: it claims {count:,} {what}")
        return count

    def string(self) -> str:
        return self.take(self.count("bytes in one string", MAX_STRING_BYTES)).decode(errors="replace")

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def take(self, size: int) -> bytes:
        start = self.offset
        self.offset += size
        if self.offset > len(self.data):
            raise ValueError(f"the file is cut off or damaged: its header goes on past its {len(self.data):,} bytes")
        return self.data[start : self.offset]
