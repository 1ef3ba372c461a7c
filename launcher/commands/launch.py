"""`vsgl launch`: start a coding agent on a model, and a server for it if there is none."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from vsgl.launcher.commands.activity import say, warn
from vsgl.launcher.commands.agents import AGENTS, Agent, Target
from vsgl.launcher.commands.model_server import ModelServer, server_with
from vsgl.launcher.commands.serve import ServeOptions, ServeParser
from vsgl.protocol.errors import EngineError
from vsgl.protocol.validation import JsonObject

CONTEXT_LENGTH = 65536
WORKING_TOKENS = 4096  # Beside its first prompt, an agent needs this many for a task and an answer.
CRAMPED_BELOW = 32768
NO_KEY = "none"  # An agent that is given no key looks for the user's own.


def main(arguments: list[str]) -> NoReturn:
    """The exit status is the agent's."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    ours = arguments[:split]
    parser = ServeParser(
        "vsgl launch",
        f"Start a coding agent on a model. Arguments after -- go to the agent. A new server gets --context-length "
        f"{CONTEXT_LENGTH} and a disk cache, unless the flags say otherwise.",
    )
    parser.add_argument("agent", choices=AGENTS, help="the agent's command")
    parser.add_argument(
        "--model",
        "-m",
        dest="name",
        metavar="MODEL",
        required=True,
        help="a name from `vsgl list`, a path, or a name on the hub",
    )
    parser.add_argument("--no-disk-cache", action="store_true", help="keep no prompt on the disk")
    parser.add_serve_flags()
    given = parser.read(ours)
    options = parser.take_options(given, ours)
    if given["no_disk_cache"] and options.config.kv_cache_dir:
        parser.refuse("--no-disk-cache and --kv-cache-dir contradict each other; keep one")
    agent = AGENTS[given["agent"]]
    if not (program := shutil.which(given["agent"])):
        raise EngineError(f"{given['agent']} is not on the PATH; to install it, run: npm install -g {agent.package}")
    with (
        server_with(given["name"], options, _defaults(options, given["no_disk_cache"])) as server,
        tempfile.TemporaryDirectory(prefix="vsgl-launch-") as folder,
    ):
        if given["no_disk_cache"] and server.card().get("disk_cache"):
            way_out = "remove kv-cache-dir from the models file" if server.is_new else "to start another, give --port 0"
            raise EngineError(f"the server at {server.url} has a disk cache; {way_out}")
        server.load()
        card = server.card()  # Only now does its context length count the size of the KV pool.
        context_length = card["context_length"]
        _check_context(agent, server.model, context_length)
        _describe(server, card)
        say(f"starting {agent.title} on {server.model}, with a context of {context_length:,} tokens")
        key = (options.config.api_key or NO_KEY).strip()
        no_proxy = _no_proxy(server.remote.host)
        target = Target(server.url, server.model, key, context_length, _sees(server), no_proxy, Path(folder))
        set_up = agent.set_up(target)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(agent.hidden)}
        environment = inherited | dict.fromkeys(["NO_PROXY", "no_proxy"], target.no_proxy) | set_up.environment
        status = _run([program, *set_up.arguments, *arguments[split + 1 :]], environment)
    sys.exit(status)


def _defaults(options: ServeOptions, no_disk_cache: bool) -> JsonObject:
    defaults: JsonObject = {"context_length": CONTEXT_LENGTH}
    if options.config.caching and not no_disk_cache:
        defaults["kv_cache_dir"] = str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vsgl", "kv"))
    return defaults


def _check_context(agent: Agent, model: str, tokens: int) -> None:
    problem = f"{model} has a context of {tokens:,} tokens, and {agent.title}'s first prompt takes about "
    problem += f"{agent.first_prompt:,}"
    way_out = "choose a model with a longer context, or give the server more with --context-length or free memory"
    if tokens < agent.first_prompt + WORKING_TOKENS:
        raise EngineError(f"{problem}, which leaves no room to work; {way_out}")
    if tokens < CRAMPED_BELOW:
        warn(f"{problem}, so it will compact its history very often; {way_out}")


def _describe(server: ModelServer, card: JsonObject) -> None:
    if card.get("disk_cache"):
        place = f"in {server.kv_cache_dir}" if server.kv_cache_dir else "where the server's log says"
        say(f"the disk cache is {place}; its files reveal the prompts, and so the code that the agent reads")
    else:
        say("the server has no disk cache (--kv-cache-dir), so long prompts are read again once the model has stopped")
    if server.remote.log:
        say(f"the server's log, which shows the progress of a long prompt, is {server.remote.log}")
    else:
        say("the server's log, which shows the progress of a long prompt, is where that server was started")


def _sees(server: ModelServer) -> bool:
    _, shown = server.remote.call("/api/show", {"model": server.model})
    return "vision" in shown.get("capabilities", [])


def _no_proxy(host: str) -> str:
    """A proxy would get the prompts and the key, and could not reach this machine's loopback."""
    usual = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    return "*" if usual == "*" else ",".join(filter(None, [usual, host]))


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Returns the exit status as a shell would give it. The terminal sends its keys' signals to the agent itself."""
    process = subprocess.Popen(command, env=environment)
    usual = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGQUIT)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        usual[number] = signal.signal(number, lambda received, _: process.send_signal(received))
    status = process.wait()
    for number, handler in usual.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status
