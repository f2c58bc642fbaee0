"""Keeps a log at a fixed size, by summarising its oldest rows."""

from uplift_nb._core.past import as_past
from uplift_nb._core.windows import cut_off
from uplift_nb._recorder.assemble import assemble
from uplift_nb._recorder.log import RunLog

HELD_STEPS, STEPS_AT_ONCE = 50_000, 10_000
# Slow steps and steps that compile leave more behind than their rows.
MOST_NUMBERS, MOST_COMPILES = 1_000_000, 4_000


def age(log: RunLog) -> None:
    held = log.batches - log.summarised_steps
    is_crowded = (
        len(log.host_samples) + len(log.host_times) > MOST_NUMBERS
        or len(log.compiles) > MOST_COMPILES
    )
    if held < HELD_STEPS + STEPS_AT_ONCE and not is_crowded:
        return
    stop = log.summarised_steps + (held // 2 if is_crowded else held - HELD_STEPS)
    row = log.row_of(stop)
    if row <= log.row_of(log.summarised_steps):
        return
    run = assemble(log, 0.0, until_row=row + 1)
    log.forget(row, as_past([cut_off(run, log.step_of(row))]))
