"""Input wait for graphs that fetch their own batches, where Python sees no fetch.

The input probe knows the gap between the end of each fetch and the start of the next. What is left
of a cycle without its gaps was spent inside the fetch.
"""

import numpy as np

from uplift_nb._core.measurements import Floats
from uplift_nb._recorder.log import Rows

# What a fetch takes inside the graph when its batch is ready.
READY_FETCH_S = 5e-5


def wait_from_gaps(rows: Rows, gaps: Floats) -> Floats:
    """`gaps[i]` follows the i-th fetch of these rows, or is NaN. All NaN if none is of use."""
    call = rows.graph_end - rows.graph_start
    cycle = np.append(np.diff(rows.graph_start), np.nan)
    cycle[:-1][np.diff(rows.iterator) != 0] = np.nan
    first = (rows.first_fetch - rows.first_fetch[0]).astype(int)
    last = first + rows.batches.astype(int) - 1

    # Gaps between the fetches of one call; those that were missed count as the others' mean.
    known = np.append(0, np.cumsum(~np.isnan(gaps)))
    sums = np.append(0, np.nancumsum(gaps))
    seen = known[last] - known[first]
    inner = (sums[last] - sums[first]) / np.maximum(seen, 1) * (rows.batches - 1)
    inner[(seen == 0) & (rows.batches > 1)] = np.nan

    wait = cycle - inner - gaps[last] - READY_FETCH_S * rows.batches
    # With several batches a call, the graph fetches while it computes, so blocked time overstates
    # the stall. After the last fetch at least one batch is left to compute; that bounds the rest.
    one_batch_s = np.maximum(gaps[last] - (cycle - call), 0)
    wait = np.where(rows.batches > 1, np.minimum(wait, call - rows.batches * one_batch_s), wait)
    return _complete(np.minimum(wait, call), call)


def _complete(wait: Floats, call: Floats) -> Floats:
    covered = ~np.isnan(wait)
    covered[0] &= covered.sum() == 1  # the first call also optimises the graph before it fetches
    if not covered.any():
        return np.full(len(wait), np.nan)
    # The fetch starts a varying moment after the call. That error cancels between neighbours, but
    # would add up if the negative values were only cut off.
    positive = np.maximum(wait, 0)
    total = max(wait[covered].sum(), 0.0)
    if total < positive[covered].sum():
        positive *= total / positive[covered].sum()
    # A call without gaps waited for as long as it overran, unless the others hardly wait at all.
    share = total / call[covered].sum()
    overrun = call - np.median((call - positive)[covered])
    return np.where(covered, positive, np.clip(overrun, 0, call * min(1.0, 3 * share)))
