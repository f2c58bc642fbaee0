"""Advice for TensorFlow, under Keras or in a custom loop."""

from dataclasses import replace
from typing import ClassVar

from uplift_nb._core.hardware import Placement
from uplift_nb._core.measurements import Compile, Run
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.advice.keras import KerasAdvice

_INTO_THE_GRAPH = "If it is TensorFlow ops, move it into the `tf.function` of the step."


class TensorFlowAdvice(KerasAdvice):
    native_ops = "TensorFlow's ops"
    hiding_setting = "`tf.config.set_visible_devices`"
    cpu_scope = '`tf.device("CPU")`'
    grow_memory = (
        f"{KerasAdvice.grow_memory} Before it is imported:\n"
        '    import os\n    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"'
    )
    defragment = (
        f"{KerasAdvice.defragment} On NVIDIA GPUs, `TF_GPU_ALLOCATOR=cuda_malloc_async` also helps."
    )
    packages: ClassVar = {"nvidia": '"tensorflow[and-cuda]"', "amd": "tensorflow-rocm"}
    peer_errors = ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError")
    try_xla = "`jit_compile=True` merges small ops; the `xla` experiment measures that."
    host_code = f"{KerasAdvice.host_code} {_INTO_THE_GRAPH}"
    prepare_ahead = f"{KerasAdvice.prepare_ahead} {_INTO_THE_GRAPH}"
    compile_call = (
        "Move that call into the step's `tf.function`. Or wrap the model once, before the loop, "
        "and call that:\n    compiled = tf.function(model)"
    )

    def compile_step(self, run: Run, step: Source) -> str:
        if run.kind == "fit" or any(line.callee == "train_on_batch" for line in run.profile.lines):
            return (
                "Remove `run_eagerly=True` from `compile`, and any call of "
                "`tf.config.run_functions_eagerly(True)`. Then compile again."
            )
        if step.function and step.function != run.source.function:
            return (
                f"Compile the step: put `@tf.function` above `def {step.name}`. "
                "If it has that already, remove `tf.config.run_functions_eagerly(True)`."
            )
        return (
            "Move the tape, the gradients and the update into a function of their own, under "
            "`@tf.function`."
        )

    def stop_recompiling(self, run: Run, event: Compile) -> str:
        name = event.source.name or "the function"
        if event.kind == "xla":
            return f"Turn XLA off with `jit_compile=False`, or keep it and pad.\n{self.pad(run)}"
        if event.cause == "recreated":
            return f"Wrap `{name}` in `tf.function` once, outside the loop, and reuse the result."
        if event.cause == "shape":
            return (
                f"Let one trace of `{name}` serve every shape: pass `reduce_retracing=True` to its "
                "`tf.function`, or an `input_signature` with `None` for what varies."
            )
        if event.argument is None:
            return f"Pass `{name}` only tensors, and objects that stay the same from step to step."
        return (
            f"Every new Python value gets a graph of its own. Pass `{event.argument}` to `{name}` "
            f"as a tensor: `tf.convert_to_tensor({event.argument})`."
        )

    def use_all_accelerators(self, kind: str) -> str:
        strategy = "TPUStrategy" if kind == "tpu" else "MirroredStrategy"
        return (
            f"Build and compile the model in `tf.distribute.{strategy}().scope()`, and enlarge the "
            "batch to match."
        )

    def explain_cpu(self, placement: Placement, maker: str) -> tuple[str, str]:
        if maker == "tpu" and placement.obstacle != "setting":
            return "the model was not built in a `TPUStrategy`", (
                "Build and compile it inside `tf.distribute.TPUStrategy(resolver).scope()`, with "
                "`tensorflow-tpu`. Or use Keras's JAX backend."
            )
        if maker == "amd" and placement.obstacle == "libraries":
            placement = replace(placement, obstacle="build")  # the usual build is for NVIDIA only
        return super().explain_cpu(placement, maker)
