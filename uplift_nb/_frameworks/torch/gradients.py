"""What the autograd graph behind a loss tells."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from time import perf_counter
from typing import Any
from weakref import ref

import torch

from uplift_nb._core.measurements import Work
from uplift_nb._core.observations import FEW_ROWS, StepPart
from uplift_nb._core.source import Source, frames_from, innermost, package_of, user_stack
from uplift_nb._frameworks.torch.example_loops import count_ops_per_example, has_batch
from uplift_nb._frameworks.torch.step_samples import StepSamples
from uplift_nb._frameworks.torch.trainers import has_trainer
from uplift_nb._recorder.log import RunFacts

MOST_NODES = 256
MOST_READ_NODES = 10_000  # once in a run
# A loop that only computes gradients has its weights looked at no more often than this.
LOOK_INTERVAL_S = 0.005
FINGERPRINT_ELEMENTS = 64
OPS_PER_WEIGHT = 6  # in an optimizer's update
TRAINER_OPS = 70  # a trainer's own Python in a step costs about as much as starting this many
_PRODUCTS = ("MmBackward0", "AddmmBackward0", "BmmBackward0")
_CONVOLUTION = "ConvolutionBackward0"
_LOOKUPS = {"EmbeddingBackward0": "Embedding", "EmbeddingBagBackward0": "EmbeddingBag"}
_ANOMALY_MODE = ("torch.autograd.set_detect_anomaly(True)",)


def walk_graph(loss: torch.Tensor, most: int = MOST_NODES) -> Iterator[Any]:
    """The nodes that are nearest to the loss."""
    queue = deque(filter(None, [loss.grad_fn]))
    seen = set(queue)
    while queue and len(seen) < most:
        yield (node := queue.popleft())
        new = [each for each, _ in node.next_functions if each and each not in seen]
        seen.update(new)
        queue += new


def read_step(facts: RunFacts, loss: torch.Tensor, examples: float, samples: StepSamples) -> None:
    nodes = list(walk_graph(loss, MOST_READ_NODES))
    work = count_work(nodes) if loss.is_cpu and len(nodes) < MOST_NODES else None
    is_under_keras = "keras" in map(package_of, frames_from(sys._getframe()))
    if work and (is_under_keras or has_trainer(frames_from(sys._getframe()))):
        work = replace(work, ops=work.ops + TRAINER_OPS)
    facts.work.append(lambda examples: work)
    products = (node for node in nodes if node.name() in (*_PRODUCTS, _CONVOLUTION))
    parts = list(_find_dense_updates(nodes))
    types = {node._input_metadata[0].dtype for node in products}
    parts += [StepPart("float16", Source())] * (torch.float16 in types)
    parts += [StepPart("float64", Source())] * (types == {torch.float64})
    if torch.is_anomaly_enabled():
        parts.append(
            StepPart("debugging", Source(), len(nodes), settings=_ANOMALY_MODE, is_eager=True)
        )
    facts.step_parts.append(lambda steps: parts)
    samples.loop_ops = count_ops_per_example(nodes, examples)


def read_outer_loop(loss: torch.Tensor, examples: float, samples: StepSamples) -> None:
    """Call when a batch has had a backward pass for each example, as an attack on it may too."""
    if samples.outer_loops is None:
        nodes = list(walk_graph(loss, MOST_READ_NODES))
        loop = StepPart("example loop", innermost(user_stack()), 2 * len(nodes), is_eager=True)
        samples.outer_loops = () if any(has_batch(node, examples) for node in nodes) else (loop,)


def _find_dense_updates(nodes: list[Any]) -> Iterator[StepPart]:
    """A table that is also used whole, as by a language model's last layer, is none."""
    uses = defaultdict[Any, list[Any]](list)
    for node in nodes:
        for source, _ in node.next_functions:
            uses[source].append(node)
    for weight, lookups in uses.items():
        if hasattr(weight, "variable") and all(map(_is_dense_lookup, lookups)):
            size, used = _count_elements(weight), sum(map(_count_elements, lookups))
            if used < FEW_ROWS * size:
                yield StepPart("dense update", Source(_LOOKUPS[lookups[0].name()]), size=size)


def _is_dense_lookup(node: Any) -> bool:
    return node.name() in _LOOKUPS and not node._saved_sparse


def _count_elements(node: Any) -> int:
    """Of the forward op's results."""
    return sum(prod(each.shape) for each in node._input_metadata if not each.is_nested_tensor)


def count_work(nodes: list[Any]) -> Work | None:
    """A frozen layer leaves no node, and shows as time beyond the count."""
    is_whole = {each for node in nodes for each, _ in node.next_functions if each} <= set(nodes)
    # A function written in Python, as a compiled model is, hides its ops.
    is_hidden = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)
    if is_hidden or not is_whole:
        return None
    matmul = conv = elements = parameters = ops = 0
    for node in nodes:
        size = _count_elements(node)
        if hasattr(node, "variable"):
            parameters, ops = parameters + size, ops + OPS_PER_WEIGHT
        elif node.name() in _PRODUCTS and (right := _shape_of_operand(node, -1)):
            matmul += 2 * size * right[-2]
        elif node.name() == _CONVOLUTION and (kernel := _shape_of_operand(node, 1)):
            conv += 2 * size * prod(kernel[1:])
        elif node.name() != "TBackward0":  # a view of a weight
            elements += size
    # The backward pass does twice the forward pass's arithmetic.
    return Work(3 * matmul, 3 * conv, 3 * elements, ops + 2 * len(nodes), parameters, calls=0)


def _shape_of_operand(node: Any, position: int) -> list[int] | None:
    """None for one that needs no gradient."""
    source, number = node.next_functions[position]
    return list(source._input_metadata[number].shape) if source else None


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
