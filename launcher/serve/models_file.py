"""The TOML file that gives a model settings of its own. It has a table for each name, whose keys are flags."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path

from vsgl.launcher.flags import flags_of
from vsgl.launcher.foreign_flags import advise
from vsgl.protocol.durations import read_duration
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.config import NO_PROJECTOR, EngineConfig

SERVER_SETTINGS = ("host", "port", "api_key", "allowed_origins", "log_level")  # No model has its own.
# These make sense only for a server of one model.
LAUNCH_SETTINGS = ("served_model_name", "endpoint", "shared_key", "nnodes", "node_rank", "dist_init_addr")
PATH_SETTINGS = ("model", "draft_model", "chat_template")  # Each of these may also be something other than a path.
NAMES = {flag: name for name in EngineConfig.model_fields for flag in flags_of(name)} | {"--keep-alive": "keep_alive"}


@dataclass(frozen=True)
class ModelTable:
    settings: JsonObject  # These are fields of `EngineConfig`.
    keep_alive: float | None = None


def usual_models_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "vsgl", "models.toml")


def read_models_file(given: str | None) -> dict[str, ModelTable]:
    """The usual file need not exist."""
    path = Path(given).expanduser().absolute() if given else usual_models_file()
    if not given and not path.exists():
        return {}
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
        return {name: _read_table(name, table, path.parent) for name, table in tables.items()}
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequestError(f'{path}: {error}; a name with : or / goes in quotes, as ["qwen3:8b"]') from None
    except ValueError as error:
        raise InvalidRequestError(f"{path}: {error}") from None


def _read_table(model: str, table: object, folder: Path) -> ModelTable:
    if not isinstance(table, dict):
        raise ValueError(f'{model} is outside any table; put it under a model\'s name, such as ["qwen3:8b"]')
    try:
        settings = {_setting_of(key, value): value for key, value in table.items()}
        keep_alive = settings.pop("keep_alive", None)
        if "kv_cache_dir_gb" in settings and "kv_cache_dir" not in settings:
            raise ValueError("kv-cache-dir-gb limits a whole folder, so give the model a kv-cache-dir of its own too")
        _resolve_paths(settings, folder)
        if "lora" in settings:
            adapters = EngineConfig(lora=settings["lora"]).lora
            settings["lora"] = {name: _local_or_as_given(path, folder) for name, path in adapters.items()}
        EngineConfig(**settings)
        return ModelTable(settings, None if keep_alive is None else read_duration(keep_alive))
    except ValueError as error:
        raise ValueError(f"[{model}]: {error}") from None


def _setting_of(key: str, value: object) -> str:
    flag = f"--{key.replace('_', '-')}"
    name = NAMES.get(flag)
    if name in SERVER_SETTINGS:
        raise ValueError(f"{key} is for the whole server, so give it as a flag")
    if name in LAUNCH_SETTINGS:
        raise ValueError(f"{key} is only for vsgl-launch")
    if not name and isinstance(value, dict):
        raise ValueError(f'it has a table {key}; a name with a dot goes in quotes, as ["qwen2.5"]')
    if not name:
        raise ValueError(f"{key}: {advise(flag, NAMES)}")
    return name


def _resolve_paths(settings: JsonObject, folder: Path) -> None:
    """A relative path starts from the file's own folder, wherever the server is started."""
    for name, value in settings.items():
        if not isinstance(value, str):
            continue
        path = folder / os.path.expanduser(value)
        is_policy = name == "schedule_policy" and ".py:" in value
        is_projector = name == "mmproj" and value != NO_PROJECTOR
        if name == "kv_cache_dir" or is_policy or is_projector:
            settings[name] = str(path)
        elif name in PATH_SETTINGS:
            settings[name] = _local_or_as_given(value, folder)


def _local_or_as_given(value: str, folder: Path) -> str:
    path = folder / os.path.expanduser(value)
    return str(path) if value and os.path.exists(path) else value
