"""Tells you why a training run leaves the GPU idle.

In a notebook, run `%load_ext uplift_nb` and train as usual. In a script:

    with uplift_nb.record():
        model.fit(dataset)
    print(uplift_nb.diagnose())
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from uplift_nb._api.public import (
        Recorder,
        compare,
        current,
        diagnose,
        experiment,
        load,
        profile,
        record,
        step,
        tune,
    )
    from uplift_nb._api.recording import Recording
    from uplift_nb._core.errors import UpliftError
    from uplift_nb._core.targets import Targets
    from uplift_nb._frontends.wizard import wizard
    from uplift_nb._views.comparison import Comparison, Tuning
    from uplift_nb._views.finding import Finding
    from uplift_nb._views.report import Report

__all__ = [
    "Comparison",
    "Finding",
    "Recorder",
    "Recording",
    "Report",
    "Targets",
    "Tuning",
    "UpliftError",
    "compare",
    "current",
    "diagnose",
    "experiment",
    "load",
    "profile",
    "record",
    "step",
    "tune",
    "wizard",
]
_PUBLIC = "uplift_nb._api.public"
_HOMES = {"Finding": "uplift_nb._views.finding", "wizard": "uplift_nb._frontends.wizard"}


def __getattr__(name: str) -> object:
    """The public names load on first use, since they bring NumPy in, and `run` must not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES.get(name, _PUBLIC)), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "load_ipython_extension", "unload_ipython_extension"]


def load_ipython_extension(shell: object) -> None:
    """Called by `%load_ext uplift_nb`."""
    from uplift_nb._frontends.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Called by `%unload_ext uplift_nb`."""
    from uplift_nb._frontends.notebook import extension

    extension.unload(shell)
