"""Keeping compiled kernels on disk. The cache only saves time, so nothing that is wrong with it may stop a start.

numba's own cache raises if a file is damaged or the disk is full, and ignores a folder that it cannot write to. It also
numbers a function's signatures in one index, so a lost index or a race between ranks can pair a signature with the code
of another. Here each signature has files of its own, and a checksum. Whatever cannot be read is compiled again.
"""

import hashlib
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import IndexDataCacheFile, NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from vsgl.kernels.cpu.cache_pruning import hold, prune_beside
from vsgl.protocol.errors import EngineError
from vsgl.protocol.messages import PAGE_SIZE
from vsgl.runtime.host import user_folder


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


# A kernel includes the functions and constants that it uses from other files, so the folder is named after them all.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
FOLDER_NAME = f"kernels-{_digest(_SOURCES + bytes([PAGE_SIZE]))}"


def _folders() -> Iterator[Path]:
    """The usual folder, and then a spare one for when the usual one cannot be written."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    yield Path(os.environ.get("NUMBA_CACHE_DIR") or caches / "vsgl") / FOLDER_NAME
    with suppress(OSError, EngineError):
        yield user_folder() / FOLDER_NAME


def prune_other_versions() -> None:
    for folder in _folders():
        prune_beside(folder)


class KernelCache(NullCache):  # type: ignore[misc]
    """One kernel's cache. numba calls `load_overload` for each new signature, and `save_overload` if it compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self.own_source = _digest(Path(function.__code__.co_filename).read_bytes())  # It may lie outside `kernels`.
        self.was_damaged = False
        self.save_error: str | None = None  # Why no folder took the compiled code.

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for folder in _folders():
            try:
                if entry := self._files(folder, signature, context.codegen()).load(signature):
                    hold(folder)
                    return _rebuild(context, *entry)
            except OSError:
                continue
            except Exception:  # Unpickling a damaged file can raise nearly anything.
                self.was_damaged = True
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # The code holds addresses that are valid only in this process.
            return
        code = dumps(compiled._reduce())
        errors = []
        for folder in _folders():
            files = self._files(folder, signature, compiled.codegen)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                files.flush()  # `save` reads the index first, so a damaged one has to be replaced.
                files.save(signature, (zlib.crc32(code), code))
                hold(folder)
                return
            except OSError as error:
                errors.append(f"{folder}: {error.strerror}")
        self.save_error = errors[0]

    def _files(self, folder: Path, signature: Any, codegen: Any) -> Any:
        """The index (.nbi) and the code (.nbc) of one signature on one kind of CPU. Each is replaced atomically."""
        variant = (signature, self.own_source, codegen.magic_tuple(), numba.__version__, sys.implementation.cache_tag)
        return IndexDataCacheFile(str(folder), f"{self.name}-{_digest(repr(variant).encode())}", FOLDER_NAME)


def _rebuild(context: Any, checksum: int, code: bytes) -> Any:
    # Damage inside the machine code would unpickle without an error, and then crash or give wrong answers.
    if zlib.crc32(code) != checksum:
        raise ValueError("the checksum differs")
    return CompileResult._rebuild(context, *pickle.loads(code))
