"""Putting back the engine's own files. They are in /tmp, which systems and people clean out while a server runs.

A socket can be bound again only by the process that owns it, so each does that itself once its folder is back.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from vsgl.protocol.errors import EngineError
from vsgl.runtime.host import user_folder


class Keeper:
    """Knows how to make each file again, until `resources` is closed."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._makers: dict[Path, Callable[[], object]] = {}  # A folder comes before what it holds.
        resources.callback(self._makers.clear)

    def make_run_folder(self) -> str:
        """The folder of an engine's sockets and pinned files."""
        folder = tempfile.mkdtemp(prefix="run-", dir=user_folder())
        # TemporaryDirectory would not do: its finalizer also runs when a fork of this program exits.
        self._resources.callback(shutil.rmtree, folder, ignore_errors=True)
        self.keep_folder(Path(folder))
        return folder

    def keep(self, path: Path, make: Callable[[], object]) -> None:
        self._makers[path] = make

    def keep_folder(self, folder: Path) -> None:
        self.keep(folder, partial(folder.mkdir, mode=0o700, parents=True, exist_ok=True))

    def keep_contents(self, folder: Path) -> None:
        """Hold each file open. It then keeps its contents when it is removed, and they take no memory meanwhile."""
        for path in sorted(folder.rglob("*")):
            if path.is_dir():
                self.keep_folder(path)
            elif path.is_file():
                descriptor = os.open(path, os.O_RDONLY)
                self._resources.callback(os.close, descriptor)
                self.keep(path, partial(_write_again, path, descriptor))

    def forget(self, path: Path) -> None:
        self._makers.pop(path, None)

    def restore(self) -> bool:
        """Make whatever is missing. Returns whether anything was."""
        user_folder()  # This makes it, and refuses one that another user has made in its place.
        missing = [make for path, make in list(self._makers.items()) if not path.exists()]
        for make in missing:
            make()
        return bool(missing)

    def try_to_restore(self) -> bool:
        """For a loop that will try again, since a running engine can do without its files for a while."""
        with suppress(OSError, EngineError):
            return self.restore()
        return False


def _write_again(path: Path, descriptor: int) -> None:
    """The file appears whole or not at all, even on a full disk."""
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_bytes(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
    unfinished.rename(path)
