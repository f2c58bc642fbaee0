"""Matches the nodes that tf.data runs with the datasets that the user wrote.

Nodes carry no names of the user's. TensorFlow fuses some stages, drops those that do nothing, adds
a prefetch, and removes nodes whose input has run out; the order is all that stays.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from uplift_nb._frameworks.tensorflow.tfdata.describe import DatasetOp

_FUSIONS = {"MapAndBatch": ("batch", "map"), "ShuffleAndRepeat": ("repeat", "shuffle")}
# These make further datasets as they go, whose nodes stand beside that of their input.
NESTING_KINDS = {"interleave", "generator", "reader", "window", "other"}


@dataclass
class Match:
    ops: tuple[DatasetOp, ...]  # several if they were fused, the last in the pipeline first
    node: Any
    inner: list[Any] = field(default_factory=list)  # the top nodes of the datasets that it made
    counts: bool = True  # false for a further node of the same ops, which adds only time


class Aligner:
    """For one iterator."""

    def __init__(self, root: DatasetOp) -> None:
        self._root = root
        self._branches: dict[
            int, DatasetOp
        ] = {}  # by node id: inputs shift when one of them runs out
        self._nodes: Any = None

    def matches(self, model: Any) -> list[Match]:
        self._nodes = model.nodes
        tops = self._inputs(model.nodes[model.output])
        return list(self._match(self._root, tops[0])) if tops else []

    def subtree(self, node: Any) -> Iterator[Any]:
        yield node
        for child in self._inputs(node):
            yield from self.subtree(child)

    def _inputs(self, node: Any) -> list[Any]:
        return [self._nodes[child] for child in node.inputs if child in self._nodes]

    def _match(self, op: DatasetOp, node: Any) -> Iterator[Match]:
        children = self._inputs(node)
        is_injected = node.name == "Prefetch" and op.kind != "prefetch" and not op.may_vanish
        if is_injected or (op.kind == "cache" and children and node.name.endswith("Cache")):
            if children:
                yield from self._match(op, children[0])
            return
        ops = self._claim(op, node)
        if not ops:
            if op.may_vanish:
                yield from self._match(op.inputs[0], node)
            return
        sources = ops[-1].inputs
        if len(ops) > 1 and ops[-1].kind == ops[-2].kind:
            while children and re.match(ops[-1].pattern, children[0].name):
                yield Match(ops, children[0], counts=False)
                children = self._inputs(children[0])
        if not sources:
            yield Match(ops, node, children)
        elif len(sources) > 1:
            yield Match(ops, node)
            yield from self._match_branches(sources, node, children)
        elif ops[-1].kind in NESTING_KINDS:
            # A node's own input is made right after it.
            has_input = bool(children) and children[0].id == node.id + 1
            yield Match(ops, node, children[has_input:])
            if has_input:
                yield from self._match(sources[0], children[0])
        else:
            yield Match(ops, node)
            if children:
                yield from self._match(sources[0], children[0])

    def _claim(self, op: DatasetOp, node: Any) -> tuple[DatasetOp, ...]:
        """The ops, from `op` upstream, that this node runs."""
        if node.name in _FUSIONS:
            last, first = _FUSIONS[node.name]
            if op.kind != last:
                return ()
            source = op.inputs[0]
            while source.may_vanish and not (source.kind == first and self._share(source, node)):
                source = source.inputs[0]
            return (op, *self._share(source, node)) if source.kind == first else ()
        if not re.match(op.pattern, node.name):
            return ()
        return self._share(op, node)

    def _share(self, op: DatasetOp, node: Any) -> tuple[DatasetOp, ...]:
        """Which of a row of maps, or of filters, the row's last node runs: none if `op` is gone."""
        if op.kind not in ("map", "filter"):
            return (op,)
        row, source = [], op
        while source.kind == op.kind or source.may_vanish:
            row += [source] if source.kind == op.kind else []
            source = source.inputs[0]
        nodes = 1
        while (children := self._inputs(node)) and re.match(op.pattern, children[0].name):
            node, nodes = children[0], nodes + 1
        if op.may_vanish:
            return () if nodes < len(row) else (op,)
        working = [other for other in row if not other.may_vanish]
        # Optional rewrites fuse neighbours without saying which, so all share one figure. A row
        # that ends in nothing has only run out.
        return tuple(working) if nodes < len(working) and children else (op,)

    def _match_branches(
        self, sources: list[DatasetOp], node: Any, children: list[Any]
    ) -> Iterator[Match]:
        if len(children) == len(sources):
            self._branches.update(zip((child.id for child in children), sources, strict=True))
        for child in children:
            source = self._branches.get(child.id)
            if source is None and (child.id == node.id + 1 or len(sources) == 2):
                source = sources[child.id != node.id + 1]
            if source:
                yield from self._match(source, child)
