"""Starting a worker: loading and warming up the model, and making the model runner."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import cast, get_args

import torch
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import attention_doubles_at, efficient_chunk
from vsgl.checkpoint.model_task import Purpose, choose_task, embedding_size, pooling_modes, usual_context_length
from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Kernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import (
    PLACEHOLDER,
    CacheKind,
    CacheOwner,
    CacheSpec,
    Layering,
    ModelInfo,
    Pooling,
    Row,
    Sampling,
    Step,
    Submit,
    cache_name,
)
from vsgl.qwen3.loader.decoder import Loader
from vsgl.qwen3.loader.encoder import load_text_encoder
from vsgl.qwen3.loader.lora import Adapter
from vsgl.qwen3.loader.pooler import load_classifier, load_dense_modules
from vsgl.qwen3.model import Decoder, ImageInputs
from vsgl.qwen3.sharding import ProcessGroup, SingleRank
from vsgl.qwen3.weights import Weights
from vsgl.runtime import log
from vsgl.runtime.config import DEFAULT_DRAFTS, EngineConfig
from vsgl.runtime.host import usable_cpu_cores
from vsgl.worker_proc.compile_log import log_compiling
from vsgl.worker_proc.cuda.graphs import CapturableCache, DecodeGraphs, can_capture
from vsgl.worker_proc.cuda.sampler import sample_on_device
from vsgl.worker_proc.devices import default_dtype, for_encoder, make_kernels
from vsgl.worker_proc.disk.fingerprint import ModelIdentity, fingerprints
from vsgl.worker_proc.disk.folder import KvFolder
from vsgl.worker_proc.disk.transfers import SavedPool, Transfers
from vsgl.worker_proc.encoder import PASS_TOKENS, EncoderRunner
from vsgl.worker_proc.mtp import MtpDrafter
from vsgl.worker_proc.pool_sizes import count_encoder_pages, count_pages, count_state_slots, count_window_pages
from vsgl.worker_proc.runner import ModelRunner, sample_on_host
from vsgl.worker_proc.sampler import compile_sampler

CPU = torch.device("cpu")
SINGLE_RANK = SingleRank()


def load_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device = CPU,
    group: ProcessGroup = SINGLE_RANK,
    pages: int | None = None,
    draft_model: Decoder | None = None,
    adapters: Sequence[Adapter] = (),
) -> tuple[Decoder, ModelInfo]:
    """After a restart, `pages` is the size that the KV pool had before. A draft model needs room for as many."""
    spec = checkpoint.spec
    diffusion = checkpoint.diffusion
    if diffusion and config.task not in (None, "generate"):
        raise ModelLoadError(f"--task {config.task} needs a causal model, and this is a diffusion model; leave it out")
    purpose = choose_task(checkpoint, config.task)
    context_length = _context_length(config, checkpoint, purpose)
    kernels = _kernels(config, checkpoint, device, group)
    max_drafts = 0 if diffusion else count_drafts(config, kernels.backend)
    with_mtp = bool(max_drafts) and purpose.task == "generate" and not (config.draft_model or config.disable_mtp)
    loader = Loader(checkpoint, kernels, group, config, adapters)
    with _log_compiling(config, group):
        model = loader.decoder(progress=group.rank == 0 and sys.stderr.isatty(), with_mtp=with_mtp)
        # Run every kernel once, so that no request and no timing has to wait for a compiler.
        time_step(model, 2, adapters[0].digest if adapters else "")
        time_step(model, 1)
        compile_sampler()
    if kernels.backend == "triton" and not model.attention_spec.is_plain:
        log.warning("Triton has no kernel for this model's attention, so it runs in plain PyTorch, with no CUDA graphs")
    state_slots = count_state_slots(config, model, draft_model, max_drafts)
    window_pages = count_window_pages(config, model, group)
    pages = pages or count_pages(config, model, group, context_length, draft_model, state_slots, window_pages)
    caches = _cache_specs(model, "model", pages, window_pages, state_slots)
    caches += _cache_specs(draft_model, "drafter", pages, pages, state_slots) if draft_model else []
    info = _model_info(config, checkpoint, purpose, kernels, caches)
    layering = Layering(len(spec.prompt_layers), efficient_chunk(spec))
    digests = {adapter.name: adapter.digest for adapter in adapters}
    return model, replace(info, adapters=digests, max_drafts=max_drafts, has_mtp=bool(model.mtp), layering=layering)


@torch.inference_mode()
def load_encoder(
    config: EngineConfig,
    checkpoint: Checkpoint,
    device: torch.device = CPU,
    group: ProcessGroup = SINGLE_RANK,
    pages: int | None = None,
) -> tuple[EncoderRunner, ModelInfo, float]:
    """This also returns the seconds that a step of one token takes."""
    spec = checkpoint.spec
    assert spec.encoder
    purpose = choose_task(checkpoint, config.task)
    context_length = _context_length(config, checkpoint, purpose)
    kernels = _kernels(for_encoder(config, device), checkpoint, device, group)
    weights = Weights(checkpoint, kernels.precision)
    with _log_compiling(config, group):
        model = load_text_encoder(checkpoint, spec.encoder, weights, kernels, group)
        reranks = purpose.task == "rerank"
        dense = load_classifier(checkpoint, weights, kernels) if reranks else load_dense_modules(checkpoint, kernels)
        pages = pages or count_encoder_pages(config, context_length)
        pass_tokens = PASS_TOKENS * count_threads(config) if kernels.backend == "cpu" else config.chunked_prefill_size
        runner = EncoderRunner(model, kernels.kv_cache(model.attention_spec, pages), dense, pass_tokens)
        task = Pooling(modes=("cls",) if reranks else pooling_modes(checkpoint))
        for tokens in ([0, 0], [0]):  # Run every kernel once, so that no request has to wait for a compiler.
            row = Row(0, "pool", 0, tokens, [0], sample=False, block_length=len(tokens))
            seconds = runner.run(Step([row], joined=[Submit(0, tokens, Sampling(0, 0), task)])).seconds
    runner.tasks.clear()
    info = _model_info(config, checkpoint, purpose, kernels, [CacheSpec("attention", pages)])
    # The scheduler counts a model's last layer as costing nothing. Here that is the pooling.
    return runner, replace(info, layering=Layering(len(spec.layers) + 1)), seconds


def _context_length(config: EngineConfig, checkpoint: Checkpoint, purpose: Purpose) -> int:
    most = checkpoint.spec.context_length
    if config.context_length and config.context_length > most:
        raise ModelLoadError(f"--context-length is {config.context_length:,}, but the model's is {most:,}")
    return config.context_length or usual_context_length(checkpoint, purpose)


def _kernels(config: EngineConfig, checkpoint: Checkpoint, device: torch.device, group: ProcessGroup) -> Kernels:
    stored_dtype = default_dtype(config, device, checkpoint.spec.storage.dtype or "float32", group)
    is_quantized = checkpoint.format.is_quantized
    is_first = group.rank in config.local_ranks[:1]
    return make_kernels(config, device, stored_dtype, count_threads(config), is_quantized, is_first_on_host=is_first)


def _log_compiling(config: EngineConfig, group: ProcessGroup) -> AbstractContextManager[object]:
    """A host's ranks all compile the same kernels, so only the first one says so."""
    return log_compiling() if group.rank in config.local_ranks[:1] else nullcontext()


