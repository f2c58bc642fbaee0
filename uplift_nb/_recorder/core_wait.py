"""Tells a thread's wait for a core from its wait for the GIL. Both make a stack sample late."""

import ctypes
import os
import sys

# Python's own calls let go of the GIL, and the stack that is about to be read would move on.
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None


def read_core_wait() -> float:
    """The seconds for which the calling thread has been ready and not run. Only Linux counts."""
    if not _libc or (file := _libc.open(b"/proc/thread-self/schedstat", os.O_CLOEXEC)) < 0:
        return 0.0
    text = ctypes.create_string_buffer(96)
    length = _libc.read(file, text, ctypes.c_size_t(len(text) - 1))
    _libc.close(file)
    return int(text.value.split()[1]) / 1e9 if length > 0 else 0.0
