"""What is checked before any process starts, so that a bad flag or model is refused at once."""

import errno
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vsgl.checkpoint.adapters.stored import MERGE
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.config.sampling import Default, describe, other_samplers
from vsgl.checkpoint.footprint import GgufSize, check_file_fits, check_fit
from vsgl.checkpoint.formats.gguf_vocabulary import SPACE
from vsgl.checkpoint.formats.small_files import GENERATION_CONFIG
from vsgl.checkpoint.hub import fetch
from vsgl.checkpoint.model_task import check_pooling
from vsgl.checkpoint.spec import ModelSpec
from vsgl.protocol.errors import InvalidRequestError, ModelLoadError
from vsgl.protocol.validation import require_key
from vsgl.runtime import log
from vsgl.runtime.config import NO_PROJECTOR, EngineConfig
from vsgl.runtime.host import free_memory, kv_cache_folder, total_memory

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # Those of NVIDIA, of WSL and of AMD.
# The launcher never loads torch, so a process of its own prints the bytes of each GPU.
LIST_GPUS = """
import torch
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print(torch.cuda.get_device_properties(index).total_memory)
"""


def check_parallelism(config: EngineConfig) -> None:
    """Refuse a combination of --tp, --ep and --nnodes that no model could run with."""
    tp = config.ranks
    if tp % config.ep:
        divisors = ", ".join(str(count) for count in range(1, tp + 1) if tp % count == 0)
        raise InvalidRequestError(f"--ep {config.ep} does not divide --tp {tp}; with that --tp, --ep can be {divisors}")
    if tp % config.nnodes or config.node_rank >= config.nnodes:
        raise InvalidRequestError(
            f"--nnodes {config.nnodes} must divide --tp {tp}, and be more than --node-rank {config.node_rank}"
        )
    if config.nnodes > 1:
        host, port = config.rendezvous
        if port + 2 >= 2**16 or host == "0.0.0.0":
            raise InvalidRequestError("--dist-init-addr must be an address that other hosts can reach, and three ports")
        require_key(host, config.shared_key, "--dist-init-addr")
    if tp > 1 and config.device == "mps":
        raise InvalidRequestError(f"--device mps runs one rank, not {tp}; use --tp 1 or --device cpu")


def find_checkpoint(config: EngineConfig, path: Path | None = None) -> Checkpoint:
    """Find or download the served model unless its `path` is known, check it, and say how it will be sampled."""
    checkpoint = _find(config, path)
    check_takes_adapters(config, checkpoint.spec)
    if checkpoint.spec.encoder:
        _check_encoder_flags(config)
    elif config.task == "generate" or not checkpoint.pooling.task:
        _check_sampling(config, checkpoint)
    return checkpoint


def check_speculation(config: EngineConfig) -> None:
    if config.draft_quantization and not config.draft_model:
        raise InvalidRequestError("--draft-quantization needs --draft-model; the served model's flag is --quantization")
    if config.expert_capacity_factor and (config.speculative_tokens or config.uses_draft_model):
        raise InvalidRequestError(
            "with --expert-capacity-factor, drafts would take the experts' capacity and change the output; "
            "leave out either it, or --speculative-tokens and --draft-model"
        )


def check_disk_cache(config: EngineConfig) -> None:
    if config.kv_cache_dir is None:
        if "kv_cache_dir_gb" in config.model_fields_set:
            raise InvalidRequestError("--kv-cache-dir-gb needs --kv-cache-dir, which names the folder")
        return
    if not config.caching:
        raise InvalidRequestError(
            "--kv-cache-dir needs the radix cache; leave out --disable-radix-cache and --expert-capacity-factor"
        )
    try:
        folder = kv_cache_folder(config.kv_cache_dir)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # Room may come later, and the workers warn until it does.
            return
        raise InvalidRequestError(f"cannot use --kv-cache-dir {config.kv_cache_dir}: {error.strerror}") from None
    log.info("keeping up to %g GB of KV in %s; those files reveal the prompts", config.kv_cache_dir_gb, folder)


def find_draft_checkpoint(config: EngineConfig, served: Checkpoint) -> Checkpoint:
    """The ids that both tokenizers have must mean the same. Either may have a few more, such as special tokens."""
    try:
        draft = _find(config.for_draft_model.model_copy(update={"task": "generate"}))
    except ModelLoadError as error:  # Its advice names the served model's flags.
        advice = str(error).replace("--quantization", "--draft-quantization").replace("--model", "--draft-model")
        raise ModelLoadError(f"--draft-model: {advice}") from None
    if draft.spec.encoder:
        raise ModelLoadError(f"--draft-model {config.draft_model} is an encoder, so it cannot make drafts")
    for token, text in served.vocabulary.items():
        # llama.cpp spells some of Gemma's tokens with real spaces.
        if draft.vocabulary.get(token, text).replace(SPACE, " ") != text.replace(SPACE, " "):
            raise ModelLoadError(
                f"--draft-model {config.draft_model} has a different tokenizer from {config.model}: its token {token} "
                f"is {draft.vocabulary[token]!r}, not {text!r}; choose a draft model of the same family"
            )
    return draft


