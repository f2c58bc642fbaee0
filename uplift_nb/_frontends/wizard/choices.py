"""Finds what a notebook has to offer the wizard. It keeps names, so that `del` still frees."""

import importlib.util
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from uplift_nb._api import process
from uplift_nb._core.errors import UpliftError
from uplift_nb._frameworks.keras_versions import is_compiled, is_loader, is_model
from uplift_nb._frameworks.tensorflow.code_facts import is_dataset

LAST_MODEL, LAST_DATA = "The last run's model", "The last run's data"
EXAMPLE = "A slow example (built in)"


@dataclass(frozen=True)
class Picked:
    """None stands for the last run's."""

    model: Any
    data: Any
    namespace: Mapping[str, Any]  # in which the fix is written


class Choices:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._example: dict[str, Any] = {}
        self._last_job: Any = None
        self.models: list[str] = []
        self.data: list[str] = []
        self.look()

    def look(self) -> None:
        """The likeliest comes first: the last run's, or else the one that was made last."""
        last_job = process.session.last_job
        self._last_job = last_job and weakref.ref(last_job)
        names = {
            name: value
            for name, value in reversed(list(self._namespace.items()))
            if name[:1] != "_"
        }
        models = [n for n, v in names.items() if is_model(v) and is_compiled(v)]
        data = [n for n, v in names.items() if is_dataset(v) or is_loader(v)]
        data += [f"{x}, {y}" for x in names if (y := _labels_of(x, names))]
        data.sort(key=lambda name: bool(re.search("val|test", name)))
        self.models = [LAST_MODEL] * bool(last_job) + models
        self.data = [LAST_DATA] * bool(last_job) + data
        self.models = [*self.models, EXAMPLE] if self.data else [EXAMPLE, *self.models]

    def get(self, model: str, data: str | None) -> Picked:
        if model == EXAMPLE:
            self._example = self._example or _example()
            return Picked(self._example["model"], self._example["train_ds"], self._example)
        if data is None:
            raise UpliftError(
                "This notebook has no tf.data dataset, `PyDataset` or pair of arrays."
            )
        if model == LAST_MODEL or data == LAST_DATA:
            last_job = process.session.last_job
            if not (last_job and self._last_job and last_job is self._last_job()):
                raise UpliftError("Another run has been made since. Go back, and choose again.")
        parts = [] if data == LAST_DATA else [self._named(name) for name in data.split(", ")]
        return Picked(
            None if model == LAST_MODEL else self._named(model),
            tuple(parts) if len(parts) > 1 else next(iter(parts), None),
            self._namespace,
        )

    def _named(self, name: str) -> Any:
        if name not in self._namespace:
            raise UpliftError(f"`{name}` no longer exists. Go back, and choose again.")
        return self._namespace[name]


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


def _example() -> dict[str, Any]:
    if not any(map(importlib.util.find_spec, ("tensorflow", "jax"))):
        raise UpliftError("The example needs TensorFlow. Install it with: pip install tensorflow")
    from uplift_nb._frontends import example

    return example.build()
