"""Tells which of TensorFlow's ops went into each op that XLA compiled."""

from collections.abc import Iterable, Iterator
from typing import Any

from tensorflow.compiler.xla.service.hlo_pb2 import HloProto

from uplift_nb._core.capture import FUSED
from uplift_nb._frameworks.tensorflow.profiler import names
from uplift_nb._frameworks.tensorflow.profiler.names import Origin

# Beside one of these, whatever else is fused with it takes next to no time.
_PRODUCTS = ("dot", "convolution")
_FREE = ("parameter", "constant", "broadcast", "bitcast", "reshape", "tuple", "get-tuple-element")
_CONTROL = ("while", "call", "conditional")
_HIDDEN = "", Origin(FUSED, "fused")


class Modules:
    def __init__(self, protos: Iterable[bytes], ran: Iterable[tuple[str, str]]) -> None:
        self._ran = {(module, _plain(name)) for module, name in ran}
        self._instructions: dict[tuple[str, str], Any] = {}
        self._computations: dict[tuple[str, int], Any] = {}
        for module in (HloProto.FromString(proto).hlo_module for proto in protos):
            for computation in module.computations:
                self._computations[module.name, computation.id] = computation
                for instruction in computation.instructions:
                    self._instructions[module.name, _plain(instruction.name)] = instruction

    def explain(self, module: str, name: str, scope: str) -> tuple[str, Origin] | None:
        """An op's scope and origin, or None if it only ran others. `scope` is its event's own."""
        instruction = self._instructions.get((module, _plain(name)))
        if instruction is None:
            return (scope, names.origin(f"{scope}/")) if names.is_marked(f"{scope}/") else _HIDDEN
        parts = list(self._inside(module, instruction))
        if instruction.opcode in _CONTROL and any(
            (module, _plain(part.name)) in self._ran for part in parts
        ):
            return None
        named = [p for p in (instruction, *parts) if p.metadata.op_name and p.opcode not in _FREE]
        named = [p for p in named if p.opcode in _PRODUCTS] or named
        scopes = [part.metadata.op_name for part in named] or [instruction.metadata.op_name]
        origins = {scope: names.origin(scope) for scope in scopes if names.is_marked(scope)}
        scope = next(iter(origins), scopes[0])
        if len({origin.owner for origin in origins.values()}) > 1 or not scope:
            return _HIDDEN
        return scope, names.origin(scope)

    def _inside(self, module: str, instruction: Any) -> Iterator[Any]:
        for number in instruction.called_computation_ids:
            for part in self._computations[module, number].instructions:
                yield part
                yield from self._inside(module, part)


def _plain(name: str) -> str:
    """A kernel has its instruction's name, without the signs that PTX does not allow."""
    return name.replace(".", "_").replace("-", "_")
