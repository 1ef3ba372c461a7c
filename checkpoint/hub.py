"""Finding a model: a folder or a GGUF file as it is, or a download from the Hugging Face hub.

`config.json` is downloaded first, so that a model that cannot run is refused before its weights come. A model that is
whole in the cache starts even when the hub does not answer. huggingface_hub is slow to import and a folder does not
need it, so each function here imports what it uses.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote_plus

from vsgl.checkpoint.adapters.peft import lacks_weights, read_peft_config
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.download import DownloadError, cache_folder, download_weights, first_line
from vsgl.checkpoint.families import find_architecture
from vsgl.checkpoint.footprint import GgufSize
from vsgl.checkpoint.formats.gguf_file_names import DEFAULT_TYPE, choose_gguf, gguf_models, projectors_of, shard_names
from vsgl.checkpoint.formats.gguf_header import read_header
from vsgl.checkpoint.formats.gguf_projector import may_have_projector
from vsgl.checkpoint.formats.safetensors_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    SMALL_FILES,
    WEIGHTS_INDEX,
    SafetensorsFolder,
    has_only_adapter,
)
from vsgl.checkpoint.formats.small_files import CONFIG, TOKENIZER
from vsgl.checkpoint.hub_cache import MAIN, find_cached, find_cached_adapter, find_cached_gguf, record_commit
from vsgl.protocol.errors import EngineError, ModelLoadError
from vsgl.runtime import log

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"
# The hub has this long to name its latest commit. It gets less if the cache has a model to start from.
ANSWER_SECONDS = 30.0
CACHED_ANSWER_SECONDS = 3.0
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
HUB_HOST = re.compile(r"^(https://)?(hf|huggingface)\.co/", re.IGNORECASE)

Check = Callable[[Checkpoint | GgufSize], None]


def fetch(
    model: str,
    check: Check = lambda _: None,
    revision: str | None = None,
    must_be_latest: bool = False,
    with_projector: bool = True,
) -> Path:
    """The folder or the GGUF file that `--model` names. `check` is called before a first download of the weights.

    Unless it `must_be_latest`, a copy in the cache stands in for one that the hub does not supply. What is found may
    be an adapter, and `check` is not called for one of PEFT's.
    """
    folder = Path(model).expanduser()
    if revision and folder.exists():
        raise ModelLoadError(f"--revision {revision} is for a model on the hub, but {model} is local; leave it out")
    if folder.is_file():
        return folder.absolute()  # A link is not followed, since a model's other files lie beside the link.
    if folder.is_dir():
        files = [str(path.relative_to(folder)) for path in [*folder.iterdir(), *folder.glob("*/*.gguf")]]
        if _has_only_gguf(files):
            return folder.resolve() / _choose(model, files, "")
        if CONFIG not in files and not has_only_adapter(files):
            raise _cannot_load(model, "that folder has no config.json")
        return folder.resolve()
    name, _, gguf_type = hub_name(model).partition(":")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".gguf"):
        raise _cannot_load(model, "there is no such folder or file, and a name on the hub is OWNER/REPO[:TYPE]")
    if "/" not in name and ":" in model:
        raise ModelLoadError(f"cannot load {model}: that is a name of Ollama's.\n{_in_place_of_ollama(model)}")
    revision = revision or MAIN
    cached = None
    try:
        cached = find_in_cache(model, revision)
        info = _ask_hub(name, revision, CACHED_ANSWER_SECONDS if cached and not must_be_latest else ANSWER_SECONDS)
        files = [file.rfilename for file in info.siblings]
        if gguf_type or _has_only_gguf(files):
            first = _choose(model, files, gguf_type)
            path = _download_gguf(name, revision, info, first, cached, check)
            if with_projector:
                _download_projector(name, info.sha, path, projectors_of(first, files))
            return path
        if has_only_adapter(files):
            return _download_adapter(name, revision, info)
        cached = find_cached(name, revision)  # A GGUF file of the same repository is not the model that is wanted.
        return _download(name, revision, info, cached, check)
    except EngineError:
        raise
    except Exception as error:  # The hub's client, its HTTP library and the disk each have errors of their own.
        if not cached or must_be_latest:
            reason = _explain(name, revision, error)
            if "/" not in name:
                raise ModelLoadError(f"cannot load {model}: {reason}.\n{_in_place_of_ollama(model)}") from None
            raise _cannot_load(model, reason) from None
        log.info("using the cached copy of %s, since the hub did not supply it (%s)", model, _root_cause(error))
        return cached


def hub_name(model: str) -> str:
    """OWNER/REPO[:TYPE]. Ollama's users put the hub's host before that, and the tag `latest` in place of no type."""
    return HUB_HOST.sub("", model).removesuffix(":latest")


def find_in_cache(model: str, revision: str = MAIN) -> Path | None:
    """The cache's whole copy of OWNER/REPO[:TYPE]. This does not ask the hub."""
    name, _, gguf_type = hub_name(model).partition(":")
    folder = None if gguf_type else find_cached(name, revision) or find_cached_adapter(name, revision)
    return folder or find_cached_gguf(name, revision, gguf_type)


