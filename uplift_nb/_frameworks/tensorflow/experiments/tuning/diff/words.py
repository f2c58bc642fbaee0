"""Says what to change at which line, for a pipeline of which no diff can be made."""

from collections.abc import Iterator

from uplift_nb._core.source import source_of
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.places import (
    Reading,
    codes_of,
    is_shuffle_of_files,
)
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.planning import (
    changed_arguments,
    stretches,
    write_call,
)
from uplift_nb._frameworks.tensorflow.tfdata.describe import origin_of
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node


def steps_between(old: Node, new: Node, places: Reading) -> Iterator[str]:
    """In the order of the tuned pipeline, so that each step can build on those before it."""
    for stretch in stretches(old, new):
        moved = next(stretch.choices_of_moved())
        yield from (f"Take out {_mention(node, places)}." for node in stretch.dropped)
        for previous, node in zip(stretch.new, stretch.new[1:], strict=False):
            own, after = (
                stretch.before(node),
                _mention(stretch.before(previous) or previous, places),
            )
            if own is None:
                yield f"After {after}, add {_addition(node)}."
                continue
            if node in moved and own in places and is_shuffle_of_files(own, places[own]):
                yield f"Pass `shuffle=False` to `list_files` ({places[own]})."
                yield f"After {after}, add {_addition(node)}."
            elif node in moved:
                yield f"Move {_mention(own, places)} to just after {after}."
            yield from _settings(own, node, _mention(own, places))


def _settings(old: Node, new: Node, mention: str) -> Iterator[str]:
    arguments = changed_arguments(old, new)
    if given := ", ".join(f"{key}={text}" for key, text in arguments.items() if text):
        renamed = f", and call `{new.method}` in its place" * (new.method != old.method)
        yield f"Pass `{given}` to {mention}{renamed}."
    yield from (f"Take `{key}` out of {mention}." for key, text in arguments.items() if not text)


def _addition(node: Node) -> str:
    if node.method != "with_options":
        return f"`.{write_call(node)}`"
    settings = " and ".join(f"`options.{path} = {value!r}`" for path, value in node.args.items())
    return f"`.with_options(options)`, where `options = tf.data.Options()` and {settings}"


def _mention(node: Node, places: Reading) -> str:
    if node.original is None:
        return f"the new `{node.method}`"
    origin = origin_of(node.original)
    entry = places[node].name if node in places else origin.entry if origin else node.method
    if node.method in ("source", "opaque", "pinned"):
        name = f"`{entry if origin or node in places else node.label}`"
    else:
        name = f"`{node.label}`" + f" inside `{entry}`" * (entry not in (node.method, "__init__"))
    if where := str(places[node]) if node in places else origin and origin.written_at.place:
        return f"{name} ({where})"
    defined = [f" (its function is at {source_of(code).place})" for code in codes_of(node)]
    return name + "".join(defined[:1])
