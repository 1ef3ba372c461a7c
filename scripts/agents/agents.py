"""What differs between the agents: their commands, their tools' names, and the words by which a request is known."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


def call(name: str, **arguments: object) -> str:
    """A call as Qwen3.5 writes it. The server reads this form between these tags with Qwen3's template too."""
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@dataclass(frozen=True)
class Deferred:
    search: str  # This call finds the tool,
    found: str  # and these words of its definition or its name then come back.
    use: str  # This calls the tool,
    result: str  # and these words then come back.
    flags: tuple[str, ...] = ()
    keeps_prefix: bool = True


@dataclass(frozen=True)
class Agent:
    title: str  # This is its heading on the page.
    command: tuple[str, ...]  # It does one task, which is its last argument, and exits.
    read: Callable[[Path], str]
    view: Callable[[Path], str]
    rejection: str  # These words come back for a call to a tool that the agent does not have.
    compaction: str  # These words are in its request for a summary.
    deferred: Deferred | None = None
    # Some agents send an image only if these files in the project say that the model can see.
    vision_files: dict[str, str] = field(default_factory=dict)


AGENTS = [
    Agent(
        "Codex",
        ("codex", "exec", "--skip-git-repo-check"),
        read=lambda path: call("exec_command", cmd=f"cat {path}"),
        view=lambda path: call("view_image", path=path),
        rejection="unsupported call: apply_patch",
        compaction="CONTEXT CHECKPOINT COMPACTION",
        deferred=Deferred(
            call("tool_search", query="get_goal", limit=2),
            "Get the current goal",
            call("goals.get_goal"),
            "remainingTokens",
            flags=("-m", "gpt-5.5"),
        ),
    ),
    Agent(
        "Claude Code",
        ("claude", "-p"),
        read=lambda path: call("Read", file_path=path),
        view=lambda path: call("Read", file_path=path),
        rejection="No such tool available: apply_patch",
        compaction="Respond with TEXT ONLY",
        deferred=Deferred(
            call("ToolSearch", query="select:CronList", max_results=1),
            '"tool_reference"',
            call("CronList"),
            "No scheduled jobs",
        ),
    ),
    Agent(
        "opencode",
        ("opencode", "run"),
        read=lambda path: call("read", filePath=path),
        view=lambda path: call("read", filePath=path),
        rejection="unavailable tool 'apply_patch'",
        compaction="You are a context summarization agent",
        vision_files={
            "opencode.json": json.dumps(
                {"provider": {"vsgl": {"models": {"local": {"modalities": {"input": ["text", "image"]}}}}}}
            )
        },
    ),
    Agent(
        "Qwen Code",
        ("qwen",),
        read=lambda path: call("read_file", file_path=path),
        view=lambda path: call("read_file", file_path=path),
        rejection="not found in registry",
        compaction="generate the <state_snapshot>",
        deferred=Deferred(
            call("tool_search", query="select:exit_plan_mode"),
            "<functions>",
            call("exit_plan_mode", plan="Read the notes."),
            "requires permission to use",  # It knows the tool, and there is nobody to ask.
            keeps_prefix=False,  # It adds the tool to `tools`, with nothing to say that it was deferred.
        ),
        vision_files={
            ".qwen/settings.json": json.dumps({"model": {"generationConfig": {"modalities": {"image": True}}}})
        },
    ),
]
