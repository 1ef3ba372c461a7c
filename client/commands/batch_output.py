"""The output of `vsgl batch`, which is also the only record of how far a run has come.

A row's `id` ends with the tag of its line. So a file that has only rows for the input's lines is a run of that input,
and is continued. Any other file is refused. Only `--overwrite` removes anything but a row that was cut off.
"""

import fcntl
import json
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from vsgl.client.commands.batch_input import TAG_DIGITS, Line
from vsgl.client.commands.batch_models import BatchModels
from vsgl.client.commands.terminal import one_line
from vsgl.protocol.errors import EngineError
from vsgl.protocol.validation import JsonObject

ID_PREFIX = "batch_req_"
ROW_OPENING = f'{{"id": "{ID_PREFIX}'.encode()
# In the rows of `vsgl serve`, these digits come before the tag. Such a run gives each line the model that it names.
# `vsgl-launch` answers to any name, and nothing else in a row tells the two apart.
SERVE_MARK = "5e12fe00"
WAY_OUT = "give another --output, or add --overwrite to replace the file"


@dataclass
class EarlierRun:
    """What a file already holds of a run of this input."""

    failed: dict[str, bool] = field(default_factory=dict)  # By tag, for each line that has a row.
    models: dict[str, str] = field(default_factory=dict)  # By tag, the model that answered.
    was_served: bool = False  # Whether it has rows of `vsgl serve`.
    size: int = 0  # The file's bytes, without a last row that was cut off.
    lacks_newline: bool = False


class Output:
    def __init__(self, file: TextIO, resumable: bool, earlier: EarlierRun, is_served: bool = False) -> None:
        self.file = file
        self.resumable = resumable
        self.done = set(earlier.failed)  # The tags of the lines that have a row.
        self.failed = sum(earlier.failed.values())
        self._is_served = is_served

    def write(self, line: Line, row: JsonObject) -> None:
        mark = SERVE_MARK if self._is_served else secrets.token_hex(4)
        row_id = f"{ID_PREFIX}{secrets.token_hex(4)}{mark}{line.tag}"
        tqdm.write(json.dumps({"id": row_id} | row), self.file)
        self.file.flush()
        self.done.add(line.tag)
        if row["error"] is not None:
            self.failed += 1


@contextmanager
def open_output(path: Path | None, lines: list[Line], overwrite: bool, models: BatchModels) -> Iterator[Output]:
    """Open standard output, or `path` to add to the rows that it has."""
    if path is None:
        yield Output(sys.stdout, False, EarlierRun())
        return
    with path.open("a", encoding="utf-8") as file:
        if not path.is_file():  # A pipe or a terminal cannot be read back.
            yield Output(file, False, EarlierRun())
            return
        _lock(file, path)
        earlier = EarlierRun() if overwrite else read_earlier_run(path, lines)
        _check_same_models(path, earlier, lines, models)
        file.truncate(earlier.size)
        if earlier.lacks_newline:
            file.write("\n")
        yield Output(file, True, earlier, models.loads_on_demand)


def _check_same_models(path: Path, earlier: EarlierRun, lines: list[Line], models: BatchModels) -> None:
    for line in lines:
        if (answered_by := earlier.models.get(line.tag)) and answered_by != (served := models.answering(line)):
            now = f"{served} would answer it now" if served else "the server has no such model"
            raise EngineError(
                one_line(f"{path} holds an unfinished run of {answered_by}, but {now}; ")
                + f"use that model to continue it, {WAY_OUT}"
            )
    if not earlier.was_served or models.loads_on_demand:
        return
    if lacking := models.first_not_offered([line for line in lines if line.tag not in earlier.failed]):
        line, name = lacking
        raise EngineError(
            one_line(f"{path} holds a run that was begun on vsgl serve, and {line.unit} {line.number} is for {name}, ")
            + f"which this server lacks; use vsgl serve to continue it, {WAY_OUT}"
        )


def _lock(file: TextIO, path: Path) -> None:
    """The lock is on the file itself, so it holds under any of the file's names, and it ends with the process."""
    with suppress(OSError):  # Some network file systems have no locks.
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EngineError(f"another vsgl batch is writing {path}; wait for it, or give another --output") from None


def read_earlier_run(path: Path, lines: list[Line]) -> EarlierRun:
    """Refuses a file that holds anything but rows of these lines."""
    tags = {line.tag for line in lines}
    run = EarlierRun()
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            match _parse(text):
                case {"id": str(row_id), "response": response, "error": error} if row_id[-TAG_DIGITS:] in tags:
                    run.failed.setdefault(row_id[-TAG_DIGITS:], error is not None)
                    run.was_served |= row_id[:-TAG_DIGITS].endswith(SERVE_MARK)
                    if model := _model_of(response):
                        run.models[row_id[-TAG_DIGITS:]] = model
                case None if not text.strip():
                    pass
                case None if _is_cut_off_row(text, tags, follows_rows=bool(run.failed)):
                    break
                case _ if run.failed:
                    raise EngineError(
                        f"{path} has rows of this input, but its line {number:,} is not one; "
                        f"delete that line to continue the run, {WAY_OUT}"
                    )
                case {"id": str(row_id)} if row_id.startswith(ID_PREFIX):
                    raise EngineError(
                        f"{path} holds the rows of another input, or rows from vsgl 0.1.0, which do not identify "
                        f"their input; {WAY_OUT}"
                    )
                case _:
                    raise EngineError(f"{path} exists, and its line {number:,} is not a row of vsgl batch; {WAY_OUT}")
            run.size += len(text)
            run.lacks_newline = not text.endswith(b"\n")
    return run


def _parse(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _model_of(response: object) -> str | None:
    match response:
        case {"body": {"model": str(model)}}:
            return model
    return None


def _is_cut_off_row(text: bytes, tags: set[str], follows_rows: bool) -> bool:
    """Whether this is the file's end, where a run of this input stopped while it wrote a row."""
    if text.endswith(b"\n"):
        return False
    if whole_id := re.match(re.escape(ROW_OPENING) + rb"([0-9a-f]{32})", text):
        return whole_id[1][-TAG_DIGITS:].decode() in tags
    # Too little is left to tell whose row it was. After a power cut, a file may also end in zeros.
    return follows_rows and ROW_OPENING.startswith(text.rstrip(b"\0")[: len(ROW_OPENING)])
