"""Finds work that is not PyTorch's between a model's call and its backward pass.

That stretch counts as compute. A metric from scikit-learn, say, would otherwise hide in it. The
same samples give a line to a loop over the examples, which the autograd graph has shown.
"""

import dis
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CodeType, FrameType, ModuleType

from uplift_nb._core.observations import StepPart
from uplift_nb._core.source import Source, globals_on_line, is_user_file, module_of, source_of
from uplift_nb._recorder.input_lines import named_frames

# One or two stack samples can land anywhere.
FEWEST_SAMPLES = 4
MOST_LINES = 256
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
_STEP_METHODS = ("forward", "training_step", "compute_loss")


class StepSamples:
    def __init__(self, is_in_step: Callable[[], bool]) -> None:
        self._is_in_step = is_in_step
        self.step_codes: set[CodeType] = set()  # the user's functions around the backward pass
        self.loop_ops = 0  # for each example
        self._loops = Counter[Source]()
        self._counts = Counter[Source]()
        self._seconds: dict[Source, float] = {}

    @property
    def has_found(self) -> bool:
        return bool(self._counts or (self.loop_ops and self._loops.total() < 2 * FEWEST_SAMPLES))

    def take(self, stack: list[FrameType], weight_s: float) -> bool:
        if not self._is_in_step():
            return False
        if self.loop_ops and (loop := self._find_loop(stack)):
            self._loops[loop] += 1
        line = self._find_foreign_work(stack)
        if line and (line in self._counts or len(self._counts) < MOST_LINES):
            self._seconds[line] = self._seconds.get(line, 0.0) + weight_s
            self._counts[line] += 1
        return True

    def _find_loop(self, stack: list[FrameType]) -> Source | None:
        for depth, frame in enumerate(stack):
            code = frame.f_code
            if is_user_file(code.co_filename) and code not in self.step_codes and _has_loop(code):
                named = named_frames(stack[depth:], self.step_codes)
                return source_of(named[0].f_code, frame.f_lineno) if named else None
        return None

    def _find_foreign_work(self, stack: list[FrameType]) -> Source | None:
        own = next((f for f in stack if is_user_file(f.f_code.co_filename)), None)
        if own is None:
            return None
        code, below = own.f_code, stack[: stack.index(own)]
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
            return None
        is_step = not below and (code in self.step_codes or code.co_name in _STEP_METHODS)
        if is_step or any(frame.f_code.co_name == "forward" for frame in stack):
            # With no frame to tell, NumPy may only give a constant: `q @ k / np.sqrt(width)`.
            on_host = _ON_HOST | {"numpy"} if below else _ON_HOST
            if on_host.isdisjoint(package.partition(".")[0] for package in packages):
                return None
        named = named_frames(stack, self.step_codes)
        return source_of(named[0].f_code, named[0].f_lineno) if named else None

    def parts(self, steps: int) -> Iterator[StepPart]:
        """That loop, and one for each function, at its busiest line."""
        if self.loop_ops:
            [(loop, _)] = self._loops.copy().most_common(1) or [(Source(), 0)]
            yield StepPart("example loop", loop, self.loop_ops, is_eager=True)
        lines: dict[Source, list[Source]] = {}
        for line, _ in self._counts.copy().most_common():
            lines.setdefault(replace(line, line=None), []).append(line)
        for group in lines.values():
            if steps and sum(self._counts[line] for line in group) >= FEWEST_SAMPLES:
                each_s = sum(self._seconds[line] for line in group) / steps
                yield StepPart("python", group[0], wall_s=each_s, cpu_s=each_s)


@functools.lru_cache(maxsize=MOST_LINES)
def _has_loop(code: CodeType) -> bool:
    return any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code))
