#!/usr/bin/env python3
"""Run the real coding agents against vsgl, set up as docs/guide/clients.md says, and print a table of what passed.

    npm install --prefix AGENTS @openai/codex @anthropic-ai/claude-code opencode-ai @qwen-code/qwen-code
    scripts/agents/make_model.py MODEL
    unshare -rn scripts/agents/run.py MODEL AGENTS

The agents are other people's programs, so they get an empty environment, an empty home and no network but loopback.
Every request and response is kept, in a folder that is named at the end.
"""

import argparse
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from urllib.request import urlopen

import page
from agents import AGENTS, Agent
from proxy import SERVER_PORT, Exchange, dictating
from scenarios import Scenario, ScenarioError, scenarios_of

TASK = "Read the notes in this folder."
LAST_WORDS = "All the notes are read."
TIMEOUT_SECONDS = 600
# A template may rewrite the end of the previous prompt, and the cache holds only whole pages.
MOST_TOKENS_RECOMPUTED = 32


class Conversation:
    """One agent's way through one scenario."""

    def __init__(self, agent: Agent, scenario: Scenario, project: Path) -> None:
        self.agent = agent
        self.scenario = scenario
        self.script = scenario.script(agent, project)
        self.exchanges: list[Exchange] = []
        self.turns: list[Exchange] = []  # These leave out side requests, such as the one for a title.
        self.finished = False
        self.failure: str | None = None

    def answer(self, exchange: Exchange) -> str:
        self.exchanges.append(exchange)
        if not json.loads(exchange.request).get("tools") and self.agent.compaction not in exchange.request:
            return "Notes"
        self.turns.append(exchange)
        try:
            return self.script.send(exchange.request) if len(self.turns) > 1 else next(self.script)
        except StopIteration:
            self.finished = True
        except ScenarioError as error:
            self.failure = f"request {len(self.exchanges)}: {error}"
        return LAST_WORDS

    def fault(self, status: int, output: str) -> str | None:
        """The first thing that went wrong, given the agent's exit status and what it printed."""
        for number, exchange in enumerate(self.exchanges, 1):
            if exchange.error:
                return f"request {number}: {exchange.error}"
        if self.failure:
            return self.failure
        if status or not self.finished or LAST_WORDS not in output:
            return f"the agent stopped after request {len(self.exchanges)} with status {status}: {output[-200:]!r}"
        for before, after in pairwise(self.turns):
            compacts = any(self.agent.compaction in turn.request for turn in (before, after))
            lost = before.tokens[1] - after.tokens[0]
            if self.scenario.keeps_prefix and not compacts and lost > MOST_TOKENS_RECOMPUTED:
                return f"request {self.exchanges.index(after) + 1}: {lost} tokens of the last prompt were not cached"
        return None

    def figures(self) -> tuple[str, str]:
        """The size of the first prompt, and the cached share of each later one. A star marks a compaction."""
        answered = [turn for turn in self.turns if not turn.error]
        shares = [
            f"{100 * turn.tokens[0] // turn.tokens[1]}{'*' * (self.agent.compaction in turn.request)}"
            for turn in answered[1:]
        ]
        return f"{answered[0].tokens[1]:,}" if answered else "", " ".join(shares)


def require_loopback_alone() -> None:
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        raise SystemExit(f"this network namespace has {', '.join(names)}, not lo alone; run this under `unshare -rn`")


@contextmanager
def serving(model: Path, folder: Path) -> Iterator[None]:
    launch = Path(sys.executable).with_name("vsgl-launch")
    # The default endpoint is a file that is named after the port, which a server in another namespace may also have.
    addresses = ["--port", str(SERVER_PORT), "--endpoint", f"ipc://{folder}/engine"]
    with open(folder / "server.log", "w") as log:
        server = subprocess.Popen([launch, model, *page.server_flags(), *addresses], stdout=log, stderr=log)
    try:
        while not _is_healthy():
            if server.poll() is not None:
                raise SystemExit(f"the server did not start; see {log.name}")
            time.sleep(0.2)
        yield
    finally:
        server.terminate()
        server.wait()


def _is_healthy() -> bool:
    with suppress(OSError), urlopen(f"http://127.0.0.1:{SERVER_PORT}/health", timeout=5):
        return True
    return False


def run_agent(agent: Agent, command: list[str], search_path: str, folder: Path) -> tuple[int, str]:
    """Run `command` in `folder`/project, with a new home that holds only the page's set-up."""
    set_up = page.set_up(agent.title)
    for name in ("home", "project", "tmp"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_files(folder / "home", set_up.files)
    variables = [f"HOME={folder}/home", f"TMPDIR={folder}/tmp", f"PATH={search_path}"]
    with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
        process = subprocess.Popen(
            ["env", "-i", *variables, "sh", "-ec", f'{set_up.shell}exec "$@"', "sh", *command],
            cwd=folder / "project",
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(TIMEOUT_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # This also ends whatever the agent left running.
    return process.wait(), (folder / "stdout").read_text()


def write_files(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def version_of(agent: Agent, search_path: str, folder: Path) -> str:
    _, output = run_agent(agent, [agent.command[0], "--version"], search_path, folder)
    if not (version := re.search(r"\d+(\.\d+)+", output)):
        raise SystemExit(f"{agent.title} did not start: {(folder / 'stderr').read_text()}")
    return version[0]


def play(agent: Agent, scenario: Scenario, search_path: str, folder: Path) -> tuple[Conversation, str | None]:
    conversation = Conversation(agent, scenario, folder / "project")
    write_files(folder / "project", scenario.files)
    with dictating(conversation.answer):
        status, output = run_agent(agent, [*agent.command, *scenario.flags, TASK], search_path, folder)
    for number, exchange in enumerate(conversation.exchanges, 1):
        write_files(folder, {f"{number}.request.json": exchange.request, f"{number}.response": exchange.response})
    return conversation, conversation.fault(status, output)


def main() -> None:
    commands = {agent.command[0]: agent for agent in AGENTS}
    names = [scenario.name for scenario in scenarios_of(AGENTS[0])]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a model's folder, with Qwen3.5's template or Qwen3's")
    parser.add_argument("installed", type=Path, help="the folder that npm installed the agents into")
    parser.add_argument("--agents", nargs="+", choices=commands, default=list(commands))
    parser.add_argument("--scenarios", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    require_loopback_alone()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if not (node := shutil.which("node")):
        raise SystemExit("node is not on the path; install Node.js 20 or later")
    search_path = f"{args.installed.resolve()}/node_modules/.bin:{Path(node).parent}:/usr/bin:/bin"
    records = Path(tempfile.mkdtemp(prefix="vsgl-agents-"))
    faults = []
    with serving(args.model, records):
        print("| Agent | Scenario | Result | First prompt | Cached in each later one, % |\n|-|-|-|-|-|")
        for name in args.agents:
            agent = commands[name]
            version = version_of(agent, search_path, records / f"{name}-version")
            for scenario in (each for each in scenarios_of(agent) if each.name in args.scenarios):
                folder = records / f"{name}-{scenario.name}"
                conversation, fault = play(agent, scenario, search_path, folder)
                cells = [f"{agent.title} {version}", scenario.name, "FAIL" if fault else "pass"]
                print(f"| {' | '.join([*cells, *conversation.figures()])} |", flush=True)
                if fault:
                    faults.append(f"{folder.name}: {fault}")
    print(f"\nA star marks the request for a summary. The requests and responses are in {records}.", *faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
