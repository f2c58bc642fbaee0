"""Finds the best of several candidates quickly. Its winner still has to be proved."""

from collections.abc import Sequence

import numpy as np

from uplift_nb._experiments.arms import Arm, Budget, Context
from uplift_nb._experiments.rounds import Rounds

# After each round, those that trail the leader by more than this are dropped.
MARGINS = (0.4, 0.2, 0.12, 0.08, 0.06)
# A later candidate, which changes more, has to lead by this much.
WORTH_A_CHANGE = 0.03


def best_of(
    arms: Sequence[Arm], context: Context, seconds: float, lead: float = WORTH_A_CHANGE
) -> Arm:
    """The arms come in order of preference. The first is known to work."""
    share = Budget(seconds, context.budget.clock)
    rounds = Rounds(arms, context)
    active = rounds.prepare() or [arms[0]]
    scores = dict.fromkeys(active, 0.0)
    for margin in MARGINS:
        if len(active) < 2 or (rounds.count and not rounds.fits(active, share.left_s)):
            break
        rounds.round(active)
        rates = {arm: list(rounds.log_rates(arm).values()) for arm in active if arm.failure is None}
        scores = {arm: float(np.mean(values)) for arm, values in rates.items() if values}
        active = [arm for arm in scores if scores[arm] >= max(scores.values()) - margin]
    leading = max(scores.values(), default=0.0)
    return next((arm for arm in active if scores[arm] >= leading - lead), arms[0])
