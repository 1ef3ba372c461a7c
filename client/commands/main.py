"""`vsgl`: its flags, and which command they go to."""

import argparse
import signal
import sys
from importlib.metadata import version
from pathlib import Path

from vsgl.client.commands.batch import run_batch_file
from vsgl.client.commands.chat import run_chat
from vsgl.client.commands.remote import Remote
from vsgl.client.commands.status import show_status
from vsgl.protocol.errors import EngineError
from vsgl.runtime.config import DEFAULT_HOST, DEFAULT_PORT
from vsgl.runtime.keys import API_KEY_VARIABLE, find_api_key


def make_parser() -> argparse.ArgumentParser:
    server = argparse.ArgumentParser(add_help=False)
    server.add_argument("--host", default=DEFAULT_HOST, help="the server's address (default: %(default)s)")
    server.add_argument("--port", type=int, default=DEFAULT_PORT, help="its HTTP port (default: %(default)s)")
    server.add_argument("--api-key", help=f"its key (default: ${API_KEY_VARIABLE})")
    parser = argparse.ArgumentParser(prog="vsgl", description="Use a server that vsgl-launch has started.")
    parser.add_argument("--version", action="version", version=f"vsgl {version('vsgl')}")
    commands = parser.add_subparsers(required=True, metavar="{chat,status,batch}")

    chat = commands.add_parser("chat", parents=[server], help="talk to the model")
    chat.add_argument("--system", help="a system message")
    chat.add_argument("--no-thinking", dest="thinking", action="store_false", help="ask for answers with no thought")
    chat.add_argument("--temperature", type=float, help="0 is greedy (default: the model's)")
    chat.add_argument("--max-tokens", type=int, help="the most in an answer (default: no limit)")
    chat.set_defaults(run=run_chat)

    status = commands.add_parser("status", parents=[server], help="show health and load; exits with 1 if unhealthy")
    status.add_argument("--json", dest="as_json", action="store_true", help="print every field, as JSON")
    status.set_defaults(run=show_status)

    batch = commands.add_parser("batch", parents=[server], help="run a file of requests in OpenAI's batch format")
    batch.add_argument("source", type=Path, metavar="IN.jsonl")
    batch.add_argument("-o", "--output", type=Path, metavar="OUT.jsonl", help="(default: standard output)")
    batch.add_argument("--overwrite", action="store_true", help="empty OUT.jsonl first, whatever it holds")
    batch.set_defaults(run=run_batch_file)
    return parser


def main() -> None:
    options = vars(make_parser().parse_args())
    command = options.pop("run")
    try:
        remote = Remote(options.pop("host"), options.pop("port"), find_api_key(options.pop("api_key")))
        sys.exit(0 if command(remote, **options) else 1)
    except (EngineError, OSError) as error:
        sys.exit(f"vsgl: error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
