"""Reads what a jitted function does from its jaxpr, which JAX has kept from tracing it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src import core, source_info_util

from uplift_nb._core.measurements import Work
from uplift_nb._core.observations import FEW_ROWS, StepPart
from uplift_nb._core.source import Source, is_user_file, source_at
from uplift_nb._frameworks.jax.arguments import Batch
from uplift_nb._frameworks.jax.callbacks import PRINTS
from uplift_nb._frameworks.user_functions import library_name, user_source
from uplift_nb._recorder.faults import Faults
from uplift_nb._recorder.patching import Args

# Fewer copies than this of a line's ops are no loop.
FEWEST_TURNS = 12
_PRODUCTS = ("dot_general", "conv_general_dilated")
_WRITES = ("WriteEffect", "AccumEffect")
_CALLBACKS = ("pure_callback", "io_callback", "debug_callback")
# A count of their arithmetic says nothing of their time.
_UNCOUNTED = {*_CALLBACKS, "debug_print", "while", "scan", "pallas_call", "ffi_call"}
_UNCOUNTED |= {"custom_linear_solve", "cholesky", "eigh", "lu", "qr", "svd", "sort", "fft"}


class Program(NamedTuple):
    """It holds nothing of the user's, not even the jaxpr, which has the arrays of a closure."""

    has_gradient: bool = False
    is_model: bool = True  # it multiplies by weights, which a helper does not
    is_float32: bool = False  # all of those
    results: int = 0  # arrays
    keeps_weights: bool = False  # it is a model that returns them unchanged, as under `nnx.jit`
    writes_in_place: bool = False  # to a `Ref`, and it also has a result to wait for
    is_read: bool = False  # so the rest is known
    work: Work | None = None
    slow_parts: tuple[StepPart, ...] = ()
    callbacks: Mapping[int, Source] = {}  # by the id of JAX's object around each


