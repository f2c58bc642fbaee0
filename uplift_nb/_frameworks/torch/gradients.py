"""What the autograd graph behind a loss tells."""

from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any
from weakref import ref

import torch

MOST_NODES = 256
# A loop that only computes gradients has its weights looked at no more often than this.
LOOK_INTERVAL_S = 0.005
FINGERPRINT_ELEMENTS = 64


def walk_graph(loss: torch.Tensor) -> Iterator[Any]:
    """The nodes that are nearest to the loss."""
    queue = deque(filter(None, [loss.grad_fn]))
    seen = set(queue)
    while queue and len(seen) < MOST_NODES:
        yield (node := queue.popleft())
        new = [each for each, _ in node.next_functions if each and each not in seen]
        seen.update(new)
        queue += new


class ManualUpdates:
    """Notices a loop that changes its weights by hand, as with `w -= rate * w.grad`."""

    def __init__(self) -> None:
        self.is_awaited = True  # no optimizer has been seen
        self._is_found = False
        self._latest: tuple[ref[torch.Tensor], object] | None = None
        self._due = 0.0

    def has_updated(self, loss: torch.Tensor) -> bool:
        """Call after a backward pass. True once a weight has changed between two of them."""
        if self._is_found or (self._latest and perf_counter() < self._due):
            return self._is_found
        if self._latest and (weight := self._latest[0]()) is not None:
            self._is_found = _fingerprint(weight) != self._latest[1]
            self._due = perf_counter() + LOOK_INTERVAL_S
        weight = next((n.variable for n in walk_graph(loss) if hasattr(n, "variable")), None)
        self._latest = None if weight is None else (ref(weight), _fingerprint(weight))
        return self._is_found


def _fingerprint(weight: torch.Tensor) -> object:
    """A change through `.data` leaves the version as it is. To read a GPU's values would wait."""
    is_readable = weight.is_cpu and type(weight.data) is torch.Tensor and weight.is_contiguous()
    values = weight.data.view(-1)[:FINGERPRINT_ELEMENTS].tolist() if is_readable else ()
    return weight._version, repr(values)  # NaN is not equal to itself