def _has_only_gguf(files: list[str]) -> bool:
    """Such a repository may have a `config.json` too, for the hub's own use."""
    return bool(gguf_models(files)) and not any(file.endswith(".safetensors") for file in files)


def _choose(model: str, files: list[str], gguf_type: str) -> str:
    if first := choose_gguf(files, gguf_type):
        return first
    wanted = gguf_type or DEFAULT_TYPE
    if not (models := gguf_models(files)):
        raise _cannot_load(model, f"that repository has no GGUF file, so it has no {wanted}")
    raise ModelLoadError(
        f"cannot load {model}: it has no GGUF file of the type {wanted}. Give a file's path, or a repository's name "
        f"with :TYPE or :FILE after it. It has {', '.join(models)}"
    )


def _download_gguf(name: str, revision: str, info: Any, first: str, cached: Path | None, check: Check) -> Path:
    shards = shard_names(first)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings}
    if lacking := [shard for shard in shards if shard not in sizes]:
        raise _cannot_load(name, f"that repository has no {lacking[0]}")
    if not cached:
        described = info.gguf or {}
        if described.get("architecture") == "clip":  # The hub describes one of the files, here a vision projector.
            described = {}
        if "architecture" in described:
            try:
                find_architecture(described["architecture"])
            except ValueError as error:
                raise _cannot_load(name, str(error)) from None
        check(GgufSize(sum(sizes[shard] for shard in shards), described.get("total", 0), first))
    paths = download_weights(name, info.sha, shards)
    record_commit(name, revision, info.sha)
    return paths[0]


def _download_projector(name: str, commit: str, model: Path, candidates: list[str]) -> None:
    """The model is of use without it, so a failure costs only the images. The next start tries again."""
    snapshot = cache_folder(name) / "snapshots" / commit
    if not candidates or any((snapshot / file).exists() for file in candidates):
        return
    try:
        if may_have_projector(read_header(model)):
            download_weights(name, commit, candidates[:1])
    except Exception as error:
        log.warning("going on without %s, which images need (%s)", candidates[0], _root_cause(error))


