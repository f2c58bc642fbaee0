"""Finds AMD cards: through amdsmi where ROCm is installed, and otherwise in sysfs."""

import ctypes
import importlib
import importlib.util
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from uplift_nb._core.reasons import Reason, Reasons
from uplift_nb._samplers import amd_smi, amd_sysfs
from uplift_nb._samplers.card import Gpu, Missing, visible

_LIBRARY = "libamd_smi.so"


def cards(unavailable: Reasons) -> list[Gpu]:
    found: dict[Gpu, str] = {}  # with the id by which a setting can name each
    try:
        found, reason = amd_smi.cards(_binding(), unavailable), Reason("amdsmi lists no GPU")
    except Missing as missing:
        reason = missing.reason
    found = found or amd_sysfs.cards(unavailable, reason)
    if not found:
        return []

    def find(entry: str) -> list[Gpu]:
        return [card for card, uuid in found.items() if uuid == entry]

    # ROCm's runtime filters first. HIP then numbers what is left, and takes CUDA's setting too.
    hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    chosen = visible(hip, visible("ROCR_VISIBLE_DEVICES", list(found), find), find)
    for ordinal, card in enumerate(chosen):
        card.about = replace(card.about, ordinal=ordinal)
    return chosen


def _binding() -> Any:
    """Without its library, amdsmi prints as it is imported, so the library is tried first."""
    spec = importlib.util.find_spec("amdsmi")
    if spec is None or spec.origin is None:
        raise Missing("amdsmi is not installed", "no-amdsmi")
    homes = [os.environ.get("ROCM_HOME"), os.environ.get("ROCM_PATH", "/opt/rocm")]
    places = [Path(home, "lib", _LIBRARY) for home in homes if home]
    if not any(map(_loads, [*places, Path(_LIBRARY), Path(spec.origin).with_name(_LIBRARY)])):
        raise Missing(f"amdsmi does not find ROCm's {_LIBRARY}", "broken-amdsmi")
    try:
        return importlib.import_module("amdsmi")
    except (AttributeError, ImportError, KeyError, OSError):
        raise Missing(f"amdsmi does not match ROCm's {_LIBRARY}", "broken-amdsmi") from None


def _loads(path: Path) -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL(str(path)))
    return False
