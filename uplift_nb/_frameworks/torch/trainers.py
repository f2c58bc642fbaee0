"""Names what Lightning and Hugging Face's `Trainer` do between two steps, from a stack."""

import sys
from collections.abc import Iterable

from uplift_nb._core.source import AnyFrame, Frames, Source, frames_from

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "transformers.trainer")
# Parts that are no callback, by the function that does their work.
_PARTS = {
    "_save_checkpoint": "Trainer._save_checkpoint",
    "log": "Trainer.log",
    "log_metrics": "Trainer.log",
}


def find_trainer() -> str | None:
    """Call while a DataLoader is made. It names the trainer that has its settings, if one does."""
    modules = (frame.f_globals.get("__name__") for frame in frames_from(sys._getframe()))
    return "Trainer" if "transformers.trainer" in modules else None


def has_trainer(stack: Iterable[AnyFrame]) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(_PACKAGES) for frame in stack)


def name_host_work(calls: Frames) -> Source | None:
    """`calls` is outermost first."""
    if not has_trainer(calls):
        return None
    for frame in calls:
        code = frame.f_code
        owner = getattr(code, "co_qualname", "").rpartition(".")[0]
        is_hook = code.co_name.startswith("on_") and "callback" in code.co_filename
        if is_hook and owner != "CallbackHandler":
            return Source(owner or code.co_name)
        if code.co_name in _PARTS:
            return Source(_PARTS[code.co_name])
    return Source()
