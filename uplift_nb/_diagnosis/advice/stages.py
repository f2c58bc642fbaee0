"""Changes to a pipeline's stages, spelt in the user's own names."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from uplift_nb._core.measurements import Run, Stage

# What holds a stage back.
Mechanism = Literal["gil", "python calls", "waiting", "storage", "calls", "cpu", "unknown"]
UNDER_GIL = ("gil", "python calls")
SPARE_THE_LINE = (
    "This line makes each batch while the model waits. Convert the data to arrays once, before the "
    "loop, and touch only a batch's own rows: `x[rows]`. Move other work into a loader that "
    "runs ahead."
)


@dataclass(frozen=True)
class SlowStage:
    run: Run
    index: int
    mechanism: Mechanism
    cpu_is_saturated: bool = False
    instead_of_threads: str = ""  # the fix where the host has no room for more threads
    at_epoch_starts: bool = False  # most of the wait is for each epoch's first batch

    @property
    def stage(self) -> Stage:
        return self.run.stages[self.index]

    @property
    def is_inline(self) -> bool:
        """Whether it is a line of the training loop itself."""
        return (
            self.stage.kind == "loader" and self.stage.source.function == self.run.source.function
        )

    @property
    def name(self) -> str:
        return f"`{self.stage.source.name or self.stage.label}`"


def spell_call(stage: Stage, *keywords: str, first: str = "", method: str = "") -> str | None:
    """The user's call with these keywords set, and perhaps another first argument or method."""
    if not stage.arguments:
        return None
    names = {word.partition("=")[0] for word in keywords}
    kept = [word for word in stage.arguments[1:] if word.partition("=")[0] not in names]
    return (
        f".{method or stage.method}({', '.join([first or stage.arguments[0], *kept, *keywords])})"
    )


def move_shuffle(run: Run, index: int, before: Stage) -> str | None:
    """Advises to move the shuffle at `index` up the pipeline, if that keeps the data."""
    passed = [*takewhile(lambda stage: stage is not before, run.upstream(index)), before]
    if any(stage.risks.shuffle_first for stage in passed):
        return None
    return f"Move `{run.stages[index].label}` before `{before.label}`."
