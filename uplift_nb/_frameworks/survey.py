"""Asks each installed framework what it would train on."""

import importlib.util

from uplift_nb._core.hardware import Placement
from uplift_nb._frameworks.registry import FRAMEWORKS


def frameworks() -> dict[str, Placement | str]:
    """By name. A string says why there is no answer."""
    found: dict[str, Placement | str] = {}
    for framework in FRAMEWORKS:
        try:
            if importlib.util.find_spec(framework.modules[0]) and (answer := framework.survey()):
                found[framework.name] = answer
        except Exception as error:  # whatever a broken installation raises
            found[framework.name] = f"it fails to start ({type(error).__name__}: {error})"
    return found
