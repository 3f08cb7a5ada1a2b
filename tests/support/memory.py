"""The memory that a process holds."""

import ctypes
import gc

import psutil


def host_memory():
    """Resident bytes, without the free blocks that glibc holds on to: those come and go."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return psutil.Process().memory_info().rss
