"""Reads Linux's account of a thread, which tells a wait for a core from one for the GIL."""

import ctypes
import os
import sys
from typing import NamedTuple

# Python's own calls let go of the GIL, and the stack that is about to be read would move on.
_libc = ctypes.PyDLL(None) if sys.platform == "linux" else None


class ThreadTimes(NamedTuple):
    cpu_s: float
    core_wait_s: float  # ready, and not run
    wakings: int


def read_thread_times(native_id: int | None = None) -> ThreadTimes | None:
    """By default of the calling thread. None if it has ended, or the system keeps no account."""
    folder = f"self/task/{native_id}" if native_id else "thread-self"
    if not _libc or (file := _libc.open(f"/proc/{folder}/schedstat".encode(), os.O_CLOEXEC)) < 0:
        return None
    text = ctypes.create_string_buffer(96)
    length = _libc.read(file, text, ctypes.c_size_t(len(text) - 1))
    _libc.close(file)
    if length <= 0:
        return None
    cpu_ns, wait_ns, wakings = map(int, text.value.split())
    return ThreadTimes(cpu_ns / 1e9, wait_ns / 1e9, wakings)


def read_core_wait() -> float:
    times = read_thread_times()
    return times.core_wait_s if times else 0.0
