"""Runs TensorFlow's profiler over a few steps of a borrowed model."""

import glob
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.profiler import profiler_v2, trace
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from uplift_nb._core.capture import Capture
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import Source
from uplift_nb._experiments.arms import StopRule
from uplift_nb._experiments.borrowing.python_state import PythonState
from uplift_nb._experiments.errors import training_failed
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.trainer import Backend, functions_of
from uplift_nb._frameworks.tensorflow.profiler import names, reading
from uplift_nb._frameworks.tensorflow.profiler.marking import Marks
from uplift_nb._frameworks.user_functions import user_source

# A capture holds every op, so it is kept short.
WARMUP_CALLS, FEWEST_CALLS, MOST_CALLS = 2, 4, 20
ENOUGH_S, LONGEST_S = 0.3, 1.5

_TAKEN = (
    "TensorFlow's profiler is already running, and there can be only one. Yours goes on "
    "unharmed. Stop it with `tf.profiler.experimental.stop()`, or let it end, and profile again."
)


class _EveryOp:
    """Level 3. Below it TensorFlow leaves out the ops that it thinks cheap, and those can add up.

    It is no int, because TensorFlow 2.20 to 2.22 read one as a bool, and then ignore the option.
    """

    def __index__(self) -> int:
        return 3


class _Options(NamedTuple):
    host_tracer_level: _EveryOp = _EveryOp()


def require_free() -> None:
    """A session that a profiler server has opened shows only in that tracing is on."""
    is_tracing = trace.enabled() if callable(trace.enabled) else trace.enabled
    if profiler_v2._profiler is not None or is_tracing:
        raise UpliftError(_TAKEN)


def capture(harness: Harness) -> tuple[Capture, Any]:
    """What was seen, and the profiler's own record of it."""
    marks, per_call, model = Marks(), harness.trainer.batches_per_call, harness.job.model
    with tempfile.TemporaryDirectory(prefix="uplift-nb-") as folder:
        session = _Session(
            folder, marks, MOST_CALLS if per_call == 1 else FEWEST_CALLS, model.backend
        )
        try:
            _train(harness, marks, session)
        except Exception as error:
            raise training_failed(error) from error
        paths = glob.glob(os.path.join(glob.escape(folder), "**", "*.xplane.pb"), recursive=True)
        if not paths:
            raise UpliftError("TensorFlow's profiler wrote no capture.")
        with open(paths[0], "rb") as file:
            space = XSpace.FromString(file.read())
    harness.context.announce("reading the capture")
    found = reading.read(space, marks.layers, per_call)
    notes = list(found.notes)
    if session.retraces:
        notes.append("The step was traced again during the capture. That counts as host gaps.")
    if model.backend.has_accelerator() and not found.accelerator:
        notes.append(
            "The capture holds nothing from the GPU, so the times are the host's alone. Either "
            "the model is on the CPU, or TensorFlow could not load CUPTI."
        )
    return replace(found, source=_source(model.value), notes=tuple(notes)), space


def _train(harness: Harness, marks: Marks, session: "_Session") -> None:
    trainer, calls = harness.trainer, session.most_calls + WARMUP_CALLS + 2
    # The start of a new pass would count as a part of some step.
    batches = harness.data.lengthened(calls * trainer.batches_per_call)
    trainer.run(batches, StopRule(0, 1))  # whatever builds itself does so without our marks

    def marked(*arguments: Any) -> Any:
        with marks.in_step():
            return trainer.step(*arguments)

    def must_stop() -> bool:
        if not session.is_open:
            harness.context.announce("capturing steps")
        return session.is_done

    with ExitStack() as stack:
        if harness.job.model.kind == "step":  # tracing leaves symbolic tensors in its Python state
            stack.callback(PythonState(harness.job.model.reachable).restore)
        stack.enter_context(marks.installed())
        # A pass of its own, so that no buffer that filled while it was traced hides a wait.
        replace(trainer, step=marked).run(batches, StopRule(0, 1))
        stack.callback(session.close)
        endless = StopRule(0, 10**9, must_stop)
        replace(trainer, step=session.watching(marked)).run(batches, endless)


def _source(step: Any) -> Source:
    function = functions_of(step)[0]
    if hasattr(function, "fit"):
        function = type(function).train_step
    return user_source(getattr(function, "python_function", function)) or Source()


class _Session:
    """A step runs from the return of one call to that of the next, and so holds its fetch."""

    def __init__(self, folder: str, marks: Marks, most_calls: int, backend: Backend) -> None:
        self.most_calls = most_calls
        self.is_open = self.is_done = False
        self.retraces = 0
        self._folder = folder
        self._marks = marks
        self._calls = -WARMUP_CALLS
        self._began = 0.0
        self._step = ExitStack()
        self._wait = backend.device_wait() or (lambda _: None)

    def watching(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            result = step(*arguments)
            self._returned()
            return result

        return watched

    def close(self, *, save: bool = False) -> None:
        self._step.close()
        if self.is_open:
            self.is_open = False
            if profiler_v2._profiler is not None:
                profiler_v2.stop(save)

    def _returned(self) -> None:
        self._calls += 1
        if self._calls < 0 or self.is_done:
            return
        if not self._calls:
            self._open()
        elif self._has_enough():
            self._wait(None)
            self.is_done, self.retraces = True, self._marks.traces - self.retraces
            self.close(save=True)
            return
        self._step.close()
        # Without `_r`, XProf does not take the event for a step. Keras's own marker lacks it.
        self._step.enter_context(trace.Trace(names.STEP, step_num=self._calls, _r=1))

    def _open(self) -> None:
        self._wait(None)
        self.retraces = self._marks.traces
        require_free()
        self.is_open = True
        try:
            profiler_v2.start(self._folder, _Options())
        except tf.errors.AlreadyExistsError:
            self.is_open = False
            raise UpliftError(_TAKEN) from None
        self._began = perf_counter()

    def _has_enough(self) -> bool:
        seconds = perf_counter() - self._began
        if seconds >= LONGEST_S:
            return self._calls >= 3  # XProf leaves out the first and the last
        return self._calls >= (FEWEST_CALLS if seconds >= ENOUGH_S else self.most_calls)
