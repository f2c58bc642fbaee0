"""Measures a batch, whatever its nesting."""

from collections.abc import Iterator, Mapping
from math import nan
from typing import Any


def count_rows(batch: Any) -> float:
    if type(batch) is list and batch:  # as the default `collate_fn` makes of tuples
        batch = batch[0]
    if shape := getattr(batch, "shape", None):
        return float(shape[0])
    return next((float(leaf.shape[0]) for leaf in _leaves(batch) if leaf.shape), nan)


def count_bytes(batch: Any) -> float:
    return sum(getattr(leaf, "nbytes", 0) for leaf in _leaves(batch)) or nan


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)
    elif isinstance(getattr(batch, "shape", None), tuple):
        yield batch
