"""A finding as the user gets it."""

from dataclasses import replace
from math import inf

from uplift_nb._core import findings, source, units
from uplift_nb._diagnosis.account import LARGE_GAIN, gain_range
from uplift_nb._diagnosis.kinds import CAUSES, KINDS
from uplift_nb._views import html, text
from uplift_nb._views.view import Card

# What the user has to supply for an experiment, by the argument that stands for it.
_ARGUMENTS = {
    "model=step": "`step(batch)` trains on one batch",
    "dataset=": "`dataset` can be read again from its start, as a DataLoader or a list can",
}


class Finding(findings.Finding):
    """One thing that slows a run or endangers it. A field that does not apply is None."""

    def __repr__(self) -> str:
        return text.card(card_of(self))

    def _repr_html_(self) -> str:
        return html.finding(card_of(self))


def title_of(finding: findings.Finding) -> str:
    return (KINDS[finding.id].title if finding.id in KINDS else None) or CAUSES[finding.cause]


def headline_of(finding: findings.Finding) -> Card:
    title = title_of(finding)
    if finding.outcome == "refuted":
        title = f"Ruled out. {title}"
    elif finding.estimated_speedup and finding.estimated_speedup >= 1.05:
        title += f": {_gain(finding, finding.estimated_speedup)}"
    return Card(title, finding.summary, badge="" if finding.severity == "problem" else "advice")


def card_of(finding: findings.Finding) -> Card:
    proof = finding._proof
    return replace(
        headline_of(finding),
        fix="" if finding.outcome == "refuted" else finding.fix,
        evidence=finding.evidence,
        proof=proof,
        action=_how_to_test(finding.experiment) if finding.experiment and not proof else "",
    )


def _how_to_test(experiment: str) -> str:
    """Nothing, if it cannot be run on this job."""
    arguments = findings.arguments_for(experiment)
    if arguments is None:
        return ""
    if source.cell_number and not arguments:
        return f"Test this with `%uplift experiment {experiment}`."
    call = ", ".join(filter(None, [f'"{experiment}"', arguments]))
    meanings = " and ".join(words for sign, words in _ARGUMENTS.items() if sign in arguments)
    return f"Test this with `uplift_nb.experiment({call})`{meanings and f', where {meanings}'}."


def _gain(finding: findings.Finding, speedup: float) -> str:
    low, high = gain_range(finding, speedup) or (speedup, speedup)
    # The seconds are those of the least factor that is shown.
    saving_s = (finding.estimated_saving_s or 0) * (1 - 1 / low) / (1 - 1 / speedup)
    once_fixed = "faster once fixed" + f" (saves {units.duration(saving_s)})" * (saving_s > 0)
    if low == high:
        return f"{finding._bound} {units.factor(speedup)} {once_fixed}"
    if high < inf:
        return f"from {units.factor(low)} to {units.factor(high)} {once_fixed}"
    likely = f", perhaps {units.factor(speedup)}" if speedup >= LARGE_GAIN else ""
    return f"at least {units.factor(low)} {once_fixed}{likely}"
