"""The ledger of a recording, as a report shows it."""

from collections.abc import Sequence

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.ledger import Ledger
from uplift_nb._core.measurements import Run
from uplift_nb._views import view
from uplift_nb._views.view import Bar, Table

MOST_TRIALS = 12


def to_dict(ledger: Ledger, runs: Sequence[Run]) -> dict[str, float | None]:
    """A part that was not measured is None."""
    is_split = not ledger.unsplit_s
    is_unseen = all(np.isnan(run.steps.input_wait_s).all() for run in runs)
    has_wait = is_split and (ledger.input_wait_s > 0 or not is_unseen)
    return {
        "total_s": ledger.total_s,
        "startup_s": ledger.startup_s,
        "compute_s": ledger.compute_s if is_split else None,
        "input_wait_s": ledger.input_wait_s if has_wait else None,
        "host_s": ledger.host_s + ledger.setup_s if is_split else None,
        "recompile_s": ledger.recompile_s,
        "validation_s": ledger.validation_s,
        "between_runs_s": ledger.between_runs_s,
    }


def bars(ledger: Ledger) -> tuple[Bar, ...]:
    host_s = ledger.host_s + ledger.setup_s
    parts = (
        Bar("Start-up", ledger.startup_s, view.GREY, "The first compilation and the first batch"),
        Bar("Compute", ledger.compute_s, view.BLUE, "The model is running"),
        Bar("Steps", ledger.unsplit_s, view.BLUE, "Steps whose parts could not be measured"),
        Bar("Input wait", ledger.input_wait_s, view.ORANGE, "The model waits for its next batch"),
        Bar("Host code", host_s, view.PINK, "Python around the model: callbacks, logging, saving"),
        Bar("Recompiling", ledger.recompile_s, view.VERMILLION, "Compiling after the first time"),
        Bar("Validation", ledger.validation_s, view.SKY, "Evaluating on held-out data"),
        Bar("Between runs", ledger.between_runs_s, view.GREEN, "Between training calls or loops"),
    )
    return tuple(part for part in parts if part.value > 0)


def trials(runs: Sequence[Run], entries: Sequence[Ledger]) -> Table:
    """The first and the last of a search's runs."""
    rows = [
        (
            f"{number:,}",
            f"{run.step_count:,}",
            units.duration(entry.between_runs_s) if number > 1 else "",
            units.duration(entry.startup_s + entry.recompile_s),
            units.duration(entry.running_s - entry.recompile_s - entry.between_runs_s),
        )
        for number, (run, entry) in enumerate(zip(runs, entries, strict=True), 1)
    ]
    if len(rows) > MOST_TRIALS:
        rows[MOST_TRIALS - 2 : -1] = [("…", "", "", "", "")]
    return Table(("Trial", "Steps", "Before it", "Compiling", "Training"), tuple(rows))
