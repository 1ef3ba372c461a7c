"""Digests of what decides a worker's results: vsgl's own source, and the weights."""

import hashlib
from pathlib import Path

from vsgl.checkpoint.checkpoint import Checkpoint

# These folders hold all the code that a worker runs. It is hashed, since two checkouts can have the same version.
WORKER_FOLDERS = ("protocol", "runtime", "checkpoint", "kernels", "qwen3", "worker_proc")
# Reading whole weights files could take minutes, so evenly spaced samples of each are hashed.
SAMPLES = 64
SAMPLE_BYTES = 4096


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def worker_sources() -> list[Path]:
    package = Path(__file__).parents[1]
    return [path for folder in WORKER_FOLDERS for path in sorted((package / folder).rglob("*.py"))]


def digest_of_source() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in worker_sources())).hexdigest()


def digest_of_samples(checkpoint: Checkpoint) -> str:
    """Copies of a model have the same digest. So may two models that differ in only a few weights."""
    samples = hashlib.sha256()
    for path in _weights_files(checkpoint):
        with path.open("rb") as file:
            size = path.stat().st_size
            for number in range(SAMPLES):
                file.seek(size * number // SAMPLES)
                samples.update(file.read(SAMPLE_BYTES))
    return samples.hexdigest()


def digest_of_files(checkpoint: Checkpoint) -> str:
    """Any write to the weights changes this, since no program can set a file's ctime back. So does copying them."""
    found = [path.stat() for path in _weights_files(checkpoint)]
    return digest([(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in found])


def _weights_files(checkpoint: Checkpoint) -> list[Path]:
    """A pinned file is named by its descriptor, which differs between starts, so the order is that of the tensors."""
    return list(dict.fromkeys(checkpoint.tensors[name].path for name in sorted(checkpoint.tensors)))
