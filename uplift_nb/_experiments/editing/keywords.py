"""Sets keyword arguments on one call, such as the one that made a data loader."""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from uplift_nb._core import units
from uplift_nb._core.edits import CallSite, Fix
from uplift_nb._core.source import source_of
from uplift_nb._experiments.editing.arguments import parameters_of, read_arguments
from uplift_nb._experiments.editing.editor import Call, Editor
from uplift_nb._experiments.editing.program import NOT_SEEN, NoDiff, Place, Program, explain


def set_keywords(
    site: CallSite | None,
    function: Callable[..., Any],
    values: Mapping[str, object],
    *,
    shared_with: Sequence[str] = (),
) -> Fix:
    """`values` are literals, and None takes an argument away.

    `shared_with` names what else the call has made, for which the change is not known to be safe.
    """
    where = source_of(site.code, site.line).place if site else ""
    try:
        if site is None:
            raise NoDiff(NOT_SEEN)
        place = Program().locate(site)
        where = str(place)
        if shared_with:
            others = units.listed(f"`{name}`" for name in shared_with)
            raise NoDiff(f"that call also makes {others}, for which the change may not be safe")
        return _change(place, function, values)
    except Exception as error:
        return Fix(steps=_in_words(function.__name__, where, values), notes=(explain(error),))


def _change(place: Place, function: Callable[..., Any], values: Mapping[str, object]) -> Fix:
    if place.name != function.__name__:
        raise NoDiff(f"that line calls `{ast.unparse(place.call.func)}`, not `{function.__name__}`")
    texts = {name: None if value is None else repr(value) for name, value in values.items()}
    editor, parameters = Editor(), parameters_of(function)
    call = Call(place, arguments=texts, parameters=parameters)
    before, after = (read_arguments(c, parameters) for c in (place.call, editor.read_back(call)))
    expected = {name: text or "None" for name, text in (before | texts).items()}
    if {name: after.get(name, "None") for name in (*expected, *after)} != expected:
        raise NoDiff("the changed call would not have the arguments that were measured")
    return Fix(editor.apply({place: [call]}))


def _in_words(name: str, where: str, values: Mapping[str, object]) -> tuple[str, ...]:
    call = f"the `{name}(...)` call" + f" at {where}" * bool(where)
    given = ", ".join(f"{key}={value!r}" for key, value in values.items() if value is not None)
    gone = units.listed(f"`{key}`" for key, value in values.items() if value is None)
    steps = [f"Pass `{given}` in {call}." * bool(given), f"Take {gone} out of {call}." * bool(gone)]
    return tuple(filter(None, steps))
