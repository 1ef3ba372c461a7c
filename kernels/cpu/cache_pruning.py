"""Removing the compiled kernels of other versions of vsgl, once nothing uses them.

Each version has a folder of its own, and several may be installed at once. So a folder goes only if no running process
holds it, and none has used it for a month. Like the cache itself, nothing here may stop a start.
"""

import fcntl
import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

UNUSED_SECONDS = 30 * 24 * 3600
FOLDER = re.compile(r"kernels-[0-9a-f]{16}")
FILE = re.compile(r".+\.nb[ic](\.tmp\.\w+)?")  # An index or machine code, or one that a killed process was writing.


@cache
def hold(folder: Path) -> None:
    """Mark a folder as used now, and keep it from being pruned for as long as this process lives."""
    with suppress(OSError):
        os.utime(folder)
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


def prune_beside(own: Path) -> None:
    """Remove the unused folders that lie beside this version's."""
    with suppress(OSError):
        for folder in own.parent.iterdir():
            if folder != own and FOLDER.fullmatch(folder.name):
                with suppress(OSError):  # It is held, or is a link, or has a file that is not ours.
                    _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        found = os.fstat(descriptor)
        cutoff = time.time() - UNUSED_SECONDS
        if found.st_uid != os.getuid() or found.st_mtime > cutoff:
            return
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        tree = list(os.walk(folder, topdown=False))
        files = [Path(parent, name) for parent, _, names in tree for name in names if FILE.fullmatch(name)]
        # Releases up to 0.2.0 do not mark their folder, but the file system notes when its files were last read.
        if any(max(times.st_atime, times.st_mtime) > cutoff for times in map(os.lstat, files)):
            return
        for file in files:
            file.unlink()
        for parent, _, _ in tree:
            os.rmdir(parent)
    finally:
        os.close(descriptor)
