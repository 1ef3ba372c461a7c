"""Reading the set-up from the code blocks of docs/guide/clients.md, so that we run what a user is told to write."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/guide/clients.md").read_text()


@dataclass(frozen=True)
class SetUp:
    files: dict[str, str]  # Their paths start at the home folder.
    shell: str


def server_flags() -> list[str]:
    (flags,) = re.findall(r"^vsgl-launch MODEL (.*)$", _section("Setting an agent up by hand"), re.MULTILINE)
    return shlex.split(flags)


def set_up(agent: str) -> SetUp:
    """A block is a file if the sentence before it ends with that file's path. An `sh` block is run before the agent."""
    section = _section(agent)
    files = re.findall(r"`~/([^`]+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL)
    return SetUp(dict(files), "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)))


def _section(title: str) -> str:
    (section,) = re.findall(rf"^##+ {title}\n(.*?)(?=^##)", PAGE, re.MULTILINE | re.DOTALL)
    return section
