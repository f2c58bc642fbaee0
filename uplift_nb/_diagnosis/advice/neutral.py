"""Wording that holds for any framework. A framework's class overrides what it can say better."""

from collections.abc import Mapping
from typing import ClassVar

from uplift_nb._core.capture import Layer
from uplift_nb._core.hardware import Placement
from uplift_nb._core.measurements import Compile, Run, Stage
from uplift_nb._core.observations import HotLine
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.advice.stages import UNDER_GIL, SlowStage

_TAKE_COLUMNS = (
    "Each lookup of a row builds a pandas object, under the GIL. Take the columns out once with "
    "`.to_numpy()`, and index those arrays instead."
)
_SAVING = ("torch", "tensorflow", "keras", "tf_keras", "orbax")
_ROW_ACCESS = {"__getitem__", "__getattr__", "iterrows", "itertuples", "apply", "xs"}


class Advice:
    # Phrases that the rules put into their own sentences.
    pipeline = "the pipeline"
    file_cache = "`numpy.memmap`"
    accumulation = "gradient accumulation"
    native_ops = "the framework's ops"
    train_one_batch = "write a loop of your own"
    whole_batch = "Write it for the whole batch"
    hiding_setting = "a setting"
    cpu_scope = "CPU device"
    closing_pause = "the pipeline was closed after an epoch."

    # Whole fixes.
    reuse_iterator = "Make the iterator once, before the loop, and call `next` on it in each step."
    time_stages = "Time the parts of the loader, apart from training."
    host_code = "If training does not need its result, do it less often, or on another thread."
    prepare_ahead = (
        "The step needs its result. Do what is always the same once, before the loop, and move the "
        "rest into the input pipeline, where it can run beside the step."
    )
    compile_call = "Make that call a part of the compiled step, or compile it by itself."
    predict_less = "Predict less often, or call the model itself on a single batch."
    grow_memory = "Have it take memory as it needs it."
    mixed_precision = "Train in mixed precision, and keep the model's last layer in float32."
    defragment = "Pad batches to a few fixed shapes, and restart the kernel."
    full_precision = "Train in float32 on this machine."
    single_precision = "convert the data and the weights to float32."
    predict_together = "Predict all of them in one call, or call the model itself on each batch."
    fit_once = "Train for all epochs in one call."
    compile_once = (
        "Compile each model once, before the loop. In a search of short trials, compile only the "
        "model that you keep."
    )
    reuse_model = "Build and compile the model once, and reset its weights for each trial."
    sparse_update = (
        "Shrink the table, train on larger batches, or give it an optimizer that writes only the "
        "rows in use. Each of these changes what is learnt."
    )
    keep_numbers = "Keep `float(loss)` or a NumPy copy instead."
    copy_less = "Send fewer bytes: keep pictures as uint8, and convert them in the first layer."
    look_inside = "`uplift_nb.profile()` shows the time by layer."
    loop_remedy = ""  # a further sentence on a loop of small ops
    try_xla = ""  # empty where the `xla` experiment cannot run

    model_libraries: tuple[str, ...] = ()  # those that build a model
    packages: ClassVar[Mapping[str, str]] = {}  # what to install, by the hardware's maker
    peer_errors: tuple[str, ...] = ()  # what a collective raises once another worker is gone

    def slow_stage(self, slow: SlowStage) -> str:
        workers = "processes" if slow.mechanism in UNDER_GIL else "threads"
        return slow.instead_of_threads or (
            f"Give {slow.name} less to do. If its batches do not depend on each other, load "
            f"several at once, in worker {workers}."
        )

    def pass_batches(self, stage: Stage, *, is_quicker_here: bool) -> str:
        return (
            "More workers will not help. Make each batch a few small arrays, such as uint8 "
            "pictures, with no lists of Python objects."
        )

    def keep_workers(self, stage: Stage) -> str:
        return "Keep the loader's workers from one epoch to the next."

    def fix_callback(self, run: Run, name: str) -> str | None:
        """For one of the framework's own, by its class."""
        return None

    def fix_line(self, line: HotLine) -> str | None:
        """For a line whose library call says what is wrong with it."""
        if line.library == "pandas" and line.callee in _ROW_ACCESS:
            return _TAKE_COLUMNS
        if line.library == "pandas" and line.callee.startswith("read_"):
            return "It parses a file each time. Read that once, and keep its columns as arrays."
        if line.library in _SAVING and line.callee in ("save", "save_weights"):
            return "Save a checkpoint once an epoch, or every few hundred steps."
        if line.library == "gc":
            return "Take it out of the loop. Python collects garbage by itself when it has to."
        return None

    def validate_less(self, run: Run) -> str:
        return "Validate less often or on less data, or in larger batches."

    def validate_once(self, run: Run, steps: int) -> str:
        return f"Stop each pass after {steps} batches."

    def validate_in_batches(self, run: Run, size: int) -> str:
        return f"Validate in batches of {size}, or less often. That does not change what is learnt."

    def compile_validation(self, run: Run) -> str:
        return "Compile the validation step, with its metrics, as the training step is."

    def prefetch(self, run: Run) -> str:
        return "If no step changes what the pipeline reads, load the next batch while one trains."

    def longer_epochs(self, run: Run) -> str:
        return "Make epochs longer: pass over the data several times in each."

    def keep_iterator(self, run: Run) -> str:
        return "Keep one iterator for all epochs."

    def compile_step(self, run: Run, step: Source) -> str:
        return "Compile the step, so that its ops do not start one by one from Python."

    def stop_recompiling(self, run: Run, event: Compile) -> str:
        if event.cause == "recreated":
            return "Compile the function once, outside the loop, and reuse the result."
        if event.cause == "value":
            return "Pass what changes from step to step as a tensor, not as a Python value."
        return self.pad(run)

    def pad(self, run: Run) -> str:
        """More padding changes the data, so this is a question."""
        return (
            "Does the model mask its padding? Then pad each batch to one of a few lengths, such as "
            "powers of two."
        )

    def larger_batches(self, run: Run, size: int) -> str:
        return f"Train on batches of about {size} examples."

    def cheaper_calls(self, run: Run) -> str:
        return "compiling the step"

    def use_all_accelerators(self, kind: str) -> str:
        return "Train data-parallel on all of them, and enlarge the batch to match."

    def fuse_rnn(self, layer: Layer, accelerator: str | None) -> str:
        return "Use one of the framework's recurrent layers that have a fused kernel, on a GPU."

    def explain_cpu(self, placement: Placement, maker: str) -> tuple[str, str]:
        """Why the model is on the CPU, and the fix. `maker` is "nvidia", "amd" or "tpu"."""
        name = placement.framework
        if placement.obstacle == "setting":
            fix = "If you did not mean that, remove it and restart the kernel."
            return f"{self.hiding_setting} hides it", fix
        if placement.obstacle == "scope":
            fix = f"Build the model outside any {self.cpu_scope} block."
            return f"{name} sees it, but the model was built on the CPU", fix
        if placement.obstacle == "windows":
            fix = f"Run Jupyter under WSL2, and install {name} with its GPU libraries there."
            return f"{name} has no GPU build for Windows itself", fix
        fix = f"Install a build of {name} for this hardware, and restart the kernel."
        if maker in self.packages:
            fix = f"Install this, and restart the kernel:\n    pip install {self.packages[maker]}"
        if placement.obstacle == "build":
            return f"this build of {name} cannot use it", fix
        return (
            f"{name} did not start it, most often for want of a library that suits the driver",
            fix,
        )
