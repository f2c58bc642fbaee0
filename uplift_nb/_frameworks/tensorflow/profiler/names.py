"""The marks that tie an op to its layer.

TensorFlow numbers the scopes that repeat, so `dense_1` in an op's name may be the layer `dense` or
the layer `dense_1`. A scope of our own around each layer leaves no doubt.
"""

import re
from typing import NamedTuple

from uplift_nb._core.capture import LOSS, METRICS, OPTIMIZER, OUTSIDE, Phase

STEP = "train"  # XProf takes an event of this name for a step
BACKWARD = "gradient_tape"

_MARK = re.compile(r"uplift\.(\d+|[a-z]+)(?:_\d+)?/")
_WORDS = {word.strip("()"): word for word in (LOSS, METRICS, OPTIMIZER)}
_GRADIENT = re.compile(r"(?:^|/)(?:gradient_tape|gradients)(?:_\d+)?/")
_LOOP = re.compile(r"(?:^|/)while(?:_\d+)?(?:_grad)?/")


class Origin(NamedTuple):
    owner: int | str
    phase: Phase
    loop: int | str | None = None


def mark(owner: int | str) -> str:
    return f"uplift.{str(owner).strip('()')}"


def is_marked(name: str) -> bool:
    return _MARK.search(name) is not None


def unmarked(name: str) -> str:
    return _MARK.sub("", name)


def origin(name: str) -> Origin:
    marks = list(_MARK.finditer(name))
    owners = [int(m[1]) if m[1].isdigit() else _WORDS.get(m[1], OUTSIDE) for m in marks]
    phase: Phase = "backward" if _GRADIENT.search(name) else "forward"
    loop: int | str | None = OUTSIDE if _LOOP.search(name) else None
    if marks and (inner := _LOOP.search(name, marks[0].end() - 1)):
        loop = owners[sum(m.start() < inner.start() for m in marks) - 1]
    owner = owners[-1] if owners else OUTSIDE
    return Origin(owner, "optimizer" if OPTIMIZER in owners else phase, loop)
