"""The arrays in a batch of any framework, which may be nested in tuples, lists and dicts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from uplift_nb._experiments.borrowing.kinds import framework_of


def arrays_in(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from arrays_in(part)
    elif _has_rows(batch):
        yield batch


def count_examples(batch: Any) -> int | None:
    return next((int(_shape_of(array)[0]) for array in arrays_in(batch)), None)


def count_bytes(batch: Any) -> int:
    """Without sparse tensors, which do not say."""
    dense = (array for array in arrays_in(batch) if not getattr(array, "is_sparse", False))
    return sum(getattr(array, "nbytes", 0) for array in dense)


def map_parts(change: Callable[..., Any], *batches: Any) -> Any:
    """Calls `change` with the same part of each batch."""
    first = batches[0]
    if isinstance(first, Mapping):
        kind: Any = type(first)
        return kind({key: map_parts(change, *(batch[key] for batch in batches)) for key in first})
    if isinstance(first, tuple | list):
        parts = [map_parts(change, *same) for same in zip(*batches, strict=True)]
        return getattr(first, "_make", type(first))(parts)
    return change(*batches)


def join_batches(batches: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        framework = framework_of(parts[0])
        concatenate = framework.concatenate if framework else np.concatenate
        return concatenate(parts) if _has_rows(parts[0]) else parts[0]

    return batches[0] if len(batches) == 1 else map_parts(join, *batches)


def take_rows(batch: Any, rows: slice) -> Any:
    return map_parts(lambda part: part[rows] if _has_rows(part) else part, batch)


def _has_rows(value: Any) -> bool:
    return len(_shape_of(value)) > 0


def _shape_of(value: Any) -> Any:
    """An array is known by its class, since asking any object could run the user's code."""
    if not hasattr(type(value), "shape"):
        return ()
    # Of PyTorch's nested tensors, only the first axis has a length.
    return (value.size(0),) if getattr(value, "is_nested", False) else value.shape or ()
