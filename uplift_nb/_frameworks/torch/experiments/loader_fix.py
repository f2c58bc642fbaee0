"""A DataLoader's tuned settings as code to paste, and as a change to the user's source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert

from uplift_nb._core.edits import Fix
from uplift_nb._experiments.editing.keywords import set_keywords
from uplift_nb._frameworks.data_loaders import SITES
from uplift_nb._frameworks.torch.experiments.loader_data import Settings, is_streamed

_DEFAULTS = {
    "drop_last": False,
    "timeout": 0,
    "worker_init_fn": None,
    "multiprocessing_context": None,
    "generator": None,
    "in_order": True,
}


def write_code(loader: Any, settings: Settings, namespace: Mapping[str, Any]) -> str:
    """Assigns a new loader to the name that the old one has. Without a name, it is a comment."""
    name = _name_of(loader, namespace)
    if name is None or type(loader) is not DataLoader:
        changes = ", ".join(settings.spelled_against(Settings.of(loader)))
        return f"# Pass {changes} where the DataLoader is made.\n"
    new = settings.apply(loader)
    if loader.batch_size is None and loader.batch_sampler is not None:
        kept = ["batch_sampler"]
    else:
        kept = ["batch_size"] + ["sampler"] * (not is_streamed(loader))
    kept += ["collate_fn"] * (loader.collate_fn not in (default_collate, default_convert))
    kept += [key for key, usual in _DEFAULTS.items() if getattr(new, key, usual) != usual]
    arguments = [f"{name}.dataset", *(f"{key}={name}.{key}" for key in kept)]
    arguments += settings.spelled_against(Settings(0, None, False, False))
    lines = ["from torch.utils.data import DataLoader", "", f"{name} = DataLoader("]
    return "\n".join([*lines, *(f"    {argument}," for argument in arguments), ")\n"])


def write_fix(loader: Any, settings: Settings, namespace: Mapping[str, Any], code: str) -> Fix:
    site, new = SITES.get(loader), settings.apply(loader)
    values = settings.changes_against(Settings.of(loader))
    # A loader with no workers refuses these two.
    values |= {
        key: getattr(new, key)
        for key in ("timeout", "multiprocessing_context")
        if getattr(new, key) != getattr(loader, key)
    }
    shared_with = [
        _name_of(other, namespace) or "another DataLoader"
        for other, place in list(SITES.items())
        if place == site and other.dataset is not loader.dataset
    ]
    fix = set_keywords(site, type(loader), values, shared_with=shared_with)
    return fix if fix.diff or code.startswith("#") else replace(fix, code=code)


def _name_of(value: Any, namespace: Mapping[str, Any]) -> str | None:
    return next((name for name, v in namespace.items() if v is value and name[0] != "_"), None)
