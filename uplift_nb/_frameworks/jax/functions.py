"""Tells JAX's own ops from the functions that the user jitted, and keeps track of the latter."""

import inspect
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from math import nan
from types import FunctionType
from typing import Any

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source, Stack, innermost, module_of, user_stack
from uplift_nb._frameworks.jax import arguments
from uplift_nb._frameworks.jax.conversion import time_sample
from uplift_nb._frameworks.jax.programs import Program, find_trace, read_program
from uplift_nb._frameworks.user_functions import user_source
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.patching import Args

ops: set[int] = set()  # the ids of those that have been called, and that matter only in a step
_origins: dict[int, Source] = {}  # the line that jitted a function, by that function's id
_PRODUCTS = {"dot", "dot_general", "matmul", "_einsum", "conv_general_dilated"}
# These put a function of JAX's own around the user's.
_WRAPPERS = ("jax._src.pmap", "jax._src.checkify")
_SWITCHES = (bool, str)
LONGEST_ROUND_S = 5.0


@dataclass(eq=False)
class Jitted:
    """A function as one line calls it, even if jitted anew each time. Or an eager gradient."""

    source: Source
    stack: Stack
    program: Program
    batch: arguments.Batch = field(default_factory=arguments.Batch)
    signature: arguments.Signature | None = None  # of its latest compile, or else its first call
    is_remade: bool = False  # since then
    conversion: StepPart | None = None  # of its first call's arguments
    captured: Any = ()  # the arrays in the closure that it was just made with
    calls: int = 0  # in a row, while it is not known to train
    called_at: float = nan
    trains: bool = False  # its gradient has been seen to change what a later one is given
    tail: int = 0  # the calls after it that belong to its step
    is_settled: bool = False  # nothing more is to be learnt of that

    def count_call(self, time: float) -> int:
        """A loop that ends, and another that begins, each get their own count."""
        is_in_row = time - self.called_at < LONGEST_ROUND_S
        self.calls, self.called_at = self.calls + 1 if is_in_row else 1, time
        return self.calls

    def note_update(self, calls: int) -> None:
        """What only one of two steps does to the weights, as at step 0, is no part of a step."""
        self.is_settled = self.trains or not calls
        self.trains, self.tail = True, min(self.tail, calls) if self.trains else calls

    def take_captured(self) -> Any:
        captured, self.captured = self.captured, ()
        return captured


class Functions:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._by_id: dict[int, dict[Hashable, Jitted]] = {}
        self._by_site: dict[Hashable, Jitted] = {}

    def find(self, function: Any, args: Args, kwargs: dict[str, Any]) -> Jitted | None:
        variants = self._by_id.get(id(getattr(function, "_fun", function)))
        if variants is None:
            return None
        return variants.get(()) or variants.get(_read_switches(function, args, kwargs))

    def add(
        self, function: Any, args: Args, kwargs: dict[str, Any], result: Any, *, has_gradient: bool
    ) -> Jitted:
        """Call after its first call. `has_gradient` says that tracing that call took one."""
        inner, stack = getattr(function, "_fun", function), user_stack()
        switches, source = _read_switches(function, args, kwargs), _source_of(inner)
        if jitted := self._by_site.get((source, stack, switches)):
            jitted.is_remade = True
            jitted.source = replace(
                _origins.get(id(inner), jitted.source), function=jitted.source.function
            )
            is_on_trial = jitted.program.has_gradient and not jitted.trains
            if is_on_trial and (trace := find_trace(function, args, kwargs)):
                jitted.captured = trace.consts
        else:
            batch = arguments.find_batch(function, args, kwargs, result)
            trace = find_trace(function, args, kwargs)
            program = read_program(function, trace, batch, self._faults, has_gradient=has_gradient)
            jitted = Jitted(source or innermost(stack), stack, program, batch)
            if program.has_gradient:
                if program.writes_in_place:
                    jitted.note_update(0)
                jitted.conversion = self._faults.guard(
                    "reading the step", time_sample, args, kwargs
                )
            self._by_site[source, stack, switches] = jitted
        if id(inner) not in self._by_id:
            weakref.finalize(inner, self._by_id.pop, id(inner), None)
        self._by_id.setdefault(id(inner), {})[switches] = jitted
        return jitted

    def has_eager_gradient(self, stack: Stack) -> bool:
        return stack in self._by_site

    def find_eager_gradient(self) -> Jitted:
        stack = user_stack()
        if stack not in self._by_site:
            self._by_site[stack] = Jitted(innermost(stack), stack, Program(has_gradient=True))
        return self._by_site[stack]


def is_op(function: Any) -> bool:
    inner = getattr(function, "_fun", None)
    if inner is None:
        return not hasattr(function, "as_text")  # JAX makes a nameless one for a single call
    if not _is_jaxs(inner):
        return False
    if id(function) not in ops and not (is_product(function) or is_loop(function)):
        ops.add(id(function))
        weakref.finalize(function, ops.discard, id(function))
    return True


def is_product(op: Any) -> bool:
    """Whether it is one that only a model runs."""
    return _name_of(op) in _PRODUCTS


def is_loop(op: Any) -> bool:
    """`lax.scan` and its like compile their body even outside `jit`, and that may train."""
    return _name_of(op) in ("scan", "while")


def _name_of(op: Any) -> str:
    return str(getattr(op, "__name__", None) or op.__getstate__()["function_name"])


def note_origin(inner: Any) -> None:
    """Call as a function is jitted."""
    if not _is_jaxs(inner) and (stack := user_stack()):
        if id(inner) not in _origins:
            weakref.finalize(inner, _origins.pop, id(inner), None)
        _origins[id(inner)] = innermost(stack)


def _is_jaxs(inner: Any) -> bool:
    module = module_of(inner)
    return type(inner) is FunctionType and module.startswith("jax.") and module not in _WRAPPERS


def _source_of(inner: Any) -> Source | None:
    """Flax wraps the user's function in an object."""
    return user_source(inner) or user_source(inspect.unwrap(inner))


def _read_switches(function: Any, args: Args, kwargs: dict[str, Any]) -> Hashable:
    """A static argument such as `train=False` makes it another function."""
    options = getattr(function, "_jit_info", None)
    if not (options and (options.static_argnums or options.static_argnames)):
        return ()
    given = [args[n] for n in options.static_argnums if n < len(args)]
    given += [kwargs.get(name) for name in options.static_argnames]
    return tuple([value for value in given if type(value) in _SWITCHES])
