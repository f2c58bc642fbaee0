"""Experiments on how the step runs. Each changes a setting in place, for its turns alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments.arms import Arm, Pace, Plan, Turn
from uplift_nb._experiments.borrowing.python_state import PythonState
from uplift_nb._experiments.conclusion import fastest
from uplift_nb._frameworks.keras_versions import batches_per_call, is_legacy
from uplift_nb._frameworks.lab import values as checked
from uplift_nb._frameworks.lab.backends import backend, is_jax, tensorflow
from uplift_nb._frameworks.lab.bench import Bench, with_device_peak
from uplift_nb._frameworks.lab.choosing import RecordedStep
from uplift_nb._frameworks.lab.supply import Supply
from uplift_nb._frameworks.lab.trainers import KerasTrainer, Trainer

STEPS_PER_EXECUTION = (1, 4, 16, 64)
POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
MOST_CALLBACKS = 6


def _keras_model(bench: Bench, experiment: str, instead: str) -> Any:
    if not isinstance(bench.trainer, KerasTrainer):
        raise UpliftError(f"`{experiment}` needs a compiled Keras model: {instead}")
    return bench.trainer.model


def _functions(step: Any) -> Sequence[Any]:
    return step.functions if isinstance(step, RecordedStep) else [step]


def _is_graph(function: Any) -> bool:
    return hasattr(function, "python_function")


def _compiled(bench: Bench, name: str, *, xla: bool) -> Arm:
    """The user's step under a `tf.function` of ours."""
    if is_jax():
        raise UpliftError("On JAX, this needs a compiled Keras model, and not a step of your own.")
    tf = tensorflow()

    def traced(function: Any) -> Any:
        if _is_graph(function):
            return tf.function(function.python_function, function.input_signature, jit_compile=xla)
        return tf.function(function, jit_compile=xla)

    step = bench.choice.model
    functions = [traced(function) for function in _functions(step)]
    step = replace(step, functions=functions) if isinstance(step, RecordedStep) else functions[0]
    arm = bench.arm(name, trainer=bench.retraced(step=step, eagerly=False))
    run = arm.run

    def tidily(pace: Pace) -> Turn:
        # Tracing leaves symbolic tensors in whatever Python state the step keeps.
        state = PythonState(bench.choice.step_reach)
        try:
            return run(pace)
        finally:
            state.restore()

    arm.run = tidily
    return arm


def graph(bench: Bench, values: Any) -> Plan:
    model = bench.choice.model
    if is_jax():  # where the only graph is XLA's
        is_forced = not getattr(model, "jit_compile", True)
    else:
        is_forced = tensorflow().config.functions_run_eagerly()
    if isinstance(bench.trainer, KerasTrainer):
        usual = ["graph" if model.run_eagerly or is_forced else "eager"]
    elif all(map(_is_graph, _functions(model))):
        usual = ["graph" if is_forced else "eager"]
    else:
        usual = ["graph", "eager"]  # a plain function may call compiled ones
    arms = []
    for name in usual if values is None else checked.choices(values, ("eager", "graph")):
        if isinstance(bench.trainer, KerasTrainer):
            settings = {"_run_eagerly": name == "eager"}
            settings |= {"_jit_compile": name != "eager"} if name == "eager" or is_jax() else {}
            trainer = bench.retraced(settings=settings, eagerly=False)
            arms.append(bench.arm(name, trainer=trainer))
        elif name == "eager":
            arms.append(bench.arm(name, trainer=bench.retraced(eagerly=True)))
        else:
            arms.append(_compiled(bench, name, xla=False))
        arms[-1].is_reference = name == "eager"
    return Plan([bench.baseline(), *arms])


def xla(bench: Bench, values: Any) -> Plan:
    model = bench.choice.model
    if isinstance(bench.trainer, KerasTrainer):
        if model.run_eagerly:
            raise UpliftError("XLA needs a graph, and the model runs eagerly. Try `graph` first.")
        is_on = bool(model.jit_compile)
    else:
        is_on = any(getattr(function, "_jit_compile", False) for function in _functions(model))
    arms = []
    for turn_on in [not is_on] if values is None else checked.choices(values, (True, False)):
        name = "xla on" if turn_on else "xla off"
        if not isinstance(bench.trainer, KerasTrainer):
            arms.append(_compiled(bench, name, xla=bool(turn_on)))
            continue
        unable = [
            layer.name
            for layer in model._flatten_layers()
            if not getattr(layer, "supports_jit", True)
        ]
        if turn_on and unable:
            raise UpliftError(f"XLA cannot be tried: the layer `{unable[-1]}` does not support it.")
        arms.append(
            bench.arm(name, trainer=bench.retraced(settings={"_jit_compile": bool(turn_on)}))
        )
    note = "Compiling is warm-up, and is not counted. XLA compiles again for each new shape."
    return Plan([bench.baseline(), *arms], notes=[note])


