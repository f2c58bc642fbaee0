"""Judges short `fit` calls from one line together, as in `for epoch in ...: model.fit(data)`."""

from collections.abc import Callable, Sequence
from itertools import groupby

from uplift_nb._core.measurements import Run
from uplift_nb._core.windows import join_runs


def pooled(runs: Sequence[Run], is_short: Callable[[Run], bool]) -> list[Run]:
    def likeness(run: Run) -> object:
        if run.kind != "fit" or not is_short(run):
            return id(run)
        return run.worker, run.source, run.batches_per_call, [stage.label for stage in run.stages]

    return [join_runs(list(group)) for _, group in groupby(runs, likeness)]
