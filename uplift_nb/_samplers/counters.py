"""Linux's counter files, and rates from counters of any origin."""

import os
from collections.abc import Mapping
from math import nan
from pathlib import Path
from time import perf_counter

from uplift_nb._core.reasons import Reason

# Where `proc` and `sys` are found.
ROOT = Path("/")
# Less traffic than this, or less growth of memory, holds no training up.
NOTABLE_BYTES_PER_S = 2e6


def read(path: Path) -> str:
    """With few system calls: each gives up the GIL, and beside busy Python waits 5 ms for it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        parts = [os.read(descriptor, 65536)]
        # The kernel gives a long table a page at a time.
        while len(parts[-1]) > 2048:
            parts.append(os.read(descriptor, 65536))
        return b"".join(parts).decode(errors="replace")
    finally:
        os.close(descriptor)


def table(path: Path) -> dict[str, int]:
    """A file with a name and a number on each line."""
    return {name: int(value) for name, value in map(str.split, read(path).splitlines())}


def why_unread(error: Exception) -> Reason:
    if isinstance(error, FileNotFoundError):
        return Reason(f"there is no {error.filename}", "no-kernel-counter")
    if isinstance(error, OSError) and error.strerror:
        text = f"reading {error.filename or 'it'} failed: {error.strerror}"
        return Reason(text, "no-permission" if isinstance(error, PermissionError) else None)
    return Reason(f"it could not be read ({type(error).__name__})")


class Rates:
    """How fast counters rise. NaN for one that is new, or that has wrapped or been reset."""

    def __init__(self) -> None:
        self._time = nan
        self._counts: Mapping[str, float] = {}

    def __call__(self, counts: Mapping[str, float]) -> dict[str, float]:
        then, before = self._time, self._counts
        self._time, self._counts = perf_counter(), counts
        rises = {name: count - before.get(name, nan) for name, count in counts.items()}
        return {n: rise / (self._time - then) if rise >= 0 else nan for n, rise in rises.items()}
