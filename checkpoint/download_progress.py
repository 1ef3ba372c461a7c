"""How far a download has come: a bar on a terminal, and elsewhere a line in the log every few seconds."""

import sys
import time
from typing import Self

from vsgl.runtime import log

LINE_SECONDS = 5.0


class Progress:
    def __init__(self, name: str, total: int, held: int) -> None:
        """`held` is the bytes that an earlier download has left."""
        # These are slow to import, and a start that downloads nothing does not need them.
        from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
        from tqdm import tqdm

        self._total = total
        self._shown = held  # The bytes and the time of the last line.
        self._shown_at = time.monotonic()
        resumed = f", of which {_megabytes(held)} are here already" if held else ""
        log.info("downloading the weights of %s: %s%s", name, _megabytes(total), resumed)
        self._has_bar = bool(sys.stderr and sys.stderr.isatty()) and not HF_HUB_DISABLE_PROGRESS_BARS
        self._bar = tqdm(
            desc="weights", total=total, initial=held, unit="B", unit_scale=True, miniters=1, disable=not self._has_bar
        )

    def show(self, held: int) -> None:
        seconds = time.monotonic() - self._shown_at
        if self._has_bar:
            self._bar.update(held - self._bar.n)
        elif held > self._shown and (seconds >= LINE_SECONDS or held == self._total):
            speed = (held - self._shown) / seconds
            done = f"{held * 100 // self._total}% of {_megabytes(self._total)}"
            log.info("%s, at %s/s; %d s left", done, _megabytes(speed), (self._total - held) / speed)
            self._shown = held
            self._shown_at += seconds
        self._shown = min(self._shown, held)  # A file may start again.

    def say(self, text: str) -> None:
        """The bar is drawn again below the line."""
        self._bar.clear()
        log.info("%s", text)
        self._bar.refresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"
