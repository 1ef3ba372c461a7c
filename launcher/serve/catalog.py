"""Which models a server offers, under which names, and with which settings.

Only the user's command line, the models file and the stores put a model here. A request can then choose among these
names, and nothing else. The stores are read again at each `scan`, so a model that is pulled needs no restart.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol, TypeVar

from vsgl.checkpoint.card import ModelCard, read_card
from vsgl.checkpoint.formats.gguf_file_names import is_projector, shard_names
from vsgl.checkpoint.formats.gguf_projector_search import files_beside
from vsgl.checkpoint.formats.small_files import blaming
from vsgl.checkpoint.hub import fetch, find_in_cache
from vsgl.checkpoint.stores import find_stored_models, hugging_face
from vsgl.checkpoint.stores.stored import StoredModel
from vsgl.launcher.adapters import find_adapter
from vsgl.launcher.pinning import read_user_files
from vsgl.launcher.preflight import check_parallelism, check_speculation, check_takes_adapters, download
from vsgl.launcher.serve.models_file import ModelTable
from vsgl.protocol.errors import EngineError, InvalidRequestError, ModelLoadError
from vsgl.protocol.names import plain_name
from vsgl.protocol.status import ModelTask
from vsgl.protocol.validation import JsonObject
from vsgl.runtime import log
from vsgl.runtime.config import NO_PROJECTOR, EngineConfig

LOCAL = "local"  # This is the store of a model that was given by its path.
NO_TABLE = ModelTable({})
DISK_CACHE_FLAGS = ("kv_cache_dir", "kv_cache_dir_gb")  # These are for the models that keep KV, and skip the others.


@dataclass(frozen=True)
class Runnable:
    config: EngineConfig  # Its models are paths, so an engine that starts with it downloads nothing.
    card: ModelCard
    draft_card: ModelCard | None = None
    keep_alive: float | None = None
    adapter_bytes: int = 0  # The size of its adapters' files.


@dataclass(frozen=True)
class Entry:
    name: str
    aliases: tuple[str, ...]
    store: str
    runnable: Runnable | None
    problem: str | None = None  # Why it is not runnable.

    @property
    def adapters(self) -> list[str]:
        return [*self.runnable.config.lora] if self.runnable else []


class Named(Protocol):
    @property
    def name(self) -> str:
        """The one that lists show."""

    @property
    def aliases(self) -> tuple[str, ...]:
        """The others that find it."""


Model = TypeVar("Model", bound=Named)


def by_name(models: Sequence[Model]) -> dict[str, Model]:
    """By each `plain_name`. A model's own name comes before another's alias, and an earlier model before a later."""
    aliased = {plain_name(alias): model for model in reversed(models) for alias in model.aliases}
    return aliased | {plain_name(model.name): model for model in reversed(models)}


def is_path(model: str, stored: dict[str, StoredModel]) -> bool:
    """A listed name comes before a folder that happens to be called so. With ./ before it, it is the folder."""
    return os.path.exists(os.path.expanduser(model)) and plain_name(model) not in stored


class Catalog:
    def __init__(self, arguments: Iterable[str], flags: JsonObject, tables: dict[str, ModelTable]) -> None:
        """An argument is MODEL or NAME=MODEL. With none, all that is in the models file and the stores is offered."""
        self._flags = flags
        self._tables = tables
        self._table_names = {plain_name(name): name for name in tables}
        self._downloaded: dict[tuple[str, str | None], Path] = {}  # By the model and its revision.
        self.named: dict[str, str] = {}
        for argument in arguments:
            name, _, model = (argument, "", "") if os.path.exists(argument) else argument.partition("=")
            if not name or (not model and name != argument):
                raise InvalidRequestError(f"{argument!r} must be MODEL or NAME=MODEL")
            if plain_name(name) in map(plain_name, self.named):
                raise InvalidRequestError(f"the name {name} is given twice")
            self.named[name] = model or name
        if flags.get("mmproj") not in (None, NO_PROJECTOR) and len(self.named) != 1:
            raise InvalidRequestError("--mmproj is for one model; name just that one, or set mmproj in the models file")
        if flags.get("lora") and len(self.named) != 1:
            raise InvalidRequestError("--lora is for one model; name just that one, or set lora in the models file")

    def download_missing(self) -> None:
        """Download each model that the command line names and this machine lacks. Nothing else here downloads."""
        stored = by_name(find_stored_models()) if self.named else {}
        for name, given in self.named.items():
            model = self._model_of(given)
            config = _merge(self._flags, self._table([name, given]).settings, {"model": model})
            for one in [config, config.for_draft_model] if config.uses_draft_model else [config]:
                found = self._locate(one.model, one.revision, stored)
                if not found or (found.problem and found.store == hugging_face.STORE):
                    self._downloaded[one.model, one.revision] = download(one)
            for adapter, path in config.lora.items():
                find_adapter(adapter, path)

    def scan(self) -> list[Entry]:
        """A file's header is read once, and again only if the file has changed."""
        all_stored = find_stored_models()
        stored = by_name(all_stored)
        declared = self.named or {name: name for name, table in self._tables.items() if "model" in table.settings}
        entries = [self._declared_entry(name, given, stored) for name, given in declared.items()]
        taken = set(map(plain_name, declared))
        for model in [] if self.named else all_stored:
            # If another model has its name, as two publishers' copies do in LM Studio, an alias takes its place.
            names = [name for name in (model.name, *model.aliases) if stored[plain_name(name)] is model]
            if names and plain_name(names[0]) not in taken:
                entries.append(self._entry(replace(model, name=names[0]), self._table(names), stored))
        return _without_collisions(entries)

    def unused_tables(self, entries: list[Entry]) -> list[str]:
        """The names in the models file that fit no model, which may be misspelt."""
        known = by_name(entries)
        return [] if self.named else [name for name in self._tables if plain_name(name) not in known]

    def _model_of(self, given: str) -> str:
        """A name of the models file stands for that table's model."""
        return str(self._table([given]).settings.get("model", given))

    def _table(self, names: Iterable[str]) -> ModelTable:
        found = (self._table_names.get(plain_name(name)) for name in names)
        return next((self._tables[name] for name in found if name is not None), NO_TABLE)

    def _declared_entry(self, name: str, given: str, stored: dict[str, StoredModel]) -> Entry:
        model = self._model_of(given)
        table = self._table([name, given])
        try:
            found = self._require(model, (self._flags | table.settings).get("revision"), stored)
        except ModelLoadError as error:
            return Entry(name, (), LOCAL, None, str(error))
        # Unless it is given a new name, a model keeps its others. That of a file is its absolute path.
        own = (os.path.abspath(os.path.expanduser(model)),) if found.store == LOCAL else (found.name, *found.aliases)
        aliases = own if name == model else ()
        return self._entry(replace(found, name=name, aliases=aliases), self._table([name, given, *aliases]), stored)

    def _entry(self, model: StoredModel, table: ModelTable, stored: dict[str, StoredModel]) -> Entry:
        try:
            return Entry(model.name, model.aliases, model.store, self._runnable(model, table, stored))
        except EngineError as error:
            return Entry(model.name, model.aliases, model.store, None, str(error))

    def _runnable(self, model: StoredModel, table: ModelTable, stored: dict[str, StoredModel]) -> Runnable:
        """The models file overrides the flags, and those override what the store says."""
        if model.problem:
            raise ModelLoadError(model.problem)
        own = {"model": str(model.path), "served_model_name": model.name, "revision": None}
        config = _merge(model.settings, self._flags, table.settings, own)
        check_parallelism(config)
        check_speculation(config)
        read_user_files(config)
        if model.projector and not config.mmproj and _can_use(model, config.task):
            config = config.model_copy(update={"mmproj": str(model.projector)})
        card = _card(model.path, config.task, config.mmproj)
        if not config.caching or card.spec.encoder:
            flags = {name: value for name, value in self._flags.items() if name not in DISK_CACHE_FLAGS}
            config = _merge(model.settings, flags, table.settings, own, {"mmproj": config.mmproj})
        draft_card = None
        check_takes_adapters(config, card.spec)
        adapters = {name: find_adapter(name, given, may_download=False) for name, given in config.lora.items()}
        changes: JsonObject = {"lora": {name: str(adapter.path) for name, adapter in adapters.items()}}
        if config.uses_draft_model:
            draft_card = _card(self._require(str(config.draft_model), None, stored).path, "generate", NO_PROJECTOR)
            changes["draft_model"] = str(draft_card.path)
        if config.context_length:  # One flag is for all models, and some have a shorter context.
            longest = card.spec.context_length if "context_length" in table.settings else card.context_length
            changes["context_length"] = min(config.context_length, longest)
        adapter_bytes = sum(adapter.files[0].stat().st_size for adapter in adapters.values())
        return Runnable(config.model_copy(update=changes), card, draft_card, table.keep_alive, adapter_bytes)

    def _require(self, model: str, revision: str | None, stored: dict[str, StoredModel]) -> StoredModel:
        if not (found := self._locate(model, revision, stored)):
            raise ModelLoadError(f"{model} is not on this machine; check its path, or run: vsgl pull {model}")
        return found

    def _locate(self, model: str, revision: str | None, stored: dict[str, StoredModel]) -> StoredModel | None:
        if is_path(model, stored):
            with blaming(Path(model)):
                return StoredModel(model, LOCAL, fetch(model, revision=revision))
        if path := self._downloaded.get((model, revision)):
            return StoredModel(model, hugging_face.STORE, path)
        if revision:
            path = find_in_cache(model, revision)
            return StoredModel(model, hugging_face.STORE, path) if path else None
        return stored.get(plain_name(model))


