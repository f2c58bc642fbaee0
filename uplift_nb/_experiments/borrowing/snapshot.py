"""Borrows the user's model and data, and returns them as they were."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.heap import Heap
from uplift_nb._experiments import facts, interrupts
from uplift_nb._experiments.borrowing import randomness
from uplift_nb._experiments.borrowing.python_state import Arrays, PythonState, lend_counters
from uplift_nb._experiments.borrowing.reachable import Reachable, find_reachable
from uplift_nb._experiments.borrowing.side_effects import SideEffectGuard
from uplift_nb._experiments.purity.libraries import GENERATORS
from uplift_nb._recorder.patching import Patches


class FrameworkState:
    def include(self, found: Reachable) -> None:
        """Saves its own arrays among these objects, unless it has saved all of the process."""

    def watch(self, patches: Patches, guard: SideEffectGuard) -> None:
        """Is called once all is saved, before anything runs."""

    def restore(self) -> None:
        raise NotImplementedError


# Gives None if its framework has nothing to save.
StateSaver = Callable[[Heap], FrameworkState | None]


class StateSnapshot:
    """Enter it before anything of the user's runs. What could not be put back is refused."""

    def __init__(self, step: Reachable, data: Reachable, savers: Sequence[StateSaver]) -> None:
        self._reachable = step, data
        self._states: list[FrameworkState] = []
        self._savers = savers
        self._guard = SideEffectGuard(step.codes)
        self._locked: list[str] = []
        self._undo = ExitStack()

    def __enter__(self) -> "StateSnapshot":
        with ExitStack() as self._undo:
            gc.unfreeze()
            with Heap() as heap:
                states = self._states = [state for save in self._savers if (state := save(heap))]
                generators = heap.instances_of(*GENERATORS)
                shared = [v for each in facts.FRAMEWORKS for v in each.global_objects(heap)]
            # These come last, since an attribute may get an array back that a step has taken over.
            for state in states:
                self._undo.callback(state.restore)
            self._undo.callback(randomness.Generators(generators).restore)
            for found in (*self._reachable, find_reachable(shared)):
                self.include(found)
            self._undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable()  # a log file is the user's too
            patches = self._undo.enter_context(self._guard.installed())
            for state in states:
                state.watch(patches, self._guard)
            self._undo = self._undo.pop_all()
        return self

    def include(self, found: Reachable) -> None:
        """For more of the user's code that is about to run."""
        for state in self._states:
            state.include(found)
        arrays = Arrays(found)
        self._undo.callback(randomness.Generators(value for _, value in found).restore)
        self._undo.callback(PythonState(found).restore)
        self._undo.callback(arrays.restore)
        arrays.lock()
        lend_counters(found)
        self._locked += [f"`{name}`" for name, _ in arrays.locked]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with interrupts.blocked():
            self._undo.close()
        if error is not None and not isinstance(error, Exception):
            return
        if self._guard.refusal:
            raise UpliftError(self._guard.refusal) from None
        if self._locked and "read-only" in f"{error} {error and error.__cause__}":
            raise UpliftError(
                f"Your code writes to {units.listed(dict.fromkeys(self._locked))}, which is too "
                "large to be saved or is mapped from a file. Pass a step and a dataset that only "
                "read it: shuffle an array of indices, and change a copy of each batch."
            ) from None
