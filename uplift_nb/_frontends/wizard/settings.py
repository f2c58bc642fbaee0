"""How the user applies a setting that an experiment has found."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from uplift_nb._core.edits import Fix
from uplift_nb._core.source import Source
from uplift_nb._frontends.wizard.guide import Job


class Subject(NamedTuple):
    """What a fix can refer to. A name is None where the object has none in the notebook."""

    job: Job
    model: str | None = None
    data: str | None = None
    callbacks: Sequence[Source] = ()


def fix_for(experiment: str, values: Sequence[Any], subject: Subject) -> Fix:
    """Its code sets one thing on the user's objects, and so keeps all their other arguments."""
    job, value = subject.job, values[0]
    if experiment == "mixed-precision":
        policy = f'keras.mixed_precision.set_global_policy("{value}")'
        return Fix(
            steps=("Run this before you build the model.",), code=f"import keras\n{policy}\n"
        )
    if experiment == "callbacks":
        return Fix(steps=tuple(_without_callback(name, subject.callbacks) for name in values))
    if experiment == "batch-size":
        taker = {"arrays": "`fit`", "dataloader": "the DataLoader"}.get(job.data)
        step = f"Pass `batch_size={value}` to {taker}." if taker else f"Make batches of {value}."
        return Fix(
            steps=(step,), notes=("Adjust any count of steps that rests on the batch size.",)
        )
    if experiment == "parallelism":
        if job.is_legacy:
            return _words(f"Pass `workers={value}` to `fit`.")
        code = f"{subject.data}.workers = {value}\n" if subject.data else ""
        return _words(f"Pass `workers={value}` to the loader.", code)
    if not job.is_keras:
        options = f"(jit_compile={value})" if experiment == "xla" else ""
        return _words(f"Put `@tf.function{options}` above the definition of your step.")
    settings = {
        "steps-per-execution": {"steps_per_execution": value},
        "xla": {"jit_compile": value},
        "graph": {"run_eagerly": False, **({"jit_compile": True} if job.on_jax else {})},
    }[experiment]
    passed = ", ".join(f"{name}={each}" for name, each in settings.items())
    lines = (
        f"{subject.model}.{k} = {v}\n" for k, v in {**settings, "train_function": None}.items()
    )
    return _words(f"Pass `{passed}` to `compile`.", "".join(lines) if subject.model else "")


def _words(step: str, code: str = "") -> Fix:
    return Fix(steps=(step + " Or run this, to change it as it stands." * bool(code),), code=code)


def _without_callback(name: str, callbacks: Sequence[Source]) -> str:
    """The name of one of several callbacks of a class ends in its number among them."""
    kind, _, number = name.partition(" #")
    which = f"`{kind}` number {number}" if number else f"`{kind}`"
    place = next((f" ({each.place})" for each in callbacks if each.name == name and each.file), "")
    others = f" Keep any other `{kind}`." * bool(number)
    return f"For all of that gain, take {which}{place} out of the callbacks of `fit`.{others}"
