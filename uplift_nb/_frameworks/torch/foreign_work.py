"""Tells from a stack inside a step whether the work at hand is the model's.

It is not if it is another library's or plain Python, if it builds layers, or if it is on a line
that the loss does not need.
"""

import dis
import functools
import re
from types import CodeType, ModuleType

from uplift_nb._core.source import (
    AnyFrame,
    Frames,
    Stack,
    globals_on_line,
    is_user_file,
    module_of,
    package_of,
)
from uplift_nb._recorder.loop_flow import find_lines_ahead, find_side_lines, is_elementwise

# Packages whose code, in a step, is that of the model.
_OWN = (
    "torch",
    "einops",
    "triton",
    "timm",
    "keras",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "accelerate",
    "diffusers",
    "peft",
    "contextlib",
    "uplift_nb",
)
# In a `forward`, or on a line of the step that leaves no frame, only these are surely no model's.
_ON_HOST = {"scipy", "sklearn", "skimage", "pandas", "cv2", "PIL", "librosa", "networkx"}
_LOSS_METHODS = ("training_step", "compute_loss")
# A statement with such a name is a part of training, whatever uses its result.
_TRAINING_NAMES = re.compile(r"backward|grad|\.(step|parameters|unscale_)$")


class ForeignWork:
    def __init__(self, *, is_queued: bool) -> None:
        """`is_queued` says that the device works apart from the host."""
        self._is_queued = is_queued
        self.step_sites: dict[CodeType, int] = {}  # the user's lines around the backward pass
        self._computing: set[CodeType] = set()

    def add_step(self, stack: Stack) -> None:
        self.step_sites = {**dict(stack), **self.step_sites}

    def note_gil_holder(self, stack: Frames) -> None:
        """Call if it had to be made to let go. Each op of PyTorch's does that by itself."""
        if stack and is_user_file((code := stack[0].f_code).co_filename) and has_loop(code):
            self._computing |= {code} - self.step_sites.keys()

    def is_python(self, stack: Frames) -> bool:
        return bool(stack) and stack[0].f_code in self._computing

    def is_in_library(self, stack: Frames) -> bool:
        own, below = _split(stack)
        if own is None:
            return False
        code = own.f_code
        if below:
            packages = [str(below[-1].f_globals.get("__name__"))]
        else:
            values = map(own.f_globals.get, globals_on_line(code, own.f_lineno))
            packages = [
                value.__name__ if isinstance(value, ModuleType) else module_of(value)
                for value in values
                if isinstance(value, ModuleType | type(len))
            ]
        if not packages or any(package.startswith(_OWN) for package in packages):
            return False
        # A library that is called on the line of the backward pass is the trainer.
        is_trainer = self.step_sites.get(code) == own.f_lineno
        if is_trainer or (not below and self._is_step(code)) or _is_in_layer(stack):
            # With no frame to tell, NumPy may only give a constant: `q @ k / np.sqrt(width)`.
            on_host = _ON_HOST | {"numpy"} if below else _ON_HOST
            return not on_host.isdisjoint(package.partition(".")[0] for package in packages)
        return True

    @staticmethod
    def is_wasted(stack: Frames) -> bool:
        """It makes a layer's weights anew, or goes through a tensor's elements in Python."""
        own, below = _split(stack)
        if own is None or below:
            return any(frame.f_code.co_name == "reset_parameters" for frame in below)
        code = own.f_code
        return has_loop(code) and is_elementwise(code.co_filename, code, own.f_lineno)

    def is_aside(self, stack: Frames) -> bool:
        frame, (own, below) = self._find_step_frame(stack), _split(stack)
        if not (frame and own and frame.f_lineno in self.find_side_lines(stack)):
            return False
        packages = set(map(package_of, stack[: stack.index(frame)]))
        # Hooks may collect what a model computes, though nothing takes its result.
        if "uplift_nb" in packages or (_is_in_layer(stack) and "torchmetrics" not in packages):
            return False
        # One line that reads a result only waits for the forward pass.
        return not self._is_queued or bool(below) or (own is not frame and has_loop(own.f_code))

    def loads_ahead(self, stack: Frames) -> bool:
        """Some loops load the next batch between the forward and the backward pass."""
        frame = self._find_step_frame(stack)
        if not (frame and (line := self.step_sites.get(code := frame.f_code))):
            return False
        return frame.f_lineno in find_lines_ahead(code.co_filename, code, line)

    def find_side_lines(self, stack: Frames) -> frozenset[int]:
        if (frame := self._find_step_frame(stack)) is None:
            return frozenset()
        code = frame.f_code
        return find_side_lines(code.co_filename, code, self.step_sites.get(code), _TRAINING_NAMES)

    def _find_step_frame(self, stack: Frames) -> AnyFrame | None:
        own = (frame for frame in stack if is_user_file(frame.f_code.co_filename))
        return next((frame for frame in own if self._is_step(frame.f_code)), None)

    def _is_step(self, code: CodeType) -> bool:
        return code in self.step_sites or code.co_name in _LOSS_METHODS


def _split(stack: Frames) -> tuple[AnyFrame | None, Frames]:
    """The user's innermost frame, and those that it has called."""
    own = next((frame for frame in stack if is_user_file(frame.f_code.co_filename)), None)
    return own, stack[: stack.index(own)] if own else ()


def _is_in_layer(stack: Frames) -> bool:
    """In a module, or in either pass of the user's own autograd function."""
    codes = (frame.f_code for frame in stack)
    return any(
        code.co_name == "forward" or (code.co_name == "backward" and is_user_file(code.co_filename))
        for code in codes
    )


@functools.lru_cache(maxsize=256)
def has_loop(code: CodeType) -> bool:
    return any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code))
