"""The files of the disk cache. No fault of theirs may cost more than recomputing, so none is raised.

    DIR/vsgl-kv-UID/usage         how many bytes the files take; it is also the lock
    DIR/vsgl-kv-UID/unfinished    the file that is being written
    DIR/vsgl-kv-UID/MODEL/NAME    a page or a snapshot, and then a checksum of its name and its bytes

Ranks and servers share the folder and its cap. Whoever writes holds the lock, and first adds to the usage. So a crash
can only leave that too high, and then the files are counted a little sooner. Reading takes no lock.
"""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vsgl.protocol.errors import EngineError
from vsgl.runtime import log
from vsgl.runtime.host import kv_cache_folder

CHECKSUM_BYTES = 4
USAGE_BYTES = 8
BLOCK_BYTES = 4096  # A file takes whole blocks.
LISTING_BYTES = 256  # Its name takes about this much of its folder.
MAX_FILES = 200_000  # Counting them must stay quick, so a tiny file counts as this part of the cap.
TRIMMED_SHARE = 0.9  # Eviction leaves this much of the cap in use, so that it is rarely needed.


class KvFolder:
    def __init__(self, kv_cache_dir: str, model: str, cap: int) -> None:
        self.kv_cache_dir = kv_cache_dir
        self.model = model[:32]
        self.cap = cap
        self.has_warned = False

    def locate(self) -> Path | None:
        """The model's folder. Each job asks again, since the user may have removed the cache meanwhile."""
        with self._tolerating_faults():
            return kv_cache_folder(self.kv_cache_dir) / self.model
        return None

    def write(self, name: str, data: memoryview, used_at: float | None) -> int:
        """Returns how many bytes were written."""
        size = len(data) + CHECKSUM_BYTES
        checksum = _checksum(name, data)
        with self._tolerating_faults(), self._locked() as (root, usage):
            if self._charge(size) > self.cap:
                return 0
            self._add_usage(root, usage, self._charge(size))
            unfinished = root / "unfinished"
            try:
                with open(unfinished, "xb", opener=_open_private) as file:
                    file.write(data)
                    file.write(checksum)
                mark_used(unfinished, used_at)
                (root / self.model).mkdir(mode=0o700, exist_ok=True)
                unfinished.replace(root / self.model / name)
            finally:
                unfinished.unlink(missing_ok=True)
            return size
        return 0

    def trim(self) -> None:
        """The cap may be lower than the last server's."""
        with self._tolerating_faults(), self._locked() as (root, usage):
            self._add_usage(root, usage, 0)

    def clear(self) -> None:
        with self._tolerating_faults():
            for path in (kv_cache_folder(self.kv_cache_dir) / self.model).glob("*"):
                path.unlink(missing_ok=True)  # The host's other ranks are doing the same.

    def _charge(self, size: int) -> int:
        return max(size + -size % BLOCK_BYTES + LISTING_BYTES, self.cap // MAX_FILES)

    def _add_usage(self, root: Path, usage: int, more: int) -> None:
        record = os.pread(usage, USAGE_BYTES + CHECKSUM_BYTES, 0)
        used = int.from_bytes(record[:USAGE_BYTES])
        if record[USAGE_BYTES:] != _checksum("usage", record[:USAGE_BYTES]) or used + more > self.cap:
            used = self._evict(root, more)
        total = (used + more).to_bytes(USAGE_BYTES)
        os.pwrite(usage, total + _checksum("usage", total), 0)

    def _evict(self, root: Path, more: int) -> int:
        """Remove the files that were used longest ago, of any model, to make room for `more`. Returns the usage."""
        files = sorted(self._list_files(root))
        used = sum(size for _, size, _ in files)
        for _, size, path in files:
            if used + more <= self.cap * TRIMMED_SHARE:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _list_files(self, root: Path) -> Iterator[tuple[float, int, str]]:
        for folder, _, names in os.walk(root):
            for name in names if folder != str(root) else []:
                with suppress(FileNotFoundError):  # A reader may have removed it as damaged.
                    found = os.lstat(path := f"{folder}/{name}")
                    yield found.st_mtime, self._charge(found.st_size), path

    @contextmanager
    def _locked(self) -> Iterator[tuple[Path, int]]:
        root = kv_cache_folder(self.kv_cache_dir)
        usage = _open_private(root / "usage", os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            (root / "unfinished").unlink(missing_ok=True)  # Its writer has died.
            yield root, usage
        finally:
            os.close(usage)

    @contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EngineError) as error:
            if not self.has_warned:
                log.warning("the disk cache has failed, so some prompts will be computed again: %s", error)
            self.has_warned = True


def mark_used(path: Path, used_at: float | None) -> bool:
    """Returns whether the file is there. With no time, it is only looked for."""
    with suppress(OSError):
        if used_at is None:
            return path.exists()
        os.utime(path, (used_at, used_at))
        return True
    return False


def read(path: Path, data: memoryview) -> bool:
    """Fill `data`, if the file is whole. A damaged one is removed, so that it will be written again."""
    with suppress(OSError), open(path, "rb") as file:
        if file.readinto(data) == len(data) and file.read(CHECKSUM_BYTES + 1) == _checksum(path.name, data):
            return True
    with suppress(OSError):
        path.unlink()
    return False


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    """The name is part of it, so that one entry's bytes cannot pass for another's."""
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(CHECKSUM_BYTES)


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)
