"""Finds what a notebook has to offer the wizard. It keeps names, so that `del` still frees."""

import importlib
import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uplift_nb._api import process
from uplift_nb._core.edits import Fix
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import is_users_class, is_users_code
from uplift_nb._experiments.iterables import is_restartable
from uplift_nb._frameworks.borrowing import is_data, is_step
from uplift_nb._frameworks.keras_versions import is_compiled, is_model
from uplift_nb._frontends import example

LAST_MODEL, LAST_DATA = "The last run's model", "The last run's data"
EXAMPLE = "A slow example (built in)"

_TRAINING = '\nif __name__ == "__main__":'


@dataclass(frozen=True)
class Picked:
    """None stands for the last run's."""

    model: Any
    data: Any
    namespace: Mapping[str, Any]  # in which the fix is written


class Choices:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._example: Mapping[str, Any] = {}
        self.models: list[str] = []
        self.data: list[str] = []
        self.look()

    def look(self) -> None:
        """The likeliest comes first: the last run's, or else the one that was made last."""
        last_job = process.session.last_job
        names = {
            name: value
            for name, value in reversed(list(self._namespace.items()))
            if name[:1] != "_"
        }
        models = [n for n, v in names.items() if is_model(v) and is_compiled(v)]
        models += [n for n, v in names.items() if is_step(v)]
        data = [n for n, v in names.items() if is_data(v)]
        data += [f"{x}, {y}" for x in names if (y := _labels_of(x, names))]
        if any(map(is_step, names.values())):
            data += [n for n, v in names.items() if _gives_batches(v) and n not in data]
        data.sort(key=lambda name: bool(re.search("val|test", name)))
        self.models = [LAST_MODEL] * bool(last_job) + models
        self.data = [LAST_DATA] * bool(last_job) + data
        self.models = [*self.models, EXAMPLE] if self.data else [EXAMPLE, *self.models]

    def get(self, model: str, data: str | None) -> Picked:
        if model == EXAMPLE:
            with process.hooks():  # which note the lines that build its data
                names = self._example = vars(importlib.import_module(example.choose().name))
            return Picked(names.get("model") or names["train_step"], names["train_data"], names)
        if data is None:
            raise UpliftError("This notebook has no dataset, data loader or pair of arrays.")
        parts = [] if data == LAST_DATA else [self._named(name) for name in data.split(", ")]
        return Picked(
            None if model == LAST_MODEL else self._named(model),
            tuple(parts) if len(parts) > 1 else next(iter(parts), None),
            self._namespace,
        )

    def stamp(self, model: str, data: str | None) -> list[int]:
        """It differs once there has been another run, or one of these names is bound anew."""
        names = [model, *(data or "").split(", ")]
        return [id(process.session.last_job), *(id(self._namespace.get(name)) for name in names)]

    def fix_example(self, fixes: Iterable[Fix]) -> str:
        """The whole of its script with these fixes, to be pasted. Empty if they change nothing."""
        changes = [fix for fix in fixes if fix.sources or fix.code]
        if not changes:
            return ""
        changed = (source.after for fix in changes for source in fix.sources)
        text = next(changed, None) or Path(self._example["__file__"]).read_text(encoding="utf-8")
        return text.replace(_TRAINING, "".join(fix.code for fix in changes) + _TRAINING)

    def _named(self, name: str) -> Any:
        if name not in self._namespace:
            raise UpliftError(f"`{name}` no longer exists.")
        return self._namespace[name]


def _gives_batches(value: Any) -> bool:
    """Whether it looks like data for a step of the user's. Nothing is read from it to find out."""
    if type(value) is list:
        return len(value) > 1 and type(value[0]) in (tuple, dict)
    is_generator = inspect.isfunction(value) and inspect.isgeneratorfunction(value)
    is_generator = is_generator and is_users_code(value.__code__)
    is_iterable = hasattr(type(value), "__iter__") and is_users_class(type(value))
    return (is_generator or is_iterable) and is_restartable(value)


def _labels_of(name: str, names: Mapping[str, Any]) -> str | None:
    """Pairs `x_train` with `y_train`, and `train_images` with `train_labels`."""
    inputs = names[name]
    if not (isinstance(inputs, np.ndarray) and inputs.ndim > 1):
        return None
    for other in (
        re.sub(r"(?<![a-zA-Z])[xX](?![a-zA-Z])", "y", name),
        re.sub("images|pictures|features|inputs", "labels", name),
    ):
        labels = names.get(other) if other != name else None
        if isinstance(labels, np.ndarray) and labels.shape[:1] == inputs.shape[:1]:
            return other
    return None
