"""With several hosts: what every node must agree on, so that a difference is refused before it gives wrong answers."""

import hashlib
import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.runtime.child import ChildArgs

# These are the settings that workers act on together. The others are each node's own, or matter only on node 0.
SHARED_SETTINGS = (
    "nnodes",
    "ep",
    "ep_dispatch",
    "expert_capacity_factor",
    "device",
    "dtype",
    "backend",
    "quantization",
    "no_compile",
    "context_length",
    "kv_cache_tokens",
    "max_concurrent",
)
# These folders hold all the code that a worker runs. It is compared, since two checkouts can have the same version.
WORKER_FOLDERS = ("protocol", "runtime", "checkpoint", "kernels", "qwen3", "worker_proc")
# Reading whole weights files could take minutes, so evenly spaced samples of each are compared.
SAMPLES = 64
SAMPLE_BYTES = 4096


def identify(args: ChildArgs) -> dict[str, str]:
    """Each key names one thing that must be the same on every node, in words that fit into an error."""
    checkpoint = Checkpoint(args.checkpoint)
    weights_files = sorted({tensor.path for tensor in checkpoint.tensors.values()})
    settings = {"tp": args.config.ranks} | {name: getattr(args.config, name) for name in SHARED_SETTINGS}
    return {
        **{f"the version of {name}": version(name).partition("+")[0] for name in ("vsgl", "torch")},
        "the digest of vsgl's source": _digest(path.read_bytes() for path in worker_sources()),
        "the digest of the model's config.json": _digest([json.dumps(checkpoint.raw_config).encode()]),
        "the digest of the model's weights": _digest(map(_sample, weights_files)),
        **{"--" + name.replace("_", "-"): json.dumps(value) for name, value in settings.items()},
    }


def difference(ours: dict[str, str], theirs: dict[str, str], node: int) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"{name} is {theirs.get(name)!s:.80} on node {node}, but {value} on node 0"
    return None


def worker_sources() -> list[Path]:
    package = Path(__file__).parents[1]
    return [path for folder in WORKER_FOLDERS for path in sorted((package / folder).rglob("*.py"))]


def _sample(path: Path) -> bytes:
    size = path.stat().st_size
    samples = []
    with path.open("rb") as file:
        for number in range(SAMPLES):
            file.seek(size * number // SAMPLES)
            samples.append(file.read(SAMPLE_BYTES))
    return b"".join(samples)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]