def _model_info(
    config: EngineConfig, checkpoint: Checkpoint, purpose: Purpose, kernels: Kernels, caches: list[CacheSpec]
) -> ModelInfo:
    spec = checkpoint.spec
    return ModelInfo(
        device=kernels.device.type,
        backend=kernels.backend,
        threads=count_threads(config),
        vocab_size=spec.vocab_size,
        context_length=_context_length(config, checkpoint, purpose),
        caches=tuple(caches),
        experts=spec.num_experts,
        diffusion=checkpoint.diffusion,
        attention_doubles_at=attention_doubles_at(spec),
        embedding_size=embedding_size(checkpoint),
        head=purpose.head,
        task=purpose.task,
    )


def _cache_specs(model: Decoder, owner: CacheOwner, pages: int, window_pages: int, state_slots: int) -> list[CacheSpec]:
    window = model.window_spec and model.window_spec.window
    windows = [CacheSpec("window", window_pages, owner, window)] if window else []
    states = [CacheSpec("state", state_slots, owner)] if model.recurrent_mixers else []
    return [CacheSpec("attention", pages, owner), *windows, *states]


def load_draft_model(
    config: EngineConfig, checkpoint: Checkpoint, served: Checkpoint, device: torch.device = CPU
) -> Decoder:
    for name, one in [(config.model, served), (config.draft_model, checkpoint)]:
        if one.diffusion:
            raise ModelLoadError(f"{name} is a diffusion model, so it cannot take or make drafts; drop --draft-model")
    log.info("loading the draft model, %s", config.draft_model)
    own_config = config.for_draft_model.model_copy(update={"threads": count_threads(config), "task": None})
    model, info = load_model(own_config, checkpoint, device, pages=1)
    if info.head != "vocabulary":
        raise ModelLoadError(f"{config.draft_model} has no LM head, so it cannot make drafts; drop --draft-model")
    return model


