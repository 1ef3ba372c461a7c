"""With several hosts: what every node must agree on, so that a difference is refused before it gives wrong answers."""

import json
from importlib.metadata import version
from pathlib import Path

from vsgl.checkpoint.adapters import open_adapter
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.digests import digest, digest_of_samples, digest_of_source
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
    "kv_cache_dtype",
    "max_concurrent",
)
SHOWN_DIGITS = 12


def identify(args: ChildArgs) -> dict[str, str]:
    """Each key names one thing that must be the same on every node, in words that fit into an error."""
    checkpoint = Checkpoint(args.checkpoint)
    settings = {"tp": args.config.ranks} | {name: getattr(args.config, name) for name in SHARED_SETTINGS}
    adapters = sorted({open_adapter(Path(path)).digest for path in args.adapters.values()})  # Only node 0 uses names.
    if checkpoint.spec.mtp and checkpoint.has_tensor("mtp.fc.weight"):  # All the ranks load that head, or none does.
        settings |= {name: getattr(args.config, name) for name in ("disable_mtp", "speculative_tokens", "task")}
        settings["draft_model"] = bool(args.config.draft_model)
    return {
        **{f"the version of {name}": version(name).partition("+")[0] for name in ("vsgl", "torch")},
        "the digest of vsgl's source": digest_of_source()[:SHOWN_DIGITS],
        "the digest of the model's config.json": digest(checkpoint.raw_config)[:SHOWN_DIGITS],
        "the digest of the model's weights": digest_of_samples(checkpoint)[:SHOWN_DIGITS],
        "the digest of the adapters": digest(adapters)[:SHOWN_DIGITS] if adapters else "none",
        "--kv-cache-dir": "given" if args.config.kv_cache_dir else "left out",
        **{"--" + name.replace("_", "-"): json.dumps(value) for name, value in settings.items()},
    }


def difference(ours: dict[str, str], theirs: dict[str, str], node: int) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return f"{name} is {theirs.get(name)!s:.80} on node {node}, but {value} on node 0"
    return None
