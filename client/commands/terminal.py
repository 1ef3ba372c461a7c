"""Writing to a terminal. Answers come from a model and names from files, so neither may carry control codes."""

import re
from collections.abc import Sequence
from typing import TextIO

from vsgl.runtime.log_writer import CONTROLS


def write(text: str, stream: TextIO, dim: bool = False) -> None:
    text = CONTROLS.sub("", text)
    print(f"\x1b[2m{text}\x1b[0m" if dim and text and stream.isatty() else text, end="", file=stream, flush=True)


def one_line(text: str) -> str:
    """Line breaks become spaces, and whatever else cannot be printed is shown as its escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in re.sub(r"[\n\t]+", " ", text))


def table(rows: Sequence[Sequence[str]]) -> str:
    """A row's last cell widens no column, so a short row may end with a long remark."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    columns = range(max(map(len, cells)))
    widths = [max((len(row[column]) for row in cells if column < len(row) - 1), default=0) for column in columns]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
