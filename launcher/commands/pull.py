"""`vsgl pull`: download a model that can run on this machine, and say how to run it."""

import shlex
import sys

from vsgl.client.commands.terminal import format_bytes, one_line
from vsgl.launcher.flags import EngineParser, flags_of
from vsgl.runtime import log, log_output, start_logging, take_over_stderr
from vsgl.runtime.config import EngineConfig

# These say which files are wanted, and how the model will be run, which decides whether it fits.
SETTINGS = ("revision", "mmproj", "quantization", "dtype", "device", "backend", "tp", "task")


def main(arguments: list[str]) -> bool:
    parser = EngineParser("vsgl pull", "Download a model from the Hugging Face hub. If it stops, run it again.")
    parser.add_argument("model", metavar="MODEL", help="OWNER/REPO, or OWNER/REPO:TYPE for a GGUF file")
    parser.add_settings(without=EngineConfig.model_fields.keys() - SETTINGS)
    settings = parser.read(arguments)
    config = parser.check(settings, arguments)
    take_over_stderr()
    start_logging(config.log_level)
    log.info("looking for %s", one_line(config.model))
    # These are slow to import, so the line above comes first.
    from vsgl.checkpoint.adapters import is_adapter, open_adapter
    from vsgl.checkpoint.card import read_card
    from vsgl.checkpoint.hub import hub_name
    from vsgl.launcher.adapters import base_of
    from vsgl.launcher.preflight import download

    try:
        path = download(config, for_later=True)
        if has_base := is_adapter(path):
            base, revision = base_of(open_adapter(path), config.model)
            path = download(config.model_copy(update={"model": base, "revision": revision}), for_later=True)
        card = read_card(path, config.task, config.mmproj)
    except KeyboardInterrupt:
        print("vsgl: stopped; the same command continues the download", file=sys.stderr)
        raise
    name = hub_name(settings.pop("model"))
    flags = [word for setting, value in settings.items() if value for word in (flags_of(setting)[0], value)]
    purpose, command = ("chat with", "vsgl run") if card.task == "generate" else ("serve", "vsgl serve")
    if has_base:
        purpose, command = "serve", "vsgl-launch"
    log_output.flush()
    print(one_line(f"{name} is ready ({format_bytes(card.file_bytes)}). To {purpose} it:"))
    print("  " + one_line(shlex.join([*command.split(), name, *flags])))
    return True
