"""Measures a batch, whatever its nesting."""

from collections.abc import Iterator, Mapping
from math import nan
from typing import Any

import torch


def count_rows(batch: Any) -> float:
    if type(batch) is list and batch:  # as the default `collate_fn` makes of tuples
        batch = batch[0]
    for leaf in (batch,) if type(batch) is torch.Tensor else _leaves(batch):
        if isinstance(leaf, torch.Tensor):
            if leaf.ndim:
                return float(leaf.size(0))  # a nested tensor has no shape
        elif leaf.shape:
            return float(leaf.shape[0])
    return nan


def count_bytes(batch: Any) -> float:
    """Without sparse tensors, which do not say."""
    dense = (leaf for leaf in _leaves(batch) if not getattr(leaf, "is_sparse", False))
    return sum(getattr(leaf, "nbytes", 0) for leaf in dense) or nan


def _leaves(batch: Any) -> Iterator[Any]:
    """An array is known by its class. Asking the object itself could run the user's code."""
    if isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)
    elif isinstance(batch, torch.Tensor) or (
        hasattr(type(batch), "shape") and isinstance(batch.shape, tuple)
    ):
        yield batch
