"""Finding the served model together with its adapters. If the model that is named is an adapter, its base is found.

Each adapter is read before the model is downloaded, so that one which cannot be served is refused at once.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vsgl.checkpoint.adapters import is_adapter, open_adapter
from vsgl.checkpoint.adapters.stored import StoredAdapter
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import GgufSize
from vsgl.checkpoint.formats.safetensors_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from vsgl.checkpoint.formats.small_files import TOKENIZER, TOKENIZER_CONFIG
from vsgl.checkpoint.hub import fetch, find_in_cache
from vsgl.checkpoint.template_file import read_template
from vsgl.launcher.preflight import download, find_checkpoint
from vsgl.protocol.errors import InvalidRequestError, ModelLoadError
from vsgl.runtime import log
from vsgl.runtime.config import EngineConfig

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", TOKENIZER_CONFIG)  # The first that has one counts.
# Unsloth trains on its own copies in bitsandbytes' format, and has the 16-bit models under the same names without this.
UNSLOTH_COPY = re.compile(r"(unsloth/.+?)(-unsloth)?-bnb-4bit")


@dataclass(frozen=True)
class ServedModel:
    config: EngineConfig  # Its model is a whole one.
    checkpoint: Checkpoint
    adapters: dict[str, str]  # Each one's folder or GGUF file, by its name.
    template: str | None = None  # An adapter that is given as the model may bring a chat template of its own.


def find_served_model(config: EngineConfig) -> ServedModel:
    if config.served_name in config.lora:
        raise InvalidRequestError(f"--lora {config.served_name}: the model has that name; give another, as NAME=PATH")
    adapters = {name: find_adapter(name, given) for name, given in config.lora.items()}
    path = download(config)
    launched = None
    if is_adapter(path):
        launched = config.served_name
        adapters[launched] = open_adapter(path)
        config, checkpoint = _find_base(config, adapters[launched])
    else:
        checkpoint = find_checkpoint(config, path)
    template = None
    for name, adapter in adapters.items():
        log.info("the adapter %s changes %d linear layers", name, len(adapter.pairs))
        _compare_tokenizers(name, adapter.path, checkpoint)
        own = None if config.chat_template else _template_in(adapter.path)
        if not own or own.strip() == _template_of(checkpoint).strip():
            continue
        if name == launched:
            log.info("using the chat template of %s, which differs from the base model's", name)
            template = own
        else:
            log.warning("the adapter %s has a chat template of its own, which is used only with --chat-template", name)
    return ServedModel(config, checkpoint, {name: str(one.path) for name, one in adapters.items()}, template)


def find_adapter(name: str, given: str, may_download: bool = True) -> StoredAdapter:
    def refuse_whole_model(model: Checkpoint | GgufSize) -> None:
        if isinstance(model, Checkpoint):  # Only its header tells whether a GGUF file is an adapter.
            raise ModelLoadError(f"{given} is a whole model, not an adapter")

    path = Path(given).expanduser().absolute()
    if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        path = path.parent
    found = path if path.exists() else None
    with suppress(ValueError):  # A path that is not there may be no name for the hub either.
        found = found or (None if may_download else find_in_cache(given))
    try:
        if not (found or may_download):
            raise ModelLoadError(f"{given} is not on this machine; check its path, or run: vsgl pull {given}")
        return open_adapter(found or fetch(given, refuse_whole_model, with_projector=False))
    except ModelLoadError as error:
        raise ModelLoadError(f"--lora {name}: {_without_advice(error)}") from None


def _find_base(config: EngineConfig, adapter: StoredAdapter) -> tuple[EngineConfig, Checkpoint]:
    """The adapter takes the name that the model would have had, and the base model is served under its own."""
    name = config.served_name
    base, revision = base_of(adapter, config.model)
    own = {"lora": config.lora | {name: config.model}, "default_lora": config.default_lora or name}
    # A request for a name that both have must get the adapter.
    base_name = f"{base}-base" if base in own["lora"] else None
    of_base = config.model_copy(update=own | {"model": base, "revision": revision, "served_model_name": base_name})
    try:
        return of_base, find_checkpoint(of_base)
    except ModelLoadError as error:
        raise ModelLoadError(
            f"the base model of {config.model}: {_without_advice(error)}.\nOr {_way_out(config.model)}"
        ) from None


def base_of(adapter: StoredAdapter, given: str) -> tuple[str, str | None]:
    """The model that an adapter was made for, and its revision."""
    if not (base := adapter.base_model):
        raise ModelLoadError(f"{given} is a LoRA adapter that does not say which model it is for; {_way_out(given)}")
    revision = None if Path(base).exists() else adapter.base_revision
    if copy := UNSLOTH_COPY.fullmatch(base):
        base, revision = copy[1], None
    log.info("%s is a LoRA adapter, whose base model is %s%s", given, base, f" at {revision}" * bool(revision))
    return base, revision


def _way_out(given: str) -> str:
    return f"name the base model yourself: vsgl-launch BASE --lora NAME={given}"


def _without_advice(error: ModelLoadError) -> str:
    """The lines after the first say how to find some other model."""
    return str(error).partition(".\n")[0]


def _compare_tokenizers(name: str, path: Path, base: Checkpoint) -> None:
    """Trainers often save the tokenizer beside the adapter. The base model's is always the one that is used."""
    if not (path / TOKENIZER).exists():
        return
    own = Checkpoint(path)
    if changed := [text for token, text in own.vocabulary.items() if base.vocabulary.get(token) != text]:
        log.warning("the adapter %s has tokens such as %.80r, but the base model's tokenizer is used", name, changed[0])
    elif (eos := own.tokenizer_eos_id) is not None and eos not in {*base.eos_ids, base.tokenizer_eos_id}:
        text = own.vocabulary[eos]
        log.warning("the adapter %s ends a text with %.80r, and the base model does not; give it to --stop", name, text)


def _template_in(folder: Path) -> str | None:
    for name in TEMPLATE_FILES:
        with suppress(ModelLoadError):  # The file is missing, or has no template.
            return read_template(str(folder / name))
    return None


def _template_of(base: Checkpoint) -> str:
    in_header = base.format.read_json(TOKENIZER_CONFIG, optional=True).get("chat_template", "")
    return _template_in(base.folder) or str(in_header)
