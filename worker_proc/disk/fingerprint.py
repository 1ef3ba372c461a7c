"""The fingerprint of everything but the tokens that decides the bits of a page, which is part of each file's name."""

from dataclasses import dataclass
from importlib.metadata import version

import torch
from llvmlite import binding

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.digests import digest, digest_of_files, digest_of_samples, digest_of_source
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.protocol.messages import CacheOwner
from vsgl.qwen3.model import Decoder
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.draft_model import ModelDrafter
from vsgl.worker_proc.runner import ModelRunner

SPLIT_SETTINGS = ("ranks", "ep", "ep_dispatch", "collectives", "nnodes")
LIBRARIES = ("torch", "numpy", "numba", "llvmlite")
SOURCE = digest_of_source()  # This is read on import, since the files may be updated while the fork server runs.


@dataclass(frozen=True)
class ModelIdentity:
    files: str
    contents: str  # This stays the same if the files are copied, so a flush finds what was written before that too.


def identify_models(served: Checkpoint, draft: Checkpoint | None) -> dict[CacheOwner, ModelIdentity]:
    checkpoints: dict[CacheOwner, Checkpoint | None] = {"model": served, "drafter": draft}
    return {
        owner: ModelIdentity(digest_of_files(one), digest(one.raw_config, digest_of_samples(one)))
        for owner, one in checkpoints.items()
        if one
    }


def fingerprints(
    config: EngineConfig, models: dict[CacheOwner, ModelIdentity], runner: ModelRunner
) -> dict[CacheOwner, str]:
    """A draft model has one of its own, so that adding it leaves the served model's files in use."""
    group = runner.group
    own = digest(models["model"], _arithmetic(runner.model), [getattr(config, name) for name in SPLIT_SETTINGS])
    served = digest(_of_all_ranks(own, group, runner.model.kernels.device), group.rank)
    if not isinstance(runner.drafter, ModelDrafter):
        return {"model": served}
    return {"model": served, "drafter": digest(models["drafter"], _arithmetic(runner.drafter.model))}


def _arithmetic(model: Decoder) -> str:
    kernels = model.kernels
    device = kernels.device
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    cpu = (binding.get_host_cpu_name(), sorted(ISA.features))
    libraries = [version(name) for name in LIBRARIES]
    return digest(
        SOURCE, libraries, kernels.backend, kernels.precision, model.attention_spec, model.window_spec, cpu, gpu
    )


def _of_all_ranks(own: str, group: ProcessGroup, device: torch.device) -> list[list[float]]:
    """A rank's KV depends on what the others add to the residual stream, and another host's may have another CPU."""
    table = torch.zeros(group.size, len(own))
    table[group.rank] = torch.tensor(list(own.encode()))
    return list(group.all_reduce(table.to(device)).tolist())
