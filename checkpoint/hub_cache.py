"""The Hugging Face cache on this disk: which whole copies of a model it has, and which commit a revision stands for.

Nothing here asks the hub. huggingface_hub is slow to import, so each function imports what it uses.
"""

import secrets
from contextlib import suppress
from pathlib import Path

from vsgl.checkpoint.download import cache_folder
from vsgl.checkpoint.formats.gguf_file_names import choose_gguf, shard_names
from vsgl.checkpoint.formats.safetensors_folder import ADAPTER_WEIGHTS, SafetensorsFolder
from vsgl.checkpoint.formats.small_files import CONFIG, TOKENIZER

MAIN = "main"


def find_cached(name: str, revision: str) -> Path | None:
    """The cache's folder for this model, if it is whole."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    shards = SafetensorsFolder(folder).shards
    return folder if shards and all((folder / file).exists() for file in [TOKENIZER, *shards]) else None


def find_cached_adapter(name: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(name, ADAPTER_WEIGHTS, revision=revision)
    return Path(weights).parent if isinstance(weights, str) else None


def find_cached_gguf(name: str, revision: str, gguf_type: str) -> Path | None:
    """The cache's whole copy of this revision.

    Each type is downloaded by itself, so `main` may have moved on since this one was. The latest copy that belongs to
    no other branch or tag then stands in for it.
    """
    refs = _cached_refs(name)
    copies = {}
    for commit in cache_folder(name).glob("snapshots/*"):
        files = [str(path.relative_to(commit)) for path in commit.rglob("*.gguf")]
        if (first := choose_gguf(files, gguf_type)) and set(shard_names(first)) <= set(files):
            copies[commit.name] = commit / first
    if (exact := copies.get(refs.get(revision, revision))) or revision != MAIN:
        return exact
    unnamed = [path for commit, path in copies.items() if commit not in refs.values()]
    return max(unnamed, key=lambda path: path.lstat().st_mtime, default=None)


def _cached_refs(name: str) -> dict[str, str]:
    """The commit that each branch and tag had when a file was last downloaded by its name."""
    refs = cache_folder(name) / "refs"
    return {str(path.relative_to(refs)): path.read_text() for path in refs.rglob("*") if path.is_file()}


def record_commit(name: str, revision: str, commit: str) -> None:
    """This follows a download, so one that fails halfway leaves the earlier commit there to start from.

    The library would record the branch's commit of this moment, which may no longer be the one that was downloaded.
    """
    if _cached_refs(name).get(revision, revision) == commit:
        return
    ref = cache_folder(name) / "refs" / revision
    written = ref.with_name(f"{ref.name}.{secrets.token_hex(4)}.tmp")
    with suppress(OSError):  # A cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        written.write_text(commit)
        written.replace(ref)
