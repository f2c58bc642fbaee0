"""Decides what an experiment trains, and on what. It refuses before anything has run."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import is_users_code
from uplift_nb._experiments import iterables
from uplift_nb._experiments.borrowing import kinds
from uplift_nb._experiments.borrowing.reachable import Reachable, find_reachable
from uplift_nb._experiments.borrowing.side_effects import ONLY_TRAINS
from uplift_nb._experiments.job import Job, JobData, JobModel
from uplift_nb._experiments.purity.outside import is_among, name_of
from uplift_nb._experiments.trainer import Backend, RecordedStep, StepTrainer, functions_of
from uplift_nb._frameworks.base import PASS_STEP, Framework
from uplift_nb._frameworks.data_loaders import is_data_loader
from uplift_nb._frameworks.keras_versions import is_loader
from uplift_nb._frameworks.recorded_job import OneShot, RecordedJob, has_arrays
from uplift_nb._frameworks.registry import FRAMEWORKS
from uplift_nb._frameworks.tensorflow.code_facts import is_dataset

T = TypeVar("T")

_PASS_MODEL = "Pass `model`: a compiled Keras model, or a function that is called as `step(batch)`."
_RESTARTABLE = (
    "Pass data that opens its source anew each time it is read: a generator function, a list, a "
    "DataLoader or a tf.data dataset; for a Keras model, also a `keras.utils.PyDataset`."
)
_FOR_STEPS = ", a DataLoader, a list of batches or a generator function"
_INSTEAD_OF_STEP = {
    kinds.ONE_SHOT: "Pass a step that takes all its data from `batch`; `tf.data.Dataset.zip` joins "
    "datasets.",
    kinds.HIDDEN: "Pass a step that keeps its state in the variables or arrays of its framework, "
    "or in plain Python values.",
}
_INSTEAD_OF_DATA = (
    "Pass a dataset whose functions open it for themselves, to read. For `tune`, `pure=` can vouch "
    "that a function keeps nothing in it."
)


def choose_job(
    model: Any,
    dataset: Any,
    last_job: RecordedJob | None,
    *,
    needs_model: bool = True,
    pure: Sequence[Any] = (),
) -> Job:
    """None for `model` or `dataset` stands for that of the recorded run."""
    replayed = last_job if model is None else None
    obstacle = _ask(lambda each: each.obstacle_to_training(replayed))
    if obstacle and needs_model:
        raise UpliftError(
            f'{obstacle} For tf.data, `experiment("read-vs-decode")` measures the pipeline alone. '
            "For the other experiments, train in a single process of its own."
        )
    if not obstacle and last_job is None and (model is None or dataset is None):
        raise UpliftError(
            "There is no recorded run to take the model and the dataset from. Train first, or "
            "pass both: `model` is a compiled Keras model or a function `step(batch)`."
        )
    is_same = last_job and (
        dataset is None or dataset is _recorded_data(last_job) or has_arrays(last_job, dataset)
    )
    recorded = last_job if is_same else None
    same_model = False
    if obstacle:
        model = RecordedStep()
    elif last_job:
        same_model = model is None or _is_recorded(model, last_job)
        model = _recorded_model(last_job) if model is None else model
    data = _recorded_data(recorded) if recorded else dataset
    borrowed = _borrow_model(model, data, recorded)
    borrow_data = functools.partial(_borrow_data, for_fit=bool(obstacle) or borrowed.kind == "fit")
    return Job(
        model=borrowed,
        data=borrow_data(data, recorded, pure),
        same_model=same_model,
        same_data=recorded is not None,
        obstacle=obstacle,
        borrow_data=borrow_data,
        state_savers=[each.save_state for each in _imported()],
        input_closers=[each.closing_input for each in _imported()],
    )


def is_data(value: Any) -> bool:
    """Whether it is plainly a dataset. Any list or generator function may be one as well."""
    return is_dataset(value) or is_loader(value) or is_data_loader(value)


def is_step(value: Any) -> bool:
    """Whether it is plainly a step: a function of the user's whose one argument is a batch."""
    code = getattr(value, "__code__", None) if inspect.isfunction(value) else None
    if not (code and is_users_code(code) and code.co_argcount == 1):
        return False
    return "batch" in code.co_varnames[0] and "collate" not in code.co_name


def find_arguments(last_job: RecordedJob, *, looks_inside: bool) -> list[str]:
    """Those that the user has to pass to run an experiment on this job, such as "model=step".

    `looks_inside` also checks that all which the step and the data use could be put back.
    """
    arguments, for_fit, data = [], last_job.model is not None, _recorded_data(last_job)
    try:
        model = _recorded_model(last_job)
        if looks_inside:
            for_fit = _borrow_model(model, data, last_job).kind == "fit"
    except UpliftError:
        arguments.append(f"model={last_job.to_pass or ('model' if last_job.model else 'step')}")
    try:
        if looks_inside or data is None or isinstance(data, OneShot):
            _borrow_data(data, last_job, for_fit=for_fit)
    except UpliftError:
        arguments.append("dataset=dataset")
    return arguments