def _without_collisions(entries: list[Entry]) -> list[Entry]:
    """A name has one meaning. A model cannot run if one of its adapters has a name that something else has too."""
    names = Counter([*by_name([entry for entry in entries if entry.runnable])])
    names.update(plain_name(name) for entry in entries for name in entry.adapters)

    def checked(entry: Entry) -> Entry:
        for name in entry.adapters:
            if names[plain_name(name)] > 1:
                problem = f"its adapter {name} has the name of a model or of another adapter; rename it"
                return replace(entry, runnable=None, problem=problem)
        return entry

    return list(map(checked, entries))


def _merge(*layers: JsonObject) -> EngineConfig:
    """A later layer's settings replace an earlier one's. Within the sampling defaults, that goes field by field."""
    settings: JsonObject = {}
    sampling: JsonObject = {}
    for layer in layers:
        if layer.get("kv_cache_gb") or layer.get("kv_cache_tokens"):  # These are two ways to give one size.
            settings |= {"kv_cache_gb": None, "kv_cache_tokens": None}
        settings |= layer
        if defaults := EngineConfig(sampling_defaults=layer.get("sampling_defaults")).sampling_defaults:
            sampling |= defaults.model_dump(exclude_none=True)
            settings["sampling_defaults"] = sampling
    return EngineConfig(**settings)


