"""Starting a worker whose model is a decoder: loading it, warming it up, and putting its runner together."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import cast, get_args

import torch
from torch import Tensor

from vsgl.checkpoint.adapters import open_adapter
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import efficient_chunk
from vsgl.kernels.batch import Batch
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.messages import (
    PLACEHOLDER,
    CacheKind,
    CacheOwner,
    CacheSpec,
    Layering,
    ModelInfo,
    Row,
    Sampling,
    Step,
    Submit,
    cache_name,
)
from vsgl.qwen3.loader.decoder import Loader
from vsgl.qwen3.loader.lora import Adapter, served_together
from vsgl.qwen3.loader.pooler import load_dense_modules
from vsgl.qwen3.model import Decoder, ImageInputs
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.qwen3.sources.adapter import read_adapter
from vsgl.runtime import log
from vsgl.runtime.child import ChildArgs
from vsgl.runtime.config import DEFAULT_DRAFTS, EngineConfig
from vsgl.worker_proc.choices import CPU, SINGLE_RANK, count_threads, make_choices
from vsgl.worker_proc.cuda.graphs import CapturableCache, DecodeGraphs, can_capture
from vsgl.worker_proc.cuda.sampler import sample_on_device
from vsgl.worker_proc.disk.fingerprint import ModelIdentity, fingerprints, identify_models
from vsgl.worker_proc.disk.folder import KvFolder
from vsgl.worker_proc.disk.transfers import SavedPool, Transfers
from vsgl.worker_proc.draft_model import ModelDrafter
from vsgl.worker_proc.grammar import Grammars
from vsgl.worker_proc.images import Images
from vsgl.worker_proc.mtp import MtpDrafter
from vsgl.worker_proc.pool_sizes import count_pages, count_state_slots, count_window_pages
from vsgl.worker_proc.runner import ModelRunner, sample_on_host
from vsgl.worker_proc.sampler import compile_sampler


def load_decoder(
    args: ChildArgs, checkpoint: Checkpoint, device: torch.device, group: ProcessGroup
) -> tuple[ModelRunner, ModelInfo, float]:
    """This also returns the seconds that a step of one token takes."""
    grammars = Grammars(checkpoint) if args.rank == 0 else None
    draft_checkpoint = Checkpoint(args.draft_checkpoint) if args.draft_checkpoint and args.rank == 0 else None
    # The files are identified before they are read, so that a change to them meanwhile cannot pass for the old model.
    models = identify_models(checkpoint, draft_checkpoint) if args.config.kv_cache_dir else None
    draft_model = load_draft_model(args.config, draft_checkpoint, checkpoint, device) if draft_checkpoint else None
    adapters = [read_adapter(name, open_adapter(Path(path)), checkpoint) for name, path in args.adapters.items()]
    model, info = load_model(args.config, checkpoint, device, group, args.pages, draft_model, served_together(adapters))
    token_seconds = time_step(model, 1)
    runner = replace(make_runner(model, info, args.config, group), grammars=grammars)
    if info.task == "embed":
        runner.dense = load_dense_modules(checkpoint, model.kernels)
    if checkpoint.vision:
        runner.images = Images(checkpoint, model.kernels, group)
    if info.has_mtp:
        add_mtp_drafter(runner, info)
    if draft_checkpoint and draft_model:
        add_model_drafter(runner, info, draft_model, draft_checkpoint.spec.vocab_size)
    if models:
        runner.disk = open_disk_cache(args.config, models, runner, info.threads)
    return runner, info, token_seconds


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
    choices = make_choices(config, checkpoint, device, group)
    kernels = choices.kernels
    max_drafts = 0 if diffusion else count_drafts(config, kernels.backend)
    generates = choices.purpose.task == "generate"
    with_mtp = bool(max_drafts) and generates and not (config.draft_model or config.disable_mtp)
    loader = Loader(checkpoint, kernels, group, config, adapters)
    with choices.log_compiling():
        model = loader.decoder(progress=group.rank == 0 and sys.stderr.isatty(), with_mtp=with_mtp)
        # Run every kernel once, so that no request and no timing has to wait for a compiler.
        time_step(model, 2, adapters[0].digest if adapters else "")
        time_step(model, 1)
        compile_sampler()
    if kernels.backend == "triton" and not model.attention_spec.is_plain:
        log.warning("Triton has no kernel for this model's attention, so it runs in plain PyTorch, with no CUDA graphs")
    state_slots = count_state_slots(config, model, draft_model, max_drafts)
    window_pages = count_window_pages(config, model, group)
    pages = pages or count_pages(config, model, group, choices.context_length, draft_model, state_slots, window_pages)
    caches = _cache_specs(model, "model", pages, window_pages, state_slots)
    caches += _cache_specs(draft_model, "drafter", pages, pages, state_slots) if draft_model else []
    info = choices.model_info(caches)
    layering = Layering(len(spec.prompt_layers), efficient_chunk(spec))
    digests = {adapter.name: adapter.digest for adapter in adapters}
    return model, replace(info, adapters=digests, max_drafts=max_drafts, has_mtp=bool(model.mtp), layering=layering)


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


def add_model_drafter(runner: ModelRunner, info: ModelInfo, model: Decoder, vocab_size: int) -> None:
    """`model` and `vocab_size` are the draft model's, and `info` is the served model's."""
    cache = model.new_cache(info.pages)
    states = model.new_states(info.cache_size("state", "drafter"))
    runner.drafter = ModelDrafter(model, cache, vocab_size, info.vocab_size, states)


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
