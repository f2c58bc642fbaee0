"""The command's exit statuses, beside a script's own."""

from collections.abc import Iterable

PASSED, REFUSED, GATE_FAILED, NOT_MEASURED = 0, 2, 3, 4


def of_gate(statuses: Iterable[str]) -> int:
    """From "met", "missed" or "unknown" for each condition. A gate never passes blind."""
    seen = set(statuses)
    return GATE_FAILED if "missed" in seen else NOT_MEASURED if "unknown" in seen else PASSED
