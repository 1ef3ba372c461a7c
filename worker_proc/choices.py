"""What a worker settles before it reads any weights, whether its model is a decoder or an encoder."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import attention_doubles_at
from vsgl.checkpoint.model_task import Purpose, choose_task, embedding_size, usual_context_length
from vsgl.kernels.interface import Kernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import CacheSpec, ModelInfo
from vsgl.qwen3.sharding import ProcessGroup, SingleRank
from vsgl.runtime.config import EngineConfig
from vsgl.runtime.host import usable_cpu_cores
from vsgl.worker_proc.compile_log import log_compiling
from vsgl.worker_proc.devices import default_dtype, make_kernels

CPU = torch.device("cpu")
SINGLE_RANK = SingleRank()


@dataclass(frozen=True)
class Choices:
    checkpoint: Checkpoint
    purpose: Purpose
    context_length: int
    threads: int
    kernels: Kernels
    is_first_on_host: bool

    def log_compiling(self) -> AbstractContextManager[object]:
        """A host's ranks all compile the same kernels, so only the first one says so."""
        return log_compiling() if self.is_first_on_host else nullcontext()

    def model_info(self, caches: list[CacheSpec]) -> ModelInfo:
        spec = self.checkpoint.spec
        return ModelInfo(
            device=self.kernels.device.type,
            backend=self.kernels.backend,
            threads=self.threads,
            vocab_size=spec.vocab_size,
            context_length=self.context_length,
            caches=tuple(caches),
            experts=spec.num_experts,
            diffusion=self.checkpoint.diffusion,
            attention_doubles_at=attention_doubles_at(spec),
            embedding_size=embedding_size(self.checkpoint),
            head=self.purpose.head,
            task=self.purpose.task,
        )


def make_choices(config: EngineConfig, checkpoint: Checkpoint, device: torch.device, group: ProcessGroup) -> Choices:
    purpose = choose_task(checkpoint, config.task)
    most = checkpoint.spec.context_length
    if config.context_length and config.context_length > most:
        raise ModelLoadError(f"--context-length is {config.context_length:,}, but the model's is {most:,}")
    context_length = config.context_length or usual_context_length(checkpoint, purpose)
    threads = count_threads(config)
    is_first = group.rank in config.local_ranks[:1]
    stored_dtype = default_dtype(config, device, checkpoint.spec.storage.dtype or "float32", group)
    is_quantized = checkpoint.format.is_quantized
    kernels = make_kernels(config, device, stored_dtype, threads, is_quantized, is_first_on_host=is_first)
    return Choices(checkpoint, purpose, context_length, threads, kernels, is_first)


def count_threads(config: EngineConfig) -> int:
    cpu_cores = min(config.threads or usable_cpu_cores(), torch.multiprocessing.cpu_count())
    return max(1, cpu_cores // len(config.local_ranks))
