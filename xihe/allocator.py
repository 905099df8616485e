"""Tuning the C library's allocator for training on a CPU."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Each update frees its arrays and the next asks for the same again. Tell glibc to keep that memory meanwhile.

    Otherwise it goes back to the system, and returns as fresh pages, each to be faulted in and zeroed.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, 2**31 - 1)
        libc.mallopt(m_mmap_max, 0)  # take large arrays from the heap too