def steps_per_execution(bench: Bench, values: Any) -> Plan:
    instead = "in a loop of your own, put several steps into one `tf.function`, and time that."
    model = _keras_model(bench, "steps-per-execution", instead)
    if model.run_eagerly:
        raise UpliftError("Steps that run eagerly gain nothing from this. Try `graph` first.")
    counts = [count for count in STEPS_PER_EXECUTION if count != batches_per_call(model)]
    if values is not None:
        counts = checked.counts(values, "`steps_per_execution`")
    elif bench.run and len(bench.run.steps):
        affordable = bench.track.budget.seconds / 60 / bench.run.steps.duration_s.min()
        counts = [count for count in counts if count <= max(affordable, counts[0])]

    def supply(count: int) -> Callable[[], Supply]:
        """A pass has to hold several calls."""
        data: Any = bench.data
        if (data.length or 0) >= 8 * count:
            return data.supply  # type: ignore[no-any-return]
        if bench.choice.tree is not None:
            return lambda: data.supply(data.tree.then("repeat"))
        return lambda: data.supply(fewest_batches=8 * count)

    arms = [
        bench.arm(
            f"{count} per call",
            supply(count),
            bench.retraced(settings={"steps_per_execution": count}),
        )
        for count in counts
    ]
    note = "Callbacks and the progress bar then run once for each call, not for each batch."
    return Plan([bench.baseline(), *arms], notes=[note])


def mixed_precision(bench: Bench, values: Any) -> Plan:
    instead = "a step of your own may cast by itself, and needs its loss scaled."
    model = _keras_model(bench, "mixed-precision", instead)
    if is_legacy(model):
        raise UpliftError(
            "`tf_keras` fixes a layer's precision when it is built, so it cannot be changed in "
            "place. Build the model again after `mixed_precision.set_global_policy`, train it, and "
            "`compare` the two recordings."
        )
    import keras

    layers = list(model._flatten_layers())
    for layer in layers:
        if layer.dtype_policy.name not in POLICIES and layer.weights:
            raise UpliftError(
                f"The layer `{layer.name}` keeps its weights as {layer.dtype_policy.name}, so its "
                "precision cannot be changed in place. Build the model with float32 weights."
            )
    has_gpu = backend().has_accelerator()
    usual = list(POLICIES[1:] if has_gpu else POLICIES[2:])
    if any(layer.dtype_policy.name in POLICIES[1:] for layer in layers):
        usual = ["float32"]
    # The loss is computed from the last layer, which is usually left in float32.
    last = list(model.layers[-1]._flatten_layers()) if len(model.layers) > 1 else []
    inner = [
        layer
        for layer in layers
        if layer.dtype_policy.name in POLICIES
        and not isinstance(layer, keras.layers.InputLayer | keras.Model)
    ]
    arms = []
    for name in usual if values is None else checked.choices(values, POLICIES):
        policy = keras.DTypePolicy(name)
        policies = {layer: policy for layer in inner if name == "float32" or layer not in last}
        arms.append(with_device_peak(bench.arm(name, trainer=bench.retraced(policies=policies))))
    notes = [
        "Only speed is measured. To keep a policy, set it with "
        "`keras.mixed_precision.set_global_policy` before the model is built; `mixed_float16` then "
        "also scales the loss, which costs a little."
    ]
    notes += [] if has_gpu else ["This ran on a CPU, where few processors gain from it."]
    return Plan([with_device_peak(bench.baseline()), *arms], notes=notes)


def callbacks(bench: Bench, values: Any) -> Plan:
    run = bench.run
    if run is None or run.kind != "fit":
        raise UpliftError(
            "`callbacks` uses what each one cost in the last `fit`, and does not run them again. "
            "Train with them first, and leave out `model` and `dataset`."
        )
    steps = max(int((~run.steps.warmup).sum()), 1)
    costs: dict[str, float] = {}
    for cost in sorted(run.host_costs, key=lambda cost: -cost.seconds):
        if cost.kind == "callback" and cost.source.name:
            costs[cost.source.name] = costs.get(cost.source.name, 0.0) + cost.seconds / steps
    if not costs:
        raise UpliftError("No callback held up the last `fit`, so there is nothing to compare.")
    names = list(costs)[:MOST_CALLBACKS] if values is None else checked.choices(values, list(costs))
    total_s = sum(costs.values())

    def pausing(seconds: float) -> Trainer:
        return replace(bench.trainer, pause_s=max(seconds, 0.0))

    removed = {f"without {name}": costs[name] for name in names}
    removed |= {"without any": total_s} if len(names) > 1 else {}
    arms = [bench.arm(name, trainer=pausing(total_s - s)) for name, s in removed.items()]
    for arm, callback in zip(arms, [*names, ""], strict=False):
        arm.extras["cost_s"] = removed[arm.name]
        arm.without_callback, arm.is_reference = callback, not callback

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        best = fastest([outcome for outcome in outcomes if outcome.name != "without any"])
        if best is None:
            return None
        return (
            f"`{best.name.removeprefix('without ')}` costs {units.seconds(best.extras['cost_s'])} "
            f"a step: without it, training is {best.gain} as fast."
        )

    note = "Replayed: no callback ran. Each step paused for their recorded time instead."
    return Plan([bench.baseline(pausing(total_s)), *arms], conclude, [note])
