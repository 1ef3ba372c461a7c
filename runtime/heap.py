"""Giving memory that has been freed back to the system."""

import ctypes
import gc
from contextlib import suppress


def release_freed_memory() -> None:
    """Call this once a process has loaded. Parsing a large vocabulary leaves some 100 MB of holes in glibc's heap."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has this function.
        ctypes.CDLL(None).malloc_trim(0)
