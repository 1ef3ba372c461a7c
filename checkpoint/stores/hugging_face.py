"""The Hugging Face cache. A model is OWNER/REPO, and a GGUF file is OWNER/REPO:TYPE, as `--model` takes them."""

from collections.abc import Iterator
from pathlib import Path

from vsgl.checkpoint.formats.gguf_file_names import gguf_models, gguf_type
from vsgl.checkpoint.formats.small_files import CONFIG
from vsgl.checkpoint.hub_cache import MAIN, find_cached, find_cached_gguf
from vsgl.checkpoint.stores.stored import StoredModel, files_in
from vsgl.protocol.errors import ModelLoadError

STORE = "Hugging Face"


def find_models() -> Iterator[StoredModel]:
    from huggingface_hub.constants import HF_HUB_CACHE  # The hub's package is slow to import.

    for folder in sorted(Path(HF_HUB_CACHE).glob("models--*")):
        repository = folder.name.removeprefix("models--").replace("--", "/")
        try:
            yield from _models_of(repository, folder)
        except (OSError, ValueError, ModelLoadError) as error:  # One damaged repository must not hide the others.
            yield StoredModel(repository, STORE, folder, problem=str(error))


def _models_of(repository: str, folder: Path) -> Iterator[StoredModel]:
    in_commits = files_in(folder, "snapshots/*/**/*.gguf")
    files = sorted({path.split("/", 2)[2] for path in in_commits})
    types = [gguf_type(file, files) for file in gguf_models(files)]
    if whole := find_cached(repository, MAIN):
        yield StoredModel(repository, STORE, whole)
    elif not types and files_in(folder, f"snapshots/*/{CONFIG}"):
        yield StoredModel(repository, STORE, folder, problem=_lacking(repository))
    usual = None if whole else find_cached_gguf(repository, MAIN, types[0] if len(types) == 1 else "")
    for wanted in types:
        name = f"{repository}:{wanted}"
        if path := find_cached_gguf(repository, MAIN, wanted):
            aliases = (name, repository) if path == usual else (name,)
            # Ollama's users put the hub's host before such a name.
            yield StoredModel(name, STORE, path, (*aliases, *(f"hf.co/{alias}" for alias in aliases)))
        else:
            yield StoredModel(name, STORE, folder, problem=_lacking(name))


def _lacking(name: str) -> str:
    return f"the cache lacks some of the files that vsgl reads; run: vsgl pull {name}"
