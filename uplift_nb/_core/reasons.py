"""Why a value could not be read: in words for people, and as a code for the rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

ReasonCode = Literal[
    "no-driver",
    "old-driver",
    "driver-mismatch",  # the driver was updated while in use
    "driver-hangs",
    "gpu-hidden",  # by an environment variable
    "gpu-lost",
    "gpu-order-unknown",
    "no-permission",
    "not-supported",
    "no-amdsmi",
    "broken-amdsmi",
    "no-tpu-info",
    "broken-tpu-info",
    "tpu-silent",
    "no-kernel-counter",
]


@dataclass(frozen=True)
class Reason:
    text: str  # a clause, such as "amdsmi is not installed"
    code: ReasonCode | None = None

    def __str__(self) -> str:
        return self.text


# By what is missing. Words alone will do for a reason that no rule or remedy depends on.
Reasons = dict[str, Reason | str]


def codes_of(reasons: Mapping[str, Reason | str]) -> dict[str, str]:
    return {what: why.code for what, why in reasons.items() if isinstance(why, Reason) and why.code}
