"""Notes the `for` loop that trains, so that an experiment can run its body as the step.

Of the loop's local variables, only its data is kept alive.
"""

import ast
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from types import CellType, CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.measurements import TRAINING
from uplift_nb._core.source import frames_from, is_user_file, module_of, read_locals
from uplift_nb._experiments import facts, loop_source, parts
from uplift_nb._experiments.borrowing import kinds
from uplift_nb._experiments.loop_source import Loop
from uplift_nb._experiments.purity import libraries, syntax
from uplift_nb._experiments.trainer import RecordedStep
from uplift_nb._frameworks.base import PASS_STEP
from uplift_nb._frameworks.recorded_job import OneShot, RecordedJob, keep_data
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

# So many updates are looked at, since one round of a loop may make several.
NOTED_UPDATES = 8
# A local variable with more nested items is not kept, since going through it would hold up a step.
MOST_ITEMS = 5_000

Kept = Callable[[], Any]  # gives the value, or raises a ReferenceError


class _Variable(NamedTuple):
    original: Kept
    stand_in: Kept | None


@dataclass
class RecordedLoop:
    loop: Loop
    code: CodeType
    scope: dict[str, Any]
    variables: dict[str, _Variable] = field(default_factory=dict)  # the local ones
    update_line: int = 0
    # The ids of the loop's items. Unless they differ, all the updates came from one of its rounds.
    items: set[tuple[int, ...]] = field(default_factory=set)

    def make_step(self) -> RecordedStep | None:
        """None if it cannot be run again."""
        statements = loop_source.choose_statements(self.loop, self.update_line)
        if statements is None or len(self.items) < 2:
            return None
        needed = loop_source.read_first([self.loop.target, *statements])
        assigned = loop_source.stored_in(self.loop.target, *statements)
        cells = {name: CellType() for name in (*assigned, *self.variables)}
        cells["print"] = CellType(_print_nothing)
        late_cells = []
        for name in needed & cells.keys() - {"print"}:
            if name not in self.variables:
                if name in self.scope:
                    cells[name].cell_contents = self.scope[name]
                continue
            original, stand_in = self.variables[name]
            with suppress(ReferenceError):
                if not (stand_in and name in assigned):  # whose first value is long out of date
                    cells[name].cell_contents = original()
                    continue
            if stand_in is None:
                raise UpliftError(
                    f"`{name}` of the last run's loop no longer exists, since "
                    f"`{self.code.co_name}` has returned. {PASS_STEP}"
                )
            late_cells.append((cells[name], stand_in))
        filename = self.code.co_filename
        function = loop_source.compile_step(self.loop, statements, filename, self.scope, cells)
        return _LoopStep([function], loop=self.loop, late_cells=late_cells)

    def is_step(self, function: Any) -> bool:
        """Whether all that trains in the loop is the call `function(batch)`."""
        statements = loop_source.choose_statements(self.loop, self.update_line) or []
        call = getattr(statements[0], "value", None) if len(statements) == 1 else None
        if not (isinstance(call, ast.Call) and len(call.args) == 1 and not call.keywords):
            return False
        with suppress(ReferenceError):
            names = loop_source.names_in(call.func) & self.variables.keys()
            called = _look_up(
                call.func, self.scope, {n: self.variables[n].original() for n in names}
            )
            return called is getattr(function, "__func__", function)
        return False


@dataclass(frozen=True, kw_only=True)
class _LoopStep(RecordedStep):
    loop: Loop
    # Stand-ins take memory, so they are made at the first step.
    late_cells: list[tuple[CellType, Kept]]
    rounds: Iterator[int] = field(default_factory=lambda: count(1))

    def __call__(self, batch: Any) -> None:
        while self.late_cells:
            cell, make = self.late_cells.pop()
            cell.cell_contents = make()
        if self.loop.to_numpy:
            batch = parts.map_parts(lambda part: part.numpy(), batch)
        number = next(self.rounds)
        for position in self.loop.counts:
            batch = (batch, number) if position else (number, batch)
        self.functions[0](batch)


def _print_nothing(*_: Any, **__: Any) -> None: ...


def note_update(session: Session, events: Events, data: Any = None) -> None:
    """Call on the training thread, as weights are updated. `data` is what the batch came from."""
    job, run = session.last_job, events.run
    if run and not (job and job.log is run.log and job.noted_updates >= NOTED_UPDATES):
        session.faults.guard("noting the step", _note, session, events, data)