def _download(name: str, revision: str, info: Any, cached: Path | None, check: Check) -> Path:
    from huggingface_hub import hf_hub_download

    files = [file.rfilename for file in info.siblings]
    if CONFIG not in files:
        raise _cannot_load(name, f"that repository has no {CONFIG}, and no GGUF file")
    folder = Path(hf_hub_download(name, CONFIG, revision=info.sha)).parent
    _ = Checkpoint(folder).spec  # Reading it refuses a model that cannot run.
    # Weights that have no index are one file, which some tools give a name of their own.
    single = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    single = [WEIGHTS] if WEIGHTS in single else single
    if WEIGHTS_INDEX not in files and len(single) != 1:
        raise _cannot_load(name, f"that repository has no {WEIGHTS}, and no GGUF file")
    if TOKENIZER not in files:
        raise _cannot_load(name, f"that repository has no {TOKENIZER}")
    for file in files:
        # The pattern is anchored at the root, since folders such as onnx/ have files of the same names.
        if any(PurePosixPath("/", file).match(f"/{pattern}") for pattern in SMALL_FILES):
            hf_hub_download(name, file, revision=info.sha)
    missing = [file for file in SafetensorsFolder(folder).indexed_shards or single if not (folder / file).exists()]
    if missing and not cached:  # A new commit of a cached model seldom has new weights, so it is let through.
        check(Checkpoint(folder))
    download_weights(name, info.sha, missing)
    record_commit(name, revision, info.sha)
    return folder


def _download_adapter(name: str, revision: str, info: Any) -> Path:
    from huggingface_hub import hf_hub_download

    files = [file.rfilename for file in info.siblings]
    folder = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=info.sha)).parent
    read_peft_config(folder)  # Reading it refuses an adapter that cannot be served.
    if ADAPTER_WEIGHTS not in files:
        raise ModelLoadError(lacks_weights(name))
    for file in files:
        if file.startswith(("tokenizer", "chat_template")) and file.endswith((".json", ".jinja")):
            hf_hub_download(name, file, revision=info.sha)
    download_weights(name, info.sha, [ADAPTER_WEIGHTS])
    record_commit(name, revision, info.sha)
    return folder


def _ask_hub(name: str, revision: str, seconds: float) -> Any:
    """The revision's latest commit and its files.

    An HTTP timeout covers neither a name look-up nor an answer that trickles in, so a thread asks and may be abandoned.
    """
    from huggingface_hub import model_info

    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(model_info(name, revision=revision, timeout=2 * seconds, files_metadata=True))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="vsgl-hub", daemon=True).start()
    if not wait([answer], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s")
    return answer.result()


def _explain(name: str, revision: str, error: Exception) -> str:
    from huggingface_hub.constants import ENDPOINT
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, DownloadError):
        return str(error)
    if isinstance(error, GatedRepoError):
        said = error.server_message or _root_cause(error)
        return f'it is gated, and the hub says "{said}". Ask for access at {ENDPOINT}/{name}, then {LOG_IN}'
    if isinstance(error, RepositoryNotFoundError):
        return f"it is not a folder, and the Hugging Face hub shows no such model. If it is private, {LOG_IN}"
    if isinstance(error, RevisionNotFoundError):
        return f"it has no branch, tag or commit {revision!r}. Choose a --revision from {ENDPOINT}/{name}"
    if revision != MAIN:
        return f"--revision {revision} is not in the cache, and the hub did not supply it ({_root_cause(error)})"
    return f"it is not a folder, and the Hugging Face hub did not supply it ({_root_cause(error)})"


def _in_place_of_ollama(model: str) -> str:
    words = quote_plus(hub_name(model).replace(":", " "), errors="replace")
    return (
        "vsgl downloads from the Hugging Face hub, where a name is OWNER/REPO[:TYPE]. For example, Ollama's qwen3:8b "
        f"is Qwen/Qwen3-8B-GGUF:Q4_K_M. To find this one: https://huggingface.co/models?library=gguf&search={words}\n"
        "What `ollama pull` has fetched needs no download: `vsgl run` and `vsgl serve` take it by Ollama's name."
    )


def _root_cause(error: BaseException) -> str:
    """The first line of the innermost error, which names the status code or the network's fault."""
    while error.__cause__ is not None:
        error = error.__cause__
    return first_line(error)


def _cannot_load(model: str, reason: str) -> ModelLoadError:
    advice = f"To try a small model: vsgl-launch --model {SMALL_MODEL}"
    if model == SMALL_MODEL:
        advice = "Check the network, or give a folder: vsgl-launch --model FOLDER"
    return ModelLoadError(f"cannot load {model}: {reason}.\n{advice}")
