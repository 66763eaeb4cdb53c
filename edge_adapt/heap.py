"""Keeping glibc's heap from holding memory that the process no longer uses. Elsewhere these do nothing."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def release() -> None:
    """Hand freed memory back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def keep_only(largest: int) -> None:
    """Give each block over `largest` bytes back as soon as it is freed, so that rare large ones leave no holes.

    This holds for the whole process, so it is for commands to call, not for the library.
    """
    if _GLIBC and _GLIBC.mallopt(_M_MMAP_THRESHOLD, largest):
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 6 * largest)