def _note(session: Session, events: Events, loader: Any) -> None:
    if not (events.run and events.run.log.kind in TRAINING):
        return
    if session.last_job is None or session.last_job.log is not events.run.log:
        session.last_job = RecordedJob(events.run.log)
    job: RecordedJob = session.last_job
    job.noted_updates += 1
    if loader is not None and job.kept_data is None:
        job.kept_data = keep_data(loader)
    if events.fit or not (found := _find_loop()):
        return
    loop, frame = found
    if job.loop and job.loop.loop is not loop:
        return  # another loop, such as one that validates
    variables = read_locals(frame)
    if job.loop is None:
        if not _note_source(job, loop, frame, variables, loader):
            return
        job.loop = RecordedLoop(loop, frame.f_code, frame.f_globals)
    recorded = job.loop
    recorded.update_line = max(recorded.update_line, frame.f_lineno)
    item = (variables.get(n, frame.f_globals.get(n)) for n in loop_source.names_in(loop.target))
    recorded.items.add(tuple(map(id, item)))
    for name in loop.inputs & variables.keys() - recorded.variables.keys():
        recorded.variables[name] = _keep_variable(variables[name])


def _find_loop() -> tuple[Loop, FrameType] | None:
    """The innermost loop of the user's that does more than count, if it is a `for` loop."""
    for frame in frames_from(sys._getframe()):
        code = frame.f_code
        if is_user_file(code.co_filename):
            text = syntax.text_of(code.co_filename)
            for loop in loop_source.find_loops(text, frame.f_lineno, code.co_name):
                if loop is None or not loop.counts_only:
                    return (loop, frame) if loop else None
    return None


def _note_source(
    job: RecordedJob, loop: Loop, frame: FrameType, variables: dict[str, Any], loader: Any
) -> bool:
    """Keeps the data, and returns whether this loop is the one that reads the batches."""
    source, code, scope = loop.source, frame.f_code, frame.f_globals
    names = loop_source.names_in(source) & variables.keys()
    if not any(isinstance(node, ast.Call) for node in ast.walk(source)):
        value = _look_up(source, scope, variables)
        value = value.iterable if module_of(type(value)).startswith("tqdm") else value
        if value is None or (loader is not None and isinstance(value, Sequence)):
            return False
        is_used_up = kinds.is_stream(type(value))
        job.kept_data = keep_data(OneShot(ast.unparse(source)) if is_used_up else value)
        return True
    function = _look_up(getattr(source, "func", source), scope, variables)
    arguments = [_look_up(each, scope, variables) for each in getattr(source, "args", ())]
    wraps = inspect.isgeneratorfunction(function) or any(each is loader for each in arguments)
    if loader is None or wraps:  # or else the call has made the loader
        kept = {name: _keep_argument(variables[name]) for name in names}

        def make_source() -> Any:
            cells = {name: CellType(value()) for name, value in kept.items()}
            return loop_source.compile_source(loop, code.co_filename, scope, cells)

        job.kept_data = make_source
    return True


def _look_up(node: ast.AST, scope: dict[str, Any], variables: dict[str, Any]) -> Any:
    """The value of a name, an attribute or an item, without running any code. None if unknown."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return variables.get(node.id, scope.get(node.id))
    owner: Any = _look_up(node.value, scope, variables) if hasattr(node, "value") else None
    if isinstance(node, ast.Attribute):
        value = inspect.getattr_static(owner, node.attr, None)
        return None if isinstance(value, property) else value
    if isinstance(node, ast.Subscript) and type(owner) in (dict, list, tuple):
        with suppress(LookupError, TypeError):
            return owner[_look_up(node.slice, scope, variables)]
    return None


def _keep_variable(value: Any) -> _Variable:
    if not _is_small(value):
        return _Variable(_give_nothing, None)
    stand_ins = (each.stand_in(value) for each in facts.FRAMEWORKS)
    return _Variable(_keep_weakly(value), next(filter(None, stand_ins), None))


def _is_small(value: Any) -> bool:
    waiting, count = [value], 0
    while waiting:
        if isinstance(found := waiting.pop(), list | tuple | dict):
            if (count := count + len(found)) > MOST_ITEMS:
                return False
            waiting += found.values() if isinstance(found, dict) else found
    return True


def _give_nothing() -> NoReturn:
    raise ReferenceError


def _keep_argument(value: Any) -> Kept:
    """Of a call that makes the batches. Any other object may hold the model."""
    is_data = hasattr(type(value), "__iter__") and not callable(value)
    is_data |= inspect.isgeneratorfunction(value) or isinstance(value, libraries.GENERATORS)
    return keep_data(value) if is_data else _keep_weakly(value)


def _keep_weakly(value: Any) -> Kept:
    kind = type(value)
    if kind in (list, tuple, dict):
        pairs = value.items() if kind is dict else enumerate(value)
        items = {key: _keep_weakly(item) for key, item in pairs}
        if kind is dict:
            return lambda: {key: item() for key, item in items.items()}
        return lambda: kind(item() for item in items.values())
    is_plain_function = inspect.isfunction(value) and not value.__closure__
    if libraries.is_immutable(value) or is_plain_function or kind.__name__ in ("device", "dtype"):
        return lambda: value
    try:
        reference: Any = (weakref.WeakMethod if inspect.ismethod(value) else weakref.ref)(value)
    except TypeError:
        return _give_nothing
    return lambda: _give_nothing() if (found := reference()) is None else found
