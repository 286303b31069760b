"""Settings for glibc's allocator, under which a process reuses freed memory as torch does on GPUs.

By default every large tensor goes back to the kernel, and each step pays to fault the same pages in again. glibc
reads the settings only as a program starts, so they reach the processes that plait starts, and no others.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "GLIBC_TUNABLES"
_SETTINGS = {
    "mmap_max": 0,
    "trim_threshold": 2**40,
    "hugetlb": 1,
    # Small chunks parked in these two caches keep large free ones from merging, and the heap would keep growing.
    "tcache_count": 0,
    "mxfast": 0,
}
_TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _SETTINGS.items())
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4
_LARGE = 2**22
"""Blocks of this many bytes come in huge pages, which are quick to fault in."""


@contextmanager
def malloc_tunables() -> Iterator[bool]:
    """Set the tunables for programs started in this block, unless the user has set any. Yield whether it did."""
    is_new = sys.platform == "linux" and _VARIABLE not in os.environ
    if is_new:
        os.environ[_VARIABLE] = _TUNABLES
    try:
        yield is_new
    finally:
        if is_new:
            del os.environ[_VARIABLE]


def release_large_blocks() -> None:
    """From now on, return large blocks to the kernel, and return the heap's free pages at once.

    That costs time, and saves about a sixth of the peak memory. It also keeps the heap from growing where sizes keep
    changing: a small block that lives on in the place of a large one sends the next large one to new pages.
    """
    if os.environ.get(_VARIABLE, _TUNABLES) == _TUNABLES and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE)
        libc.malloc_trim(0)


def discard_pages(address: int, size: int) -> None:
    """Return the pages inside an allocation to the kernel. They read as zeros afterwards, and come back when used."""
    skipped = -address % mmap.PAGESIZE
    if sys.platform == "linux" and (pages := (size - skipped) // mmap.PAGESIZE) > 0:
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


def reexec_with_malloc_tunables() -> None:
    """Start this program again in place, if it lacks the settings."""
    with malloc_tunables() as is_new:
        if is_new:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
