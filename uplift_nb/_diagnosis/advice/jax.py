"""Advice for JAX, under Keras."""

from typing import ClassVar

from uplift_nb._core.measurements import Compile, Run
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.advice.keras import KerasAdvice


class JaxAdvice(KerasAdvice):
    hiding_setting = "`JAX_PLATFORMS`"
    cpu_scope = "`jax.default_device`"
    grow_memory = (
        f"{KerasAdvice.grow_memory} Before it is imported:\n"
        '    import os\n    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"'
    )
    look_inside = "`jax.profiler.trace(logdir)` shows the time by op."
    packages: ClassVar = {"nvidia": '"jax[cuda12]"', "amd": '"jax[rocm]"', "tpu": '"jax[tpu]"'}

    def compile_step(self, run: Run, step: Source) -> str:
        return (
            "Remove `run_eagerly=True` and `jit_compile=False` from `compile`, and compile again."
        )

    def stop_recompiling(self, run: Run, event: Compile) -> str:
        if event.cause == "recreated":
            return "Call `jax.jit` once, outside the loop, and pass what changes as an array."
        return self.pad(run)

    def use_all_accelerators(self, kind: str) -> str:
        return (
            "Set this before the model is built, and enlarge the batch to match:\n"
            "    keras.distribution.set_distribution(keras.distribution.DataParallel())"
        )