def find_own_profiler(model: Any, recorded_on: str | None) -> Framework | None:
    """The framework of a step that `profile` cannot look into. None stands for the recorded one."""
    name = recorded_on
    if model is not None:
        reachable = find_reachable([model], is_step=True)
        name = (_ask(lambda each: each.backend_for(reachable)) or Backend()).name
    return next((each for each in FRAMEWORKS if each.name == name and each.own_profiler), None)


def _imported() -> list[Framework]:
    return [each for each in FRAMEWORKS if any(map(sys.modules.get, each.modules))]


def _ask(question: Callable[[Framework], T | None]) -> T | None:
    """The first answer. A framework is asked before the one that it is built on."""
    answers: Iterable[T | None] = map(question, reversed(_imported()))
    return next(filter(None, answers), None)


def _is_recorded(model: Any, last_job: RecordedJob) -> bool:
    if last_job.model:
        return last_job.model() is model
    if last_job.loop:
        return bool(last_job.loop.is_step(model))
    return len(last_job.calls) == 1 and last_job.calls[0].function() == model


def _recorded_data(last_job: RecordedJob) -> Any:
    try:
        return last_job.kept_data() if last_job.kept_data else last_job.data
    except ReferenceError:
        return None


def _recorded_model(last_job: RecordedJob) -> Any:
    if last_job.model:
        if (model := last_job.model()) is None:
            raise UpliftError(f"The model of the last run no longer exists. {_PASS_MODEL}")
        return model
    if last_job.noted_updates:
        if step := last_job.loop and last_job.loop.make_step():
            return step
        raise UpliftError(f"The last run's loop cannot be run again by itself. {PASS_STEP}")
    if last_job.to_pass or not last_job.updates:
        step = last_job.to_pass or "lambda batch: train_step(*batch)"
        raise UpliftError(
            "The last run's step was not one function of the batch or its parts, so it cannot be "
            f"called again as it was. Pass it as the model, like this: model={step}"
        )
    functions = [call.function() for call in last_job.calls]
    if None in functions:
        raise UpliftError(f"The step of the last run no longer exists. {_PASS_MODEL}")
    return RecordedStep(functions, [(call.paths, call.keywords) for call in last_job.calls])


def _borrow_model(model: Any, data: Any, recorded: RecordedJob | None) -> JobModel:
    found = _ask(lambda each: each.borrow_model(model, data, recorded)) or _borrow_step(model)
    for name, what in found.reachable.obstacles:
        instead = _INSTEAD_OF_STEP.get(what, ONLY_TRAINS)
        raise UpliftError(f"The step uses `{name}`, {what}. That could not be put back. {instead}")
    return found


def _borrow_step(step: Any) -> JobModel:
    reachable = find_reachable(functions_of(step), is_step=True)
    if not isinstance(step, RecordedStep):
        _require_step(step, reachable)
    backend = _ask(lambda each: each.backend_for(reachable)) or Backend()
    return JobModel("step", step, reachable, backend, lambda run: StepTrainer(step=step))


def _require_step(step: Any, reachable: Reachable) -> None:
    if not callable(step) or inspect.isclass(step):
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
    if not reachable.codes and not kinds.framework_of(step):
        raise UpliftError(
            "The step is not a Python function of yours, so its state cannot be found. Pass one "
            "that you have written, which may call it."
        )


def _borrow_data(
    data: Any, recorded: RecordedJob | None = None, pure: Sequence[Any] = (), *, for_fit: bool
) -> JobData:
    if data is None:
        raise UpliftError(
            "The last run did not take its batches from one dataset that can be read again. Pass "
            "`dataset`: a tf.data dataset, a DataLoader, a list of batches or a generator function."
        )

    def is_pure(function: Any) -> bool:
        return is_among(function, list(pure)) or name_of(function) in pure

    found = _ask(lambda each: each.borrow_data(data, recorded, for_fit=for_fit, is_pure=is_pure))
    if not (found or for_fit) and iterables.is_restartable(data):
        found = iterables.borrow_iterable(data, is_pure)
    if found:
        for name, what in found.reachable.obstacles:
            instead = _RESTARTABLE if what == kinds.ONE_SHOT else _INSTEAD_OF_DATA
            raise UpliftError(
                f"The dataset uses `{name}`, {what}. That could not be put back. {instead}"
            )
        return found
    if isinstance(data, OneShot) or hasattr(data, "__next__"):
        raise UpliftError(
            "The data is a generator or an iterator, and what an experiment read from it would be "
            f"missing from your training. {_RESTARTABLE}"
        )
    others = ", a `PyDataset` or a tuple `(x, y)`" if for_fit else _FOR_STEPS
    raise UpliftError(
        f"A {type(data).__name__} cannot be used as the dataset. Pass a batched "
        f"`tf.data.Dataset`{others}; for a distributed one, that from which it was made."
    )
