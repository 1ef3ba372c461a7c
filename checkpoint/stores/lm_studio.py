"""LM Studio's store, which has PUBLISHER/REPO/FILE.gguf.

Its users know a model by the repository's name in lower case, without -GGUF, and with @TYPE if it has several files.
An embedder's name also has text-embedding- before it.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from vsgl.checkpoint.formats.gguf_file_names import choose_gguf, gguf_models, gguf_type
from vsgl.checkpoint.stores.stored import StoredModel, files_in

STORE = "LM Studio"
HOME_POINTER = ".lmstudio-home-pointer"
USUAL_HOMES = (".lmstudio", ".cache/lm-studio")


def find_models() -> Iterator[StoredModel]:
    for folder in _model_folders():
        paths = [path.split("/", 2) for path in files_in(folder, "*/*/**/*.gguf")]
        for (publisher, repository), own in groupby(paths, key=lambda parts: parts[:2]):
            yield from _models_of(folder, publisher, repository, [parts[2] for parts in own])


def _models_of(folder: Path, publisher: str, repository: str, files: list[str]) -> Iterator[StoredModel]:
    key = repository.lower().removesuffix("-gguf")
    models = gguf_models(files)
    for file in models:
        names = [f"{key}@{gguf_type(file, files).lower()}", f"{publisher}/{repository}/{file}"]
        if file == (choose_gguf(files, "") or models[0]):
            names += [key, f"{publisher}/{key}", f"{publisher}/{repository}"]
        if "embed" in key:
            names += [f"text-embedding-{name}" for name in names if "/" not in name]
        name = key if len(models) == 1 else names[0]
        yield StoredModel(name, STORE, folder / publisher / repository / file, tuple(names))


def _model_folders() -> list[Path]:
    """A user may have moved LM Studio's home, and within that may have chosen another folder for the models."""
    homes = [Path.home() / name for name in USUAL_HOMES]
    with suppress(OSError, ValueError):
        homes = [Path((Path.home() / HOME_POINTER).read_text("utf-8").strip())]
    for home in homes:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return [Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])]
    return [home / "models" for home in homes]
