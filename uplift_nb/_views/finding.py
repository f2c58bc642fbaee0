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


def card_of(finding: findings.Finding) -> Card:
    title = KINDS[finding.id].title if finding.id in KINDS else None
    title = title or (CAUSES[finding.cause] if finding.severity == "problem" else "Advice")
    if finding.estimated_speedup and finding.estimated_speedup >= 1.05:
        title += f": {_gain(finding, finding.estimated_speedup)}"
    proof = finding._proof
    if finding.outcome == "refuted":
        return Card("Refuted by experiment", finding.summary, "", finding.evidence, proof)
    if finding.experiment and not proof:
        in_script = f'uplift_nb.experiment("{finding.experiment}")'
        how = f"%uplift experiment {finding.experiment}" if source.cell_number else in_script
        proof = f"To test this: `{how}`"
    return Card(title, finding.summary, finding.fix, finding.evidence, proof)


def _gain(finding: findings.Finding, speedup: float) -> str:
    saving_s = finding.estimated_saving_s
    saved = f" ({units.duration(saving_s)} less)" if saving_s else ""
    if found := gain_range(finding, speedup):
        return f"from {' to '.join(map(units.factor, found))} faster once fixed"
    return f"{finding._bound} {units.factor(speedup)} faster once fixed{saved}"
