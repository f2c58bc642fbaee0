"""Borrows the user's model and data, and returns them as they were."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from uplift_nb._experiments import interrupts
from uplift_nb._tf.borrowing import randomness
from uplift_nb._tf.borrowing.python_state import PythonState
from uplift_nb._tf.borrowing.reach import Reach
from uplift_nb._tf.patching import Patches

_BUILT = "This was the step's first use, so it has now made its variables, at their first values."


class FrameworkState(Protocol):
    notes: list[str]  # on what stays changed

    @property
    def made(self) -> int:
        """How many variables are new."""

    def watch(self, patches: Patches) -> None: ...
    def restore(self) -> None: ...


class Loan:
    """Enter it before anything of the user's runs. `notes` then names what stays changed."""

    def __init__(
        self,
        step: Reach,
        data: Reach,
        frameworks: Sequence[str],
        *,
        is_users_step: bool,
        was_passed: bool,
    ) -> None:
        """`is_users_step` is false for `fit`, whose random ops are traced anew for us."""
        self.notes: list[str] = []
        self._is_users_step = is_users_step
        everything = gc.get_objects()

        def all_of(*kinds: type) -> list[Any]:
            wanted = _subclasses(*kinds)
            return [value for value in everything if type(value) in wanted]

        self._states: list[FrameworkState] = []
        if "tensorflow" in frameworks:
            from uplift_nb._tf.borrowing.tensorflow_state import TensorFlowState

            found = all_of(TensorFlowState.KIND)
            self._states.append(TensorFlowState(found, is_users_step=is_users_step))
        if "tf_keras" in frameworks:
            from uplift_nb._tf.borrowing.legacy_seeds import LegacySeeds

            self._states.append(LegacySeeds(all_of(LegacySeeds.KIND)))
        if "jax" in frameworks:
            from uplift_nb._tf.borrowing.jax_state import JaxState

            self._states.append(JaxState(all_of(JaxState.KIND)))
        self.step_state = PythonState(step, keeps_appended=was_passed)
        self._data_state = PythonState(data, keeps_appended=True)
        reached = [value for _, value in (*step, *data)]
        self.generators = randomness.Generators([*all_of(*randomness.KINDS), *reached])
        self.undo = ExitStack()  # for whatever else is changed

    def __enter__(self) -> "Loan":
        patches = self.undo.enter_context(Patches())
        for state in self._states:
            state.watch(patches)
        return self

    def __exit__(self, *_: object) -> None:
        with interrupts.shut_out(), ExitStack() as rest:
            rest.callback(self.generators.restore)
            rest.callback(self._restore_python)
            for state in self._states:
                rest.callback(state.restore)
            self.undo.close()

    def _restore_python(self) -> None:
        notes = [note for state in self._states for note in state.notes]
        notes += self._data_state.restore()
        has_built = any(state.made for state in self._states)
        if has_built:
            notes.append(_BUILT)
        # A step that builds itself on first use must go on knowing that it has.
        if not (has_built and self._is_users_step):
            notes += self.step_state.restore()
        self.notes = list(dict.fromkeys(notes))


def _subclasses(*kinds: type) -> set[type]:
    return {*kinds, *(sub for kind in kinds for sub in _subclasses(*kind.__subclasses__()))}
