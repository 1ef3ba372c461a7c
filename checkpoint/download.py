"""Downloading weights into the Hugging Face cache, so that a download that stops for any reason goes on later.

huggingface_hub starts a file afresh in each process. So the bytes are fetched here, with HTTP ranges, into the cache's
`blobs/SHA256.incomplete`. That becomes the blob once its hash is right, and the library then links the snapshot to it.
The library is slow to import, so each function imports what it uses.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from vsgl.checkpoint.download_progress import Progress

SHA256 = re.compile(r"[0-9a-f]{64}")
# These are the waits between attempts that bring nothing new. After the last of them, the download fails.
PAUSE_SECONDS = (0, 1, 2, 4, 8, 15)


class DownloadError(Exception):
    """Its message completes "cannot load MODEL: "."""


@dataclass(frozen=True)
class Blob:
    """A file of the hub, and its place in the cache. It is named by its sha256, so no other file can continue it."""

    url: str
    size: int
    path: Path

    @property
    def partial(self) -> Path:
        return self.path.with_suffix(".incomplete")

    @property
    def held(self) -> int:
        """The bytes that are on the disk."""
        return next((file.stat().st_size for file in (self.path, self.partial) if file.exists()), 0)


def cache_folder(name: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def download_weights(name: str, commit: str, files: list[str]) -> list[Path]:
    """The files' paths in the commit's snapshot. They come one at a time on this thread, where Ctrl-C can stop them."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    snapshot = cache_folder(name) / "snapshots" / commit
    blobs = {file: blob for file in files if not (snapshot / file).exists() and (blob := _find(name, commit, file))}
    if lacking := {blob.path: blob for blob in blobs.values() if not blob.path.exists()}:
        try:
            _download_all(name, list(lacking.values()))
        except HfHubHTTPError as error:
            # A mirror may redirect to the hub itself. Only the library knows to which other hosts the token may go.
            if error.response.status_code != HTTPStatus.UNAUTHORIZED:
                raise
    paths = [Path(hf_hub_download(name, file, revision=commit)) for file in files]
    for file, blob in blobs.items():
        # On a file system that has no links, the library has made a copy. An older blob may be another snapshot's.
        if blob.path in lacking and not (snapshot / file).is_symlink():
            blob.path.unlink(missing_ok=True)
    return paths


def _find(name: str, commit: str, file: str) -> Blob | None:
    """The library is left a file that has no sha256, which is a small one, and one that is too large for plain HTTP."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE

    url = hf_hub_url(name, file, revision=commit)
    try:
        found = get_hf_file_metadata(url)
    except Exception:  # The library asks again, with its own retries, and explains a refusal.
        return None
    if found.etag and SHA256.fullmatch(found.etag) and found.size and found.size <= MAX_HTTP_DOWNLOAD_SIZE:
        return Blob(url, found.size, cache_folder(name) / "blobs" / found.etag)
    return None


def _download_all(name: str, blobs: list[Blob]) -> None:
    folder = blobs[0].path.parent
    folder.mkdir(parents=True, exist_ok=True)
    total = sum(blob.size for blob in blobs)
    held = sum(blob.held for blob in blobs)
    if total - held > (free := shutil.disk_usage(folder).free):
        raise DownloadError(
            f"it needs {(total - held) / 1e9:,.1f} GB more on the disk, but {folder} has {free / 1e9:,.1f} GB free; "
            "make room, or set HF_HUB_CACHE to a folder on another disk"
        )
    with Progress(name, total, held) as progress:
        for blob in blobs:
            others = held - blob.held
            with _locked(blob, progress):
                if not blob.path.exists():  # Another process may have finished it meanwhile.
                    _download(blob, progress, others)
            held = others + blob.size
            progress.show(held)


@contextmanager
def _locked(blob: Blob, progress: Progress) -> Iterator[None]:
    """This is the lock that the library takes for the same blob."""
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    repository = blob.path.parents[1]
    lock = repository.parent / ".locks" / repository.name / f"{blob.path.name}.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(WeakFileLock(lock, timeout=0.1))
        except TimeoutError:
            progress.say("waiting for another process, which is downloading the same file")
            stack.enter_context(WeakFileLock(lock))
        yield


def _download(blob: Blob, progress: Progress, others: int) -> None:
    """`others` is the bytes that the other files have on the disk."""
    is_resumed = blob.held > 0
    _fill(blob, progress, others)
    progress.say("checking the file's sha256")
    with blob.partial.open("rb") as file:
        is_right = hashlib.file_digest(file, "sha256").hexdigest() == blob.path.name
        os.fsync(file.fileno())
    if is_right:
        blob.partial.rename(blob.path)
        return
    blob.partial.unlink()
    if not is_resumed:
        raise DownloadError("a file came with the wrong sha256, and has been removed; try again")
    progress.say("the part from an earlier download was damaged, so this file starts again")
    _download(blob, progress, others)


def _fill(blob: Blob, progress: Progress, others: int) -> None:
    """Fetch the rest of the file, however often the connection drops, for as long as attempts bring something new."""
    pauses = iter(PAUSE_SECONDS)
    furthest = blob.held
    while blob.held < blob.size:
        try:
            _fetch_rest(blob, progress, others)
        except Exception as error:  # Which HTTP library raises it depends on the version of huggingface_hub.
            if not _may_pass(error):
                raise
            if blob.held > furthest:
                pauses = iter(PAUSE_SECONDS)
                furthest = blob.held
            cause = first_line(error)
            if (pause := next(pauses, None)) is None:
                raise DownloadError(f"its download broke off ({cause}); the same command continues it") from None
            progress.say(f"the download broke off ({cause}); trying again in {pause} s")
            time.sleep(pause)


def _fetch_rest(blob: Blob, progress: Progress, others: int) -> None:
    """Each attempt starts from the hub's own URL, since the address that it redirects to expires."""
    from huggingface_hub import get_session
    from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={blob.held}-", "Accept-Encoding": "identity"}
    request = get_session().stream("GET", blob.url, headers=headers, timeout=HF_HUB_DOWNLOAD_TIMEOUT)
    with request as response:
        hf_raise_for_status(response)
        # A server that ignores the range sends the file from its start.
        with blob.partial.open("ab" if response.status_code == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                file.flush()
                progress.show(others + file.tell())
                if file.tell() > blob.size:  # The hash will refuse it, and meanwhile it must not fill the disk.
                    return
    if blob.held < blob.size:
        raise EOFError("the file ended early")


def first_line(error: BaseException) -> str:
    """As much of an error as fits inside another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def _may_pass(error: Exception) -> bool:
    """A fault of the network may pass, and so may a busy server. A refusal and a fault of the disk will not."""
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return not isinstance(error, OSError)
