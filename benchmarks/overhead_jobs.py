"""The training of `overhead.py`, which imports this in its kernel."""

import functools
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import numpy as np
import tensorflow as tf

Figures = dict[str, float]

# Closing an iterator takes anything up to the length of the run, so that waits for the next cell.
iterators: list[Any] = []
_iterate = tf.data.Dataset.__iter__
tf.data.Dataset.__iter__ = lambda dataset: iterators.append(_iterate(dataset)) or iterators[-1]


rows = tf.data.Dataset.from_tensor_slices((np.ones((4096, 32), "f"), np.ones((4096, 1), "f")))
ready = rows.batch(32).cache().repeat()
mapped = rows.repeat().map(lambda x, y: (x + 1, y))
mapped = mapped.map(lambda x, y: (x * 2, y)).batch(512)
FITS = {"fit-1ms": ready, "fit-20ms": ready, "input-bound": mapped}
model: Any = None
learn: Any = None


def build(width: int) -> None:
    """Makes the model that the next turns train."""
    global model, learn
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    learn = tf.function(model.train_step)


class Clock:
    """Notes the start and the end of each epoch, and calls nothing in between."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, Figures, Figures]] = []

    def mark(self) -> None:
        self.marks.append((time.time(), dict(hooks.spent_s), threads_cpu_s()))


class Epochs(keras.callbacks.Callback):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.clock = clock

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.clock.mark()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.clock.mark()


class Markers(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.marker = marker(batch)
        self.marker.__enter__()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.marker.__exit__(None, None, None)


def marker(number: int) -> Any:
    return tf.profiler.experimental.Trace("train", step_num=number, _r=1)


def fit(job: str, arm: str, steps: int, epochs: int, folder: str, clock: Clock) -> int:
    """Gives the number of steps between the clock's last two marks."""
    callbacks = [Epochs(clock), *([Markers()] if arm == "profiler" else [])]
    if arm == "tensorboard":
        callbacks.append(
            keras.callbacks.TensorBoard(folder, update_freq="batch", write_graph=False)
        )
    data = FITS[job]
    model.make_train_function()
    step = model.train_function

    def warm_up(batches: Any) -> Any:
        """What the first step costs is measured with each call of `fit`."""
        model.train_function, logs = step, step(batches)
        clock.mark()
        return logs

    model.train_function = warm_up
    model.fit(
        data, epochs=epochs, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
    )
    return steps - 1 if epochs == 1 else steps


def loop(job: str, arm: str, steps: int, epochs: int, folder: str, clock: Clock) -> int:
    """A loop has no callbacks, so it writes what the TensorBoard callback would."""
    batches = iter(ready)
    learn(next(batches))  # the panel opens here
    writer = tf.summary.create_file_writer(folder) if arm == "tensorboard" else None
    for _ in range(epochs):
        clock.mark()
        for number in range(steps):
            with marker(number) if arm == "profiler" else nullcontext():
                logs = learn(next(batches))
            if writer:
                with writer.as_default():
                    tf.summary.scalar("loss", logs["loss"], number)
        clock.mark()
    return steps


def train(job: str, arm: str, steps: int, *, epochs: int = 1, convert: bool = False) -> Figures:
    """The figures are of the last epoch."""
    folder, clock, figures = tempfile.mkdtemp(), Clock(), {}
    if arm == "profiler":
        tf.profiler.experimental.start(folder)
    steps = (fit if job in FITS else loop)(job, arm, steps, epochs, folder, clock)
    (start, hooks_before, before), (end, hooks_after, after) = clock.marks[-2:]
    if arm == "profiler":
        tf.profiler.experimental.stop()
        if convert:
            from xprof.convert.raw_to_tool_data import xspace_to_tool_data

            captures = [str(path) for path in Path(folder).rglob("*.xplane.pb")]
            xspace_to_tool_data(captures, "overview_page", {})
            figures["xprof_s"] = time.time() - end
    shutil.rmtree(folder)
    while time.time() < end + (end - start) / 10:
        pass  # so that a slower twin does not end with the machine to itself
    shares = {
        f"thread {name}": (cpu_s - before.get(name, 0)) / (end - start)
        for name, cpu_s in after.items()
    }
    in_hooks = {
        f"hook {name}": (cpu_s - hooks_before.get(name, 0)) / steps
        for name, cpu_s in hooks_after.items()
    }
    timing = {"step_s": (end - start) / steps, "start": start, "returned": time.time()}
    return figures | shares | in_hooks | timing


def time_fit_calls(job: str, calls: int) -> float:
    """The median time of a `fit` of two steps."""
    times = []
    for _ in range(calls + 1):
        model.fit(FITS[job], steps_per_epoch=2, shuffle=False, verbose=0)
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def threads_cpu_s() -> Figures:
    used = {}
    for thread in threading.enumerate():
        if thread.name.startswith("uplift-"):
            with suppress(OSError):
                counters = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text()
                used[thread.name.removeprefix("uplift-")] = int(counters.split()[0]) / 1e9
    return used


class HookTimer:
    """Reads the training thread's CPU clock on each side of each hook, in real training."""

    def __init__(self) -> None:
        self.spent_s: Figures = defaultdict(float)

    def _timed(self, name: str, function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self.spent_s[f"{name} calls"] += sign > 0
            self.spent_s[name] -= sign * time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.spent_s[name] += sign * time.thread_time()

        return timed

    @contextmanager
    def around_hooks(self, *, is_empty: bool) -> Iterator[None]:
        """With nothing between the two readings, it measures itself."""
        from uplift_nb._recorder.patching import Patches
        from uplift_nb._recorder.resting import Rest

        wrap, ask = Patches.wrap, Rest.ask

        def sandwich(patches: Any, owner: Any, name: str, make: Callable[..., Any]) -> None:
            def make_timed(original: Any) -> Any:
                inner = self._timed(name, original, -1)
                return self._timed(name, inner if is_empty else make(inner), 1)

            wrap(patches, owner, name, make_timed)

        def sandwich_light(rest: Any, *methods: Any, lighten: Any = None) -> None:
            def make_timed(hook: Any) -> Any:
                name, full = methods[0][1], functools.partial(hook)
                full.__wrapped__ = self._timed(name, hook.__wrapped__, -1)
                return self._timed(name, lighten(full), 1)

            ask(rest, *methods, lighten=lighten and make_timed)

        Patches.wrap, Rest.ask = sandwich, sandwich_light
        try:
            yield
        finally:
            Patches.wrap, Rest.ask = wrap, ask


hooks = HookTimer()


def hook_time(job: str, steps: int, *, is_empty: bool) -> Figures:
    import uplift_nb

    with hooks.around_hooks(is_empty=is_empty), uplift_nb.record():
        figures = train(job, "off", steps)
    return {name[5:]: value for name, value in figures.items() if name.startswith("hook ")}
