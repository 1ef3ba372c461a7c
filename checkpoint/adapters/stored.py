"""An adapter as its files describe it, whatever their format."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vsgl.checkpoint.digests import digest
from vsgl.checkpoint.formats.format import Conventions, TensorLocation
from vsgl.checkpoint.formats.small_files import blaming

MERGE = "merge the adapter into its model, and serve that"
DIGEST_DIGITS = 32  # Each row of a step carries the digest.


@dataclass(frozen=True)
class StoredPair:
    """The adapter adds `scale` times B A to a module's matrix."""

    a: TensorLocation  # [rank, inputs]
    b: TensorLocation  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class StoredAdapter:
    path: Path  # The folder, or the GGUF file.
    files: tuple[Path, ...]  # These are all that is read. The first has the weights.
    pairs: dict[str, StoredPair]  # By the module's name in the spec. One that the spec lacks keeps its own.
    base_model: str | None
    base_revision: str | None = None
    conventions: Conventions = field(default_factory=Conventions)

    @cached_property
    def digest(self) -> str:
        """It covers every byte of the weights, since two adapters from one training run may differ in few."""
        with blaming(self.files[0]), self.files[0].open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").hexdigest()
        return digest(weights, sorted((name, pair.scale) for name, pair in self.pairs.items()))[:DIGEST_DIGITS]


def find_pairs(
    tensors: dict[str, TensorLocation], pattern: re.Pattern[str], rename: Callable[[str, TensorLocation], str]
) -> Iterator[tuple[str, str, TensorLocation, TensorLocation]]:
    """Each module's stored name, its name in the spec, its A and its B. Any other tensor is a ValueError.

    `pattern` splits a tensor's name into its module and the letter of its matrix.
    """
    modules: dict[str, dict[str, TensorLocation]] = {}
    for name, tensor in tensors.items():
        if not (found := pattern.fullmatch(name)):
            raise ValueError(
                f"it has the tensor {name!r:.120}, which is neither A nor B of a linear layer, and vsgl applies no "
                f"saved head, embedding, norm or bias; {MERGE}"
            )
        modules.setdefault(found[1], {})[found[2].upper()] = tensor
    if not modules:
        raise ValueError("it has no tensors")
    seen = set()
    for module, own in modules.items():
        if len(own) < 2:
            raise ValueError(f"{module!r:.120} has only one of A and B")
        a, b = own["A"], own["B"]
        if len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or 0 in a.shape + b.shape:
            raise ValueError(f"{module!r:.120} has an A of {a.shape} and a B of {b.shape}, which no linear layer has")
        if (name := rename(module, b)) in seen:
            raise ValueError(f"it has two pairs of matrices for {name!r:.120}")
        seen.add(name)
        yield module, name, a, b
