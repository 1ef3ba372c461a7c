"""The GGUF container: the header with which each file starts.

The `gguf` package has a reader, but it takes seconds and hundreds of megabytes for a large vocabulary, and it believes
whatever sizes a damaged header gives. This one checks each size against the file before it acts on it.
"""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from vsgl.checkpoint.formats.format import TensorLocation

MAGIC = b"GGUF"
VERSIONS = (2, 3)
# These are the types of a value in the header. The others are numbers, each given with its code for `struct`.
STRING, ARRAY = 8, 9
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
MAX_ITEMS = 2**22  # No vocabulary comes near this, and a longer list could take gigabytes.
MAX_TEXT_BYTES = 2**26  # In one string, and in all the tokens or all the merges.
MAX_AXES = 4
DEFAULT_ALIGNMENT = 32
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
LENGTH = struct.Struct("<Q")  # It comes before each string.
VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
# The types that vsgl reads without loss, by their numbers. Each has its name, and a block's weights and bytes. Only a
# file with any other type needs the `gguf` package, which is slow to import.
NATIVE_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    30: ("BF16", 1, 2),
    39: ("MXFP4", 32, 17),
}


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


def _other_type(tensor: str, number: int) -> tuple[str, int, int]:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if number not in GGML_QUANT_SIZES:
        raise ValueError(f"the tensor {tensor!r:.80} has the type {number}, which the gguf package does not know")
    kind = GGMLQuantizationType(number)
    return kind.name, *GGML_QUANT_SIZES[kind]


class _Strings(Sequence[str]):
    """The tokens or the merges, which are most of a header. Decoding waits for their use, so no worker pays for it."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @cached_property
    def _decoded(self) -> list[str]:
        data = self._data
        strings = []
        end = 0
        while end < len(data):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings

    def __len__(self) -> int:
        return len(self._decoded)

    def __getitem__(self, index: Any) -> Any:
        return self._decoded[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded)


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
        metadata = dict(self.metadata_entry() for _ in range(self.count("metadata keys")))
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
        kind, block_weights, block_bytes = NATIVE_TYPES.get(type_number) or _other_type(name, type_number)
        if shape[-1] % block_weights or not all(shape):
            raise ValueError(f"the tensor {name!r:.80} of shape {shape} does not fill whole blocks of {kind}")
        stop = start + math.prod(shape) // block_weights * block_bytes
        if stop > len(self.data):
            raise ValueError(
                f"the file is cut off or damaged: it has {len(self.data):,} bytes, but {name!r:.80} ends at {stop:,}"
            )
        return TensorLocation(self.path, start, stop, kind, shape)

    def metadata_entry(self) -> tuple[str, Any]:
        key = self.string()
        if (kind := self.number("I")) != ARRAY:
            return key, self.items(kind, 1)[0]
        kind = self.number("I")
        count = self.count("items in one list")
        return key, self.vocabulary(count) if kind == STRING and key in VOCABULARY_KEYS else self.items(kind, count)

    def vocabulary(self, count: int) -> _Strings:
        end = self.offset
        with suppress(struct.error, OverflowError):  # A length lies past the end of the file, which `take` reports.
            for _ in range(count):
                end += LENGTH.size
                end += LENGTH.unpack_from(self.data, end - LENGTH.size)[0]
        if end - self.offset > MAX_TEXT_BYTES:
            raise ValueError(f"the header is damaged: it claims {end - self.offset:,} bytes in one list")
        return _Strings(self.take(end - self.offset))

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
        return self.take(self.count("bytes in one string", MAX_TEXT_BYTES)).decode(errors="replace")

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
