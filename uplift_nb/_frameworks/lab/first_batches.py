"""What is learned about data from its first few batches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class FirstBatches(NamedTuple):
    sizes: Sequence[int]
    mean_bytes: float
    # Gives data that repeats them from memory for ever, and the mean size of its batches.
    repeated: Callable[[], tuple[Any, float]]