def count_threads(config: EngineConfig) -> int:
    cpu_cores = min(config.threads or usable_cpu_cores(), torch.multiprocessing.cpu_count())
    return max(1, cpu_cores // len(config.local_ranks))


def count_drafts(config: EngineConfig, backend: str) -> int:
    """Unless it is asked for, speculation is on only where the model is batch-invariant, so that it changes no bit."""
    if config.speculative_tokens is not None:
        return config.speculative_tokens
    sums_in_order = config.ranks <= 2 or (config.collectives != "gloo" and config.nnodes == 1)
    is_batch_invariant = backend == "cpu" and sums_in_order and not config.expert_capacity_factor
    return DEFAULT_DRAFTS if is_batch_invariant or config.draft_model else 0


@torch.inference_mode()
def make_runner(
    model: Decoder, info: ModelInfo, config: EngineConfig, group: ProcessGroup = SINGLE_RANK
) -> ModelRunner:
    threads = ThreadPoolExecutor(info.threads) if info.threads > 1 and group.rank == 0 else None
    on_host = partial(sample_on_host, threads=threads)
    sample = sample_on_device if info.device == "cuda" or info.backend == "triton" else on_host
    needs_every_token = info.has_mtp or bool(config.expert_capacity_factor)
    if can_capture(info, config) and model.attention_spec.is_plain and not model.per_layer:
        padded = cast(CapturableCache, model.new_cache(info.pages + 1))  # The last page is for the graphs' padding.
        graphs = DecodeGraphs(model, padded, info.pages, config.max_concurrent, info.context_length)
        return ModelRunner(model, padded, graphs.forward, sample, group, needs_every_token=needs_every_token)
    cache = model.new_cache(info.pages, info.cache_size("window"))
    states = model.new_states(info.cache_size("state"))

    def forward(
        rows: Sequence[Row], outputs: Sequence[int], residual: Tensor | None = None, images: ImageInputs | None = None
    ) -> Tensor:
        return model.forward(Batch.of(rows, outputs), cache, states, residual, images)

    return ModelRunner(model, cache, forward, sample, group, states, needs_every_token=needs_every_token)


@torch.inference_mode()
def add_mtp_drafter(runner: ModelRunner, info: ModelInfo) -> None:
    """A scratch request runs each of the head's kernels once, so that no other has to wait for a compiler."""
    assert runner.model.mtp
    runner.drafter = MtpDrafter(
        runner.model, runner.model.mtp, runner.cache, info.vocab_size, runner.group, runner.images
    )
    prefill = Row(0, "prefill", 0, [0, 0], [0], sample=True, states={2: 0})
    verify = Row(0, "verify", 2, [0, PLACEHOLDER], [0], sample=True, states={2: 0, 3: 0, 4: 1})
    runner.run(Step([prefill], joined=[Submit(0, [0, 0], Sampling(2, info.vocab_size))]))
    runner.run(Step([verify]))
    runner.run(Step(left=[0], release={cache_name("model", "state"): [0, 1]}))


def open_disk_cache(
    config: EngineConfig, models: dict[CacheOwner, ModelIdentity], runner: ModelRunner, threads: int
) -> Transfers:
    assert config.kv_cache_dir
    pools = {}
    for (owner, fingerprint), kind in product(fingerprints(config, models, runner).items(), get_args(CacheKind)):
        name = cache_name(owner, kind)
        if pool := runner.pools.get(name):
            pools[name] = SavedPool(pool.view, f"{fingerprint} {name}")
    folder = KvFolder(config.kv_cache_dir, models["model"].contents, int(config.kv_cache_dir_gb * 1e9))
    return Transfers(folder, pools, runner.group, runner.model.kernels.device, readers=threads)


def time_step(model: Decoder, tokens: int, adapter: str = "") -> float:
    """Run a step of so many tokens on a scratch cache, and return its seconds."""
    started = time.perf_counter()
    row = Row(0, "prefill", 0, [0] * tokens, [0], sample=True, adapter=adapter)
    hidden = model.forward(Batch.of([row], outputs=[tokens - 1]), model.new_cache(1), model.new_states(1))
    model.logits(hidden).cpu()
    model.expert_counters.take()
    return time.perf_counter() - started
