"""A finding as the user gets it."""

from uplift_nb._core import findings, source, units
from uplift_nb._diagnosis.account import gain_range
from uplift_nb._diagnosis.kinds import CAUSES, KINDS
from uplift_nb._views import html, text
from uplift_nb._views.view import Card


class Finding(findings.Finding):
    """One thing that slows a run or endangers it. A field that does not apply is None."""

    def __repr__(self) -> str:
        return text.card(card_of(self))

    def _repr_html_(self) -> str:
        return html.finding(card_of(self))


def title_of(finding: findings.Finding) -> str:
    return (KINDS[finding.id].title if finding.id in KINDS else None) or CAUSES[finding.cause]


def card_of(finding: findings.Finding) -> Card:
    title, proof = title_of(finding), finding._proof
    if finding.outcome == "refuted":
        return Card(f"Ruled out. {title}", finding.summary, "", finding.evidence, proof)
    if finding.estimated_speedup and finding.estimated_speedup >= 1.05:
        title += f": {_gain(finding, finding.estimated_speedup)}"
    return Card(
        title,
        finding.summary,
        finding.fix,
        finding.evidence,
        proof,
        action=_how_to_test(finding.experiment) if finding.experiment and not proof else "",
        badge="" if finding.severity == "problem" else "advice",
    )


def _how_to_test(experiment: str) -> str:
    in_script = f'uplift_nb.experiment("{experiment}")'
    how = f"%uplift experiment {experiment}" if source.cell_number else in_script
    return f"Test this with `{how}`."


def _gain(finding: findings.Finding, speedup: float) -> str:
    saving_s = finding.estimated_saving_s
    saved = f" (saves {units.duration(saving_s)})" if saving_s else ""
    if found := gain_range(finding, speedup):
        return f"from {' to '.join(map(units.factor, found))} faster once fixed"
    return f"{finding._bound} {units.factor(speedup)} faster once fixed{saved}"
