"""Advice for JAX: in a loop of the user's, and under Keras."""

from typing import ClassVar

from uplift_nb._core import units
from uplift_nb._core.measurements import Compile, Run
from uplift_nb._core.observations import HotLine
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.advice.keras import KerasAdvice
from uplift_nb._diagnosis.advice.neutral import Advice
from uplift_nb._diagnosis.advice.stages import SPARE_THE_LINE, UNDER_GIL, SlowStage

# JAX's functions that only wait or copy.
_COPIES = ("block_until_ready", "device_get", "device_put", "__array__", "__float__", "item")


class _OnJax(Advice):
    """What holds whoever runs the loop."""

    native_ops = "`jax.numpy`"
    hiding_setting = "`JAX_PLATFORMS`"
    cpu_scope = "`jax.default_device`"
    grow_memory = (
        f"{Advice.grow_memory} Before it is imported:\n"
        '    import os\n    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"'
    )
    look_inside = "`jax.profiler.trace(logdir)` shows the time by op."
    packages: ClassVar = {"nvidia": '"jax[cuda12]"', "amd": '"jax[rocm]"', "tpu": '"jax[tpu]"'}

    def stop_recompiling(self, run: Run, event: Compile) -> str:
        if event.cause == "recreated":
            return (
                "Call `jax.jit` once, before the loop. Pass what changes from step to step as an "
                "argument, and not in a closure or a `partial`."
            )
        if event.cause == "value" and event.argument:
            return (
                f"Each value of a static argument is compiled for. Take `{event.argument}` out of "
                "`static_argnums` and `static_argnames`. If it sets a shape or a Python branch, "
                "let it take only a few values."
            )
        if event.cause == "value":
            return (
                "Keep the arguments' structure the same in every step. Make functions and "
                "optimizers once, and hold numbers that change in arrays, not in static fields."
            )
        if event.argument is None and not event.trains:
            return (
                "Outside `jit`, each op compiles for each shape. Do this line's work in NumPy, or "
                "keep its shapes and functions the same."
            )
        return self.pad(run)


class JaxAdvice(_OnJax):
    accumulation = "`optax.MultiSteps`"
    whole_batch = "Apply it to the whole batch with `jax.vmap`"
    host_code = f"{Advice.host_code} While it runs, nothing new is queued on the device."
    mixed_precision = (
        "Compute in `jnp.bfloat16` (in Flax, `dtype=jnp.bfloat16` for each layer), and keep the "
        "parameters and the loss in float32."
    )
    full_precision = "Compute in `jnp.float32` on this machine."
    single_precision = "leave `jax_enable_x64` off, or make the data and the weights `jnp.float32`."
    reuse_model = (
        "Jit the step once, and pass what differs between trials as arguments. "
        "`optax.inject_hyperparams` does that for the learning rate."
    )
    loop_remedy = "`jax.lax.scan` takes `unroll`, and `jax.vmap` replaces a loop over examples."
    model_libraries = ("flax", "optax")

    def slow_stage(self, slow: SlowStage) -> str:
        if slow.instead_of_threads:
            return slow.instead_of_threads
        if slow.is_inline:
            return SPARE_THE_LINE
        if slow.mechanism in UNDER_GIL:
            return (
                f"Have {slow.name} work on whole arrays, or move its arithmetic into the jitted "
                "step. If its batches do not depend on each other, Grain's `mp_prefetch` makes "
                "several at once, in worker processes."
            )
        return (
            f"{slow.name} loads one batch at a time. Read the data into memory once if it fits. If "
            "not, load several batches at once in threads, as a `grain.MapDataset` does."
        )

    def stop_recompiling(self, run: Run, event: Compile) -> str:
        if event.cause == "shape" and event.argument is None and event.trains:
            return (
                "Put the whole step into one function under `@jax.jit`, and keep its inputs on the "
                f"same devices.\nShapes that vary compile too. {self.pad(run)}"
            )
        return super().stop_recompiling(run, event)

    def fix_line(self, line: HotLine) -> str | None:
        if line.library in ("jax", "optax") and line.callee not in _COPIES:
            return (
                "This line starts JAX's ops one by one from Python. Move them into the jitted "
                "step, or do the work in NumPy, or less often."
            )
        return super().fix_line(line)

    def fix_callback(self, run: Run, name: str) -> str | None:
        if name != "nnx.jit":
            return None
        return (
            "`nnx.jit` walks through the whole model in Python at every call. Do that once, before "
            "the loop, and then pass only the batch:\n"
            "    train_step = nnx.cached_partial(train_step, model, optimizer)"
        )

    def compile_step(self, run: Run, step: Source) -> str:
        return (
            "Put the gradient and the optimizer's update into one function, under `@jax.jit` (with "
            "Flax NNX, `@nnx.jit`). If they are there already, remove `jax.disable_jit()`."
        )

    def compile_validation(self, run: Run) -> str:
        return (
            "Put the model's call and its metrics into one function under `@jax.jit`, and read the "
            "results once, after the last batch."
        )

    def cheaper_calls(self, run: Run) -> str:
        return "several steps in each jitted call, with `jax.lax.scan`"

    def use_all_accelerators(self, kind: str) -> str:
        return (
            "Split each batch over them, and enlarge it to match. `jax.jit` does the rest:\n"
            '    mesh = jax.sharding.Mesh(jax.devices(), ("data",))\n'
            '    batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))'
        )


class KerasOnJaxAdvice(_OnJax, KerasAdvice):
    def compile_step(self, run: Run, step: Source) -> str:
        if names := dict.fromkeys(f"`{layer.name}`" for layer in run.uncompilable_layers):
            return (
                f"Keras compiles no model that holds {units.listed(names)}. Take such layers out "
                "of it, and apply them to the data, as in a tf.data `map`."
            )
        return (
            "Remove `run_eagerly=True` and `jit_compile=False` from `compile`, and compile again."
        )

    def use_all_accelerators(self, kind: str) -> str:
        return (
            "Set this before the model is built, and enlarge the batch to match:\n"
            "    keras.distribution.set_distribution(keras.distribution.DataParallel())"
        )
