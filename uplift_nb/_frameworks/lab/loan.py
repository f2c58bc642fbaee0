"""Borrows the user's model and data, and returns them as they were."""

import gc
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments import interrupts
from uplift_nb._experiments.borrowing import randomness
from uplift_nb._experiments.borrowing.fence import Fence
from uplift_nb._experiments.borrowing.python_state import Arrays, PythonState, lend_counters
from uplift_nb._experiments.borrowing.reach import Reach, reach
from uplift_nb._experiments.purity.libraries import GENERATORS
from uplift_nb._recorder.patching import Patches


class FrameworkState(Protocol):
    def watch(self, patches: Patches, fence: Fence) -> None: ...
    def restore(self) -> None: ...


class Loan:
    """Enter it before anything of the user's runs. What could not be put back is refused."""

    def __init__(self, step: Reach, data: Reach, frameworks: Sequence[str]) -> None:
        self._reaches = step, data, reach(_keras_globals())
        self._frameworks = frameworks
        self._fence = Fence(step.codes)
        self._locked: list[str] = []
        self._undo = ExitStack()

    def __enter__(self) -> "Loan":
        with ExitStack() as self._undo:
            everything = gc.get_objects()
            states = self._framework_states(everything)
            # These come last, since an attribute may get an array back that a step has taken over.
            for state in states:
                self._undo.callback(state.restore)
            self._undo.callback(randomness.Generators(_all_of(everything, *GENERATORS)).restore)
            for found in self._reaches:
                self.include(found)
            self._undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable()  # a log file is the user's too
            patches = self._undo.enter_context(self._fence.installed())
            for state in states:
                state.watch(patches, self._fence)
            self._undo = self._undo.pop_all()
        return self

    def include(self, found: Reach) -> None:
        """For more of the user's code that is about to run."""
        arrays = Arrays(found)
        self._undo.callback(randomness.Generators(value for _, value in found).restore)
        self._undo.callback(PythonState(found).restore)
        self._undo.callback(arrays.restore)
        arrays.lock()
        lend_counters(found)
        self._locked += [f"`{name}`" for name, _ in arrays.locked]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with interrupts.shut_out():
            self._undo.close()
        if error is not None and not isinstance(error, Exception):
            return
        if self._fence.refusal:
            raise UpliftError(self._fence.refusal) from None
        if self._locked and "read-only" in f"{error} {error and error.__cause__}":
            raise UpliftError(
                f"Your code writes to {units.listed(dict.fromkeys(self._locked))}, which is too "
                "large to be saved or is mapped from a file. Pass a step and a dataset that only "
                "read it: shuffle an array of indices, and change a copy of each batch."
            ) from None

    def _framework_states(self, everything: list[Any]) -> list[FrameworkState]:
        states: list[FrameworkState] = []
        if "tensorflow" in self._frameworks:
            from uplift_nb._frameworks.tensorflow.state import TensorFlowState

            states.append(TensorFlowState(_all_of(everything, TensorFlowState.KIND)))
        if "jax" in self._frameworks:
            from uplift_nb._frameworks.keras.jax_state import JaxState

            states.append(JaxState(_all_of(everything, JaxState.KIND)))
        return states


def _keras_globals() -> list[Any]:
    """Keras makes its global seed generator on first use, and numbers the names of its layers."""
    module = sys.modules.get("keras.src.backend.common.global_state")
    return [vars(module.GLOBAL_STATE_TRACKER)] if module else []


def _all_of(everything: list[Any], *kinds: type) -> list[Any]:
    wanted = _subclasses(*kinds)
    return [value for value in everything if type(value) in wanted]


def _subclasses(*kinds: type) -> set[type]:
    return {*kinds, *(sub for kind in kinds for sub in _subclasses(*kind.__subclasses__()))}
