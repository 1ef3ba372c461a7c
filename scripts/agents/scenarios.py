"""The scenarios. Each is a generator that yields what the model says, and is sent the agent's next request."""

import base64
import random
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path

from agents import Agent, call

Script = Generator[str, str, None]
RED_SQUARE = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAEklEQVR4nGP4z8CAFWEXHbQSACj/P8Fu7N9hAAAAAElFTkSuQmCC"
SUMMARY = "<summary>The files up to here held nothing of note.</summary>"
MOST_FILES = 60  # Together they are more than twice the page's context.


class ScenarioError(Exception):
    """The agent's request was not the one that a right answer leads to."""


@dataclass(frozen=True)
class Scenario:
    name: str
    script: Callable[[Agent, Path], Script]
    flags: tuple[str, ...] = ()
    files: dict[str, str] = field(default_factory=dict)  # These go into the project's folder.
    keeps_prefix: bool = True


def scenarios_of(agent: Agent) -> list[Scenario]:
    scenarios = [Scenario("loop", _loop), Scenario("unlisted", _unlisted)]
    if deferred := agent.deferred:
        scenarios.append(Scenario("deferred", _deferred, deferred.flags, keeps_prefix=deferred.keeps_prefix))
    return [*scenarios, Scenario("image", _image, files=agent.vision_files), Scenario("full", _full)]


def _loop(agent: Agent, project: Path) -> Script:
    for name in ("first", "second", "third"):
        yield from _read_note(agent, project, name)


def _unlisted(agent: Agent, project: Path) -> Script:
    _expect(agent.rejection, (yield call("apply_patch", input="*** Begin Patch\n*** End Patch")))
    yield from _read_note(agent, project, "later")


def _deferred(agent: Agent, project: Path) -> Script:
    assert agent.deferred
    _expect(agent.deferred.found, (yield agent.deferred.search))
    _expect(agent.deferred.result, (yield agent.deferred.use))
    yield from _read_note(agent, project, "later")


def _image(agent: Agent, project: Path) -> Script:
    path = project / "square.png"
    path.write_bytes(base64.b64decode(RED_SQUARE))
    _expect(RED_SQUARE, (yield agent.view(path)))
    yield from _read_note(agent, project, "later")


def _full(agent: Agent, project: Path) -> Script:
    """The model reads files of about 2,500 tokens until the agent asks for a summary, and then goes on."""
    words = ["page", "token", "cache", "step", "layer", "=", "(", ")", "return", "self.rows", "16", "queue"]
    for number in range(MOST_FILES):
        choose = random.Random(number).choices
        path = project / f"part{number}.txt"
        path.write_text("".join(" ".join(choose(words, k=30)) + "\n" for _ in range(55)))
        if agent.compaction in (yield agent.read(path)):
            break
    else:
        raise ScenarioError(f"the agent read {MOST_FILES} files and did not compact")
    _expect("held nothing of note", (yield SUMMARY))
    yield from _read_note(agent, project, "later")


def _read_note(agent: Agent, project: Path, name: str) -> Script:
    path = project / f"{name}.txt"
    note = f"This is the {name} note."
    path.write_text(f"{note}\n")
    _expect(note, (yield agent.read(path)))


def _expect(words: str, request: str) -> None:
    if words not in request:
        raise ScenarioError(f"the agent's next request does not have {words!r}")