def _can_use(model: StoredModel, task: ModelTask | None) -> bool:
    """The user did not ask for the projector that a store names, so a fault in it costs only the images."""
    try:
        _card(model.path, task, str(model.projector))
    except ModelLoadError as error:
        _log_once(f"{model.name} will refuse images: {error}")
        return False
    return True


@lru_cache(maxsize=1024)
def _log_once(message: str) -> None:
    log.info("%s", message)


def _stamp(path: Path, mmproj: str | None) -> object:
    """This changes when the model's files do. The names of the files beside a GGUF model decide on its projector."""
    names: list[str] = []
    if path.is_dir():
        files = list(filter(Path.is_file, path.iterdir()))
    else:
        folder, names = files_beside(path)
        projectors = [Path(mmproj)] if mmproj else [folder / name for name in names if is_projector(name)]
        files = [*map(path.with_name, shard_names(path.name)), *filter(os.path.isfile, projectors)]
    return tuple(names), frozenset((file.name, file.stat().st_size, file.stat().st_ctime_ns) for file in files)


def _card(path: Path, task: ModelTask | None, mmproj: str | None) -> ModelCard:
    with blaming(path):
        stamp = _stamp(path, mmproj)
    card = _card_or_problem(path, task, mmproj, stamp)
    if isinstance(card, str):
        raise ModelLoadError(card)
    return card


@lru_cache(maxsize=1024)
def _card_or_problem(path: Path, task: ModelTask | None, mmproj: str | None, stamp: object) -> ModelCard | str:
    """`stamp` changes when the files do. A fault of the system's may pass without that, so it is not kept."""
    try:
        return read_card(path, task, mmproj)
    except ModelLoadError as error:
        if isinstance(error.__context__, OSError):
            raise
        return str(error)
    except Exception as error:  # A store may hold any file, and an odd one must not hide the other models.
        return f"cannot read {path}: {error!r:.200}"
