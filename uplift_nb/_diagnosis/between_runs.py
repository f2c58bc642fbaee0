"""Cause `host`, outside the steps: the set-up of many short calls, and the code between them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.findings import Finding
from uplift_nb._core.observations import merge_profiles
from uplift_nb._diagnosis.account import Account
from uplift_nb._diagnosis.evidence import Evidence, at, is_one_off
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.lines import hottest, point_at_line, single_predictions, split_building

PROBLEM_SHARE, ADVICE_SHARE = 0.2, 0.1


def findings(account: Account) -> Iterator[Finding]:
    if not account.repeated:
        return
    runs, entries = zip(*account.repeated, strict=True)
    advice, calls = Evidence(runs[-1]).advice, sum(run.pooled for run in runs)
    # The gap before a loop's first run is no part of the loop.
    profile = merge_profiles(run.profile_before for run in runs[len(runs) > 1 :])
    gaps = np.array([runs[0].between_s, *(entry.between_runs_s for entry in entries[1:])])
    gaps_s = float(gaps.sum() - gaps.max() * (len(runs) > 1 and is_one_off(gaps)))

    predictions = single_predictions(profile)
    predicting_s = min(sum(each.seconds for each in predictions), gaps_s)
    has_one_step = all(run.step_count <= run.pooled * run.batches_per_call for run in runs)
    each_s = [
        (entry.setup_s + has_one_step * (entry.host_s + entry.input_wait_s)) / run.pooled
        for run, entry in account.repeated
    ]
    # A pause to close the iterator strikes some calls at random, and is no part of their set-up.
    fitting_s = calls * float(np.quantile(each_s, 0.5, method="lower"))
    if (share := account.share(predicting_s + fitting_s)) >= ADVICE_SHARE:
        parts = []
        if predicting_s >= 0.2 * fitting_s and predictions:
            count = units.count(sum(each.count for each in predictions), "call")
            words = f"{count} of `predict` on a single batch, at {predictions[0].source}"
            parts.append((predicting_s, words, advice.predict_together, predictions[0].source))
        if fitting_s >= 0.2 * predicting_s:
            words = f"{units.count(calls, 'call')} of `fit`, at {runs[-1].source}"
            fix = f"For one batch, {advice.train_one_batch}." if has_one_step else advice.fit_once
            parts.append((fitting_s, words, fix, runs[-1].source))
        parts.sort(key=lambda part: -part[0])
        yield make_finding(
            "call-setup",
            severity="problem" if share >= PROBLEM_SHARE else "advice",
            summary=f"{units.percent(share)} of the time goes to setting up "
            f"{', and '.join(part[1] for part in parts)}.",
            fix=" ".join(part[2] for part in parts),
            evidence=tuple(f"{units.duration(part[0])} for {part[1]}." for part in parts),
            estimated_saving_s=predicting_s + fitting_s,
            **at(parts[0][3]),
        )

    if account.rebuilt:  # building its models is part of that finding
        building, profile = split_building(profile, advice)
        gaps_s *= 1 - building
    if (share := account.share(gaps_s - predicting_s)) >= ADVICE_SHARE:
        lines = {each.source for each in predictions}
        others = tuple(line for line in profile.lines if line.source not in lines)
        profile = replace(profile, lines=others)
        found = hottest(profile)
        where = f", most of it at {found[0].source}" if found else ""
        finding = make_finding(
            "between-runs",
            severity="problem" if share >= PROBLEM_SHARE else "advice",
            summary=f"Nothing trains for {units.percent(share)} of the time, which passes between "
            f"{units.count(calls, 'run')} of training{where}.",
            fix="Do that work once before the loop, less often, or on another thread.",
            estimated_saving_s=gaps_s - predicting_s,
            **at(runs[-1].source),
        )
        yield point_at_line(finding, profile, None, advice)
