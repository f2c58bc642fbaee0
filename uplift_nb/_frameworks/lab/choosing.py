"""Decides what an experiment trains, and on what. It refuses before anything has run."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.borrowing import kinds
from uplift_nb._experiments.borrowing.fence import ONLY_TRAINS
from uplift_nb._experiments.borrowing.reach import Reach, reach
from uplift_nb._experiments.purity.outside import is_among, name_of
from uplift_nb._frameworks.keras_versions import backend_of, is_compiled, is_legacy
from uplift_nb._frameworks.lab.backends import is_dataset, is_jax, is_keras, tensorflow
from uplift_nb._frameworks.subject import Arrays, Call, OneShot, Subject

if TYPE_CHECKING:
    from uplift_nb._frameworks.tensorflow.tfdata.tree import Node

_PASS_MODEL = "Pass `model`: a compiled Keras model, or a function that is called as `step(batch)`."
_RESTARTABLE = (
    "Pass `tf.data.Dataset.from_generator` of a function that opens its source anew each time "
    "it is called, or a `keras.utils.PyDataset`."
)
# The user's methods that Keras calls by itself.
_KERAS_METHODS = (
    *("train_step", "compute_loss", "compute_metrics", "metrics"),
    *("update_state", "result", "reset_state", "update_step"),
)
_INSTEAD_OF_STEP = {
    kinds.ONE_SHOT: "Pass a step that takes all its data from `batch`; `tf.data.Dataset.zip` joins "
    "datasets.",
    kinds.HIDDEN: "Pass a step that keeps its state in TensorFlow or Keras variables, or in plain "
    "Python values.",
}
_INSTEAD_OF_DATA = (
    "Pass a dataset whose functions open it for themselves, to read. For `tune`, `pure=` can vouch "
    "that a function keeps nothing in it."
)


@dataclass(frozen=True)
class RecordedStep:
    """Calls the recorded functions on the same parts of a batch."""

    calls: Sequence[Call]
    functions: Sequence[Any]

    def __call__(self, batch: Any) -> None:
        def part(path: tuple[Any, ...]) -> Any:
            return functools.reduce(operator.getitem, path, batch)

        for call, function in zip(self.calls, self.functions, strict=True):
            function(*map(part, call.paths), **{k: part(p) for k, p in call.keywords.items()})


@dataclass(frozen=True)
class Choice:
    model: Any  # a Keras model or a step
    data: Any  # a dataset, a `PyDataset` or `Arrays`
    tree: "Node | None"
    step_reach: Reach
    data_reach: Reach
    same_model: bool  # as in the recorded run
    same_data: bool
    obstacle: str | None = None  # why it has no model, and only the pipeline runs


def choose(
    model: Any,
    dataset: Any,
    subject: Subject | None,
    *,
    needs_model: bool = True,
    pure: Sequence[Any] = (),
) -> Choice:
    if why := _obstacle(subject if model is None else None):
        if needs_model:
            raise UpliftError(
                f'{why} `experiment("read-vs-decode")` measures the pipeline alone. For the other '
                "experiments, train without the strategy in a process of its own."
            )
        same_data = subject is not None and (dataset is None or dataset is subject.data)
        data, tree, found = checked_data(
            subject.data if subject and same_data else dataset, for_fit=True
        )
        return Choice(RecordedStep((), ()), data, tree, Reach(), found, False, same_data, why)
    if subject is None and (model is None or dataset is None):
        raise UpliftError(
            "There is no recorded run to take the model and the dataset from. Train first, or "
            "pass both: `model` is a compiled Keras model or a function `step(batch)`."
        )
    same_model = subject is not None and (model is None or _is_recorded(model, subject))
    same_data = subject is not None and (dataset is None or dataset is subject.data)
    if subject and model is None:
        model = _recorded_model(subject)
    if subject and dataset is None:
        dataset = subject.data
    step_reach = _checked_model(model)
    data, tree, data_reach = checked_data(dataset, for_fit=is_keras(model, "Model"), pure=pure)
    return Choice(model, data, tree, step_reach, data_reach, same_model, same_data)


def _obstacle(replayed: Subject | None) -> str | None:
    if not tensorflow():
        return None
    from uplift_nb._frameworks.tensorflow.distribute import strategies

    return strategies.obstacle(replayed.log if replayed else None)


def _is_recorded(model: Any, subject: Subject) -> bool:
    if subject.model:
        return subject.model() is model
    return len(subject.calls) == 1 and subject.calls[0].function() == model


def _recorded_model(subject: Subject) -> Any:
    if subject.model:
        if (model := subject.model()) is None:
            raise UpliftError(f"The model of the last run no longer exists. {_PASS_MODEL}")
        return model
    if subject.to_pass or not subject.updates:
        step = subject.to_pass or "lambda batch: train_step(*batch)"
        raise UpliftError(
            "The last run's step was not one function of the batch or its parts, so it cannot be "
            f"called again as it was. Pass it as the model, like this: model={step}"
        )
    functions = [call.function() for call in subject.calls]
    if None in functions:
        raise UpliftError(f"The step of the last run no longer exists. {_PASS_MODEL}")
    return RecordedStep(subject.calls, functions)


def _checked_model(model: Any) -> Reach:
    if is_keras(model, "Model"):
        found = _checked_keras_model(model)
    elif isinstance(model, RecordedStep):
        found = reach(model.functions, is_step=True)
    else:
        _require_step(model)
        found = reach([model], is_step=True)
    for name, what in found.obstacles:
        instead = _INSTEAD_OF_STEP.get(what, ONLY_TRAINS)
        raise UpliftError(f"The step uses `{name}`, {what}. That could not be put back. {instead}")
    return found


def _checked_keras_model(model: Any) -> Reach:
    if backend_of(model) not in ("tensorflow", "jax"):
        raise UpliftError("Experiments need Keras on its TensorFlow or its JAX backend.")
    if is_legacy(model) and is_jax():
        raise UpliftError(
            "The model is one of `tf_keras`, and Keras 3 is set to JAX in the same process. Start "
            "it with KERAS_BACKEND=tensorflow to run experiments on this model."
        )
    if not is_compiled(model) or getattr(model, "optimizer", None) is None:
        raise UpliftError(
            "The model is not compiled. Call `model.compile(...)` first, or pass the function "
            "that trains it as `model=lambda batch: train_step(*batch)`."
        )
    return reach([model, model.optimizer, model.loss, *model.metrics], _KERAS_METHODS)


def _require_step(step: Callable[..., Any]) -> None:
    if not callable(step) or inspect.isclass(step) or is_keras(step, "layers.Layer"):
        raise UpliftError(f"A {type(step).__name__} cannot be trained. {_PASS_MODEL}")
    try:
        inspect.signature(step).bind(None)
    except TypeError:
        name = getattr(step, "__name__", "step")
        raise UpliftError(
            f"The step is called as `step(batch)`, and `{name}` takes other arguments. Pass "
            f"model=lambda batch: {name}(*batch)"
        ) from None
    except ValueError:
        pass  # it does not say what it takes
    if not reach([step]).codes and not kinds.comes_from(step, "tensorflow"):
        raise UpliftError(
            "The step is not a Python function of yours, so its state cannot be found. Pass one "
            "that keeps its state in TensorFlow or Keras variables."
        )


def checked_data(
    data: Any, *, for_fit: bool, pure: Sequence[Any] = ()
) -> tuple[Any, "Node | None", Reach]:
    if data is None:
        raise UpliftError(
            "The last run did not take its batches from one tf.data dataset. Pass `dataset`; "
            "`tf.data.Dataset.zip` joins several."
        )
    if is_dataset(data):
        from uplift_nb._frameworks.tensorflow.tfdata.checking import require_rebuildable
        from uplift_nb._frameworks.tensorflow.tfdata.reading import read

        tree = read(data)
        found = reach(
            tree.all_functions(), is_pure=lambda f: is_among(f, list(pure)) or name_of(f) in pure
        )
        _refuse_obstacles(found)
        require_rebuildable(tree, found)
        return data, tree, found
    is_loader = is_keras(data, "utils.PyDataset")
    if isinstance(data, OneShot) or (hasattr(data, "__next__") and not is_loader):
        raise UpliftError(
            "The data is a generator or an iterator, and what an experiment read from it would be "
            f"missing from your training. {_RESTARTABLE}"
        )
    if for_fit and isinstance(data, tuple) and 0 < len(data) <= 3:
        data = Arrays((*data, None, None)[:3])
    if for_fit and isinstance(data, Arrays):
        return data, None, Reach()
    if for_fit and is_loader:
        found = reach([data])
        _refuse_obstacles(found)
        return data, None, found
    others = ", a `PyDataset` or a tuple `(x, y)`" if for_fit else ""
    raise UpliftError(
        f"A {type(data).__name__} cannot be used as the dataset. Pass a batched "
        f"`tf.data.Dataset`{others}; for a distributed one, that from which it was made."
    )


def _refuse_obstacles(found: Reach) -> None:
    for name, what in found.obstacles:
        instead = _RESTARTABLE if what == kinds.ONE_SHOT else _INSTEAD_OF_DATA
        raise UpliftError(
            f"The dataset uses `{name}`, {what}. That could not be put back. {instead}"
        )
