"""Showing a widget under a display id, and getting rid of it again."""

from collections.abc import Iterator
from typing import Any

import ipywidgets


def view_of(widget: Any) -> dict[str, Any]:
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view}


def close_all(widget: Any) -> None:
    """ipywidgets keeps every widget, and saves it with the notebook, until it is closed."""
    for part in dict.fromkeys(_with_parts(widget)):
        part.close()


def _with_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, ipywidgets.Widget):
        yield value
        value = [getattr(value, name) for name in value.keys]
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _with_parts(part)