def find_trace(function: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    """Call after the function has run on these arguments. It never traces the user's code."""
    try:
        with jax.no_tracing(True):
            return function.trace(*args, **kwargs).jaxpr
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None  # an old `pmap` keeps none, and a call that has failed may have none


def read_program(
    function: Any, trace: Any, batch: Batch, faults: Faults, *, has_gradient: bool
) -> Program:
    """`has_gradient` says that one was seen while it was traced."""
    if isinstance(function, jax.stages.Compiled):
        text = function.as_text() or ""
        return Program("transpose(jvp(" in text, "dot_general" in text or "conv_general" in text)
    if trace is None:
        return Program(has_gradient)
    equations = list(_equations(trace.jaxpr))
    types = {str(e.outvars[0].aval.dtype) for e in equations if e.primitive.name in _PRODUCTS}
    has_gradient = has_gradient or any(map(_is_backward, reversed(equations)))
    is_model = bool(types) and _count_float_arrays(trace.jaxpr, equations) > 1
    writes = any(type(effect).__name__ in _WRITES for effect in trace.effects)
    outline = Program(
        has_gradient,
        is_model,
        is_float32=types == {"float32"},
        results=len(trace.out_avals),
        keeps_weights=is_model and _returns_a_given_matrix(trace.jaxpr),
        writes_in_place=writes and bool(trace.out_avals),
    )
    # The parameters of ops change between releases of JAX, and steps can be timed without them.
    read = faults.guard("reading the step", _read_ops, outline, equations, types, batch)
    return read or outline


def _read_ops(outline: Program, equations: list[Any], types: set[str], batch: Batch) -> Program:
    callbacks = [e.params["callback"] for e in equations if e.primitive.name in _CALLBACKS]
    sources = {id(each): _source_of(getattr(each, "callback_func", each)) for each in callbacks}
    if prints := [each for each in equations if each.primitive.name == "debug_print"]:
        sources[PRINTS] = _find_author(prints[0])
    parts = [StepPart("float16", Source())] * ("float16" in types)
    parts += [StepPart("float64", Source())] * (types == {"float64"})
    parts += _find_example_loops(equations, batch.first_size)
    parts += _find_dense_updates(equations, batch.state_size)
    work = _count_work(equations, batch.state_size)
    return outline._replace(
        is_read=True, work=work, slow_parts=tuple(dict.fromkeys(parts)), callbacks=sources
    )


def _returns_a_given_matrix(jaxpr: Any) -> bool:
    given = set(map(id, jaxpr.invars))
    return any(id(each) in given and getattr(each.aval, "ndim", 0) > 1 for each in jaxpr.outvars)


def _count_float_arrays(jaxpr: Any, equations: list[Any]) -> int:
    """Those that it is given or has captured. A resize or a blur of a batch needs only one."""
    inner = (each for e in equations for each in core.jaxprs_in_params(e.params))
    arrays = [*jaxpr.invars, *(each for part in (jaxpr, *inner) for each in part.constvars)]
    arrays += [each for e in equations for each in e.invars if isinstance(each, core.Literal)]
    return sum(_size(each) > 1 and jnp.issubdtype(each.aval.dtype, jnp.inexact) for each in arrays)


def _source_of(function: Any) -> Source:
    return user_source(function) or Source(library_name(function))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _transforms(equation: Any) -> list[str]:
    stack = equation.source_info.name_stack.stack
    return [part.name for part in stack if isinstance(part, source_info_util.Transform)]


def _is_backward(equation: Any) -> bool:
    return "transpose" in _transforms(equation)


def _count_work(equations: list[Any], parameters: float) -> Work | None:
    flops, elements, ops = Counter[str](), 0, 0
    for equation in equations:
        name, sizes = equation.primitive.name, [_size(each) for each in equation.outvars]
        if name in _UNCOUNTED:
            return None
        ops += 1
        if name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            flops[name] += 2 * sizes[0] * prod(equation.invars[0].aval.shape[n] for n in summed)
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            features = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
            flops[name] += 2 * sizes[0] * kernel.size // max(features, 1)
        elif _transforms(equation):  # the rest is the optimizer's, and the same for any batch
            elements += sum(sizes)
    return Work(flops["dot_general"], flops["conv_general_dilated"], elements, ops, parameters)


def _size(variable: Any) -> int:
    return int(getattr(variable.aval, "size", 0))


def _find_example_loops(equations: list[Any], examples: float) -> Iterator[StepPart]:
    if not examples >= FEWEST_TURNS:
        return
    taken: dict[int, list[Any]] = {}  # the single examples that are sliced from each array
    for equation in itertools.filterfalse(_is_backward, equations):
        name, params = equation.primitive.name, equation.params
        if name == "scan" and params["length"] == examples and not _has_state(equation):
            ops = sum(1 for _ in _equations(params["jaxpr"].jaxpr))
            yield StepPart("example loop", _find_author(equation), ops=ops)
        elif name in ("slice", "dynamic_slice"):
            whole, part = equation.invars[0], equation.outvars[0]
            if whole.aval.shape[:1] == (examples,) and part.aval.shape[0] == 1:
                taken.setdefault(id(whole), []).append(equation)
    for slices in taken.values():
        if len(slices) >= examples:  # Python ran this loop, while JAX traced
            places = {id(equation): n for n, equation in enumerate(equations)}
            ops = (places[id(slices[-1])] - places[id(slices[0])]) // (len(slices) - 1)
            yield StepPart("example loop", _find_author(slices[0]), ops=ops)
            return


def _find_dense_updates(equations: list[Any], state_size: float) -> Iterator[StepPart]:
    """The gradient of a lookup is as large as its table. One in a product needs all of it."""
    products = (each for each in equations if each.primitive.name in _PRODUCTS)
    multiplied = {_size(operand) for each in products for operand in each.invars}
    for equation in equations:
        if equation.primitive.name == "scatter-add" and _is_backward(equation):
            table, _, rows = map(_size, equation.invars)
            if table <= state_size and table not in multiplied and rows < FEW_ROWS * table:
                yield StepPart("dense update", _find_author(equation), size=table)


def _has_state(scan: Any) -> bool:
    """As a loop over time or over steps has. A counter or a sum is none.

    A carry comes out as one turn gave it, while any other result is stacked over the turns.
    """
    body = scan.params["jaxpr"]
    results = zip(scan.outvars, body.out_avals, strict=True)
    carries = any(whole.aval.shape == turn.shape and turn.size > 1 for whole, turn in results)
    return carries or any(map(_is_backward, _equations(body.jaxpr)))


def _find_author(equation: Any) -> Source:
    """The user's innermost line that made it."""
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    own = next((frame for frame in frames if is_user_file(frame.file_name)), None)
    return source_at(own.file_name, own.line_num, own.function_name) if own else Source()
