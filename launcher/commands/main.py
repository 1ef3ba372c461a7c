"""`vsgl`: the list of its commands. Each is a module whose `main` takes the arguments, and says if it worked."""

import argparse
import signal
import sys
from importlib import import_module
from importlib.metadata import version

from vsgl.protocol.errors import EngineError
from vsgl.runtime.log_writer import CONTROLS

# Only the module of the command that is run is imported, so that a small command starts quickly.
COMMANDS = {
    "run": ("vsgl.launcher.commands.run", "chat with a model, which is downloaded and started if need be"),
    "launch": ("vsgl.launcher.commands.launch", "start a coding agent on a model"),
    "serve": ("vsgl.launcher.commands.serve", "serve all the models on this machine, or those that are named"),
    "list": ("vsgl.launcher.commands.listing", "show the models on this machine, and whether they fit"),
    "pull": ("vsgl.launcher.commands.pull", "download a model from the Hugging Face hub"),
    "ps": ("vsgl.client.commands.ps", "show the models that a server has loaded"),
    "chat": ("vsgl.client.commands.chat", "talk to a server's model"),
    "status": ("vsgl.client.commands.status", "show a server's health and load"),
    "batch": ("vsgl.client.commands.batch", "run a file of requests in OpenAI's batch format"),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vsgl", description="Find, serve and use language models.")
    parser.add_argument("--version", action="version", version=f"vsgl {version('vsgl')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, purpose) in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return parser


def main() -> None:
    module, _ = COMMANDS[make_parser().parse_args(sys.argv[1:2]).command]
    try:
        sys.exit(0 if import_module(module).main(sys.argv[2:]) else 1)
    except (EngineError, OSError) as error:
        sys.exit(CONTROLS.sub("", f"vsgl: error: {error}"))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