def download(config: EngineConfig, for_later: bool = False) -> Path:
    """The model's path. One that cannot run here is refused before its weights are downloaded.

    A model that is downloaded `for_later` may count on the memory that other programs are using now, and an older
    copy in the cache will not do for it.
    """
    check = partial(_check_before_download, config, for_later)
    return fetch(config.model, check, config.revision, for_later, with_projector=not config.mmproj)


def _find(config: EngineConfig, path: Path | None = None) -> Checkpoint:
    checkpoint = Checkpoint(path or download(config), config.mmproj)
    _check_heads(config, checkpoint.spec)
    for warning in checkpoint.warnings:
        log.warning("%s", warning)
    if note := checkpoint.projector.note:
        log.info("%s", note)
    return checkpoint


def _check_encoder_flags(config: EngineConfig) -> None:
    for flag, value in {"--kv-cache-dir": config.kv_cache_dir, "--draft-model": config.draft_model}.items():
        if value:
            raise InvalidRequestError(f"{config.model} is an encoder, which has no use for {flag}")


def check_takes_adapters(config: EngineConfig, spec: ModelSpec) -> None:
    if config.lora and (spec.encoder or spec.diffusion):
        kind = "an encoder" if spec.encoder else "a diffusion model"
        raise InvalidRequestError(f"{config.model} is {kind}, so it takes no --lora; {MERGE}")


def _check_sampling(config: EngineConfig, checkpoint: Checkpoint) -> None:
    flag = config.sampling_defaults
    if flag is None and (keys := other_samplers(checkpoint.generation_config)):
        raise ModelLoadError(
            f"{checkpoint.format.origin_of(GENERATION_CONFIG)} asks for {', '.join(keys)}, which vsgl's sampler "
            "lacks; to serve the model without that, give --sampling-defaults, which may be '{}'"
        )
    given = {name: Default(value, "--sampling-defaults") for name, value in flag or () if value is not None}
    log.info("sampling defaults: %s", describe(checkpoint.sampling_sources | given))


def _check_heads(config: EngineConfig, spec: ModelSpec) -> None:
    """Every rank needs at least one head of each layer."""
    counts = [(mixer.query_heads, "query") for mixer in spec.attention_mixers]
    counts += [(mixer.value_heads, "recurrent") for mixer in spec.recurrent_mixers]
    heads, kind = min(counts)
    if config.ranks > heads:
        raise InvalidRequestError(f"--tp is {config.ranks}, but the model has {heads} {kind} heads; use 1 to {heads}")


def _check_before_download(config: EngineConfig, for_later: bool, model: Checkpoint | GgufSize) -> None:
    """Memory is checked only here. Trying a model that is on the disk costs little, and swap may let it run."""
    if isinstance(model, Checkpoint):
        _check_heads(config, Checkpoint(model.folder, config.mmproj).spec)  # Opening it so refuses --mmproj.
        check_pooling(model, config.task)
        check_takes_adapters(config, model.spec)
    elif config.mmproj and config.mmproj != NO_PROJECTOR and not os.path.isfile(config.mmproj):
        raise ModelLoadError(f"cannot load --mmproj {config.mmproj}: there is no such file")
    gpus = gpus_for(config, gpu_sizes)
    on_gpu = bool(gpus)
    room = sum(gpus) or (total_memory() if for_later else free_memory())
    if isinstance(model, Checkpoint):
        check_fit(model.spec, config, room, on_gpu, is_total=for_later)
    else:
        check_file_fits(model, config, room, on_gpu, is_total=for_later)


def gpus_for(config: EngineConfig, list_gpus: Callable[[], list[int]]) -> list[int]:
    """The bytes of each GPU that this host's ranks will run on. There are none if they will run on the CPU."""
    ranks = len(config.local_ranks)
    gpus = list_gpus() if config.device in ("auto", "cuda") and config.backend != "cpu" else []
    return gpus[:ranks] if len(gpus) >= ranks else []


def gpu_sizes() -> list[int]:
    """Asking torch takes seconds, which a machine with no driver is spared."""
    if not any(map(os.path.exists, GPU_DRIVERS)):
        return []
    listing = subprocess.run([sys.executable, "-P", "-c", LIST_GPUS], capture_output=True, text=True)
    return [int(line) for line in listing.stdout.splitlines() if line.isdigit()]
