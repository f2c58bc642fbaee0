"""What a stage's function is and does: whose it is, and whether it runs Python or reads files."""

from dataclasses import dataclass, field
from typing import Any

from tensorflow.python.ops import script_ops

from uplift_nb._core.source import Source, module_of, source_of
from uplift_nb._frameworks.modules import KERAS
from uplift_nb._frameworks.tensorflow.graph_facts import nodes_in
from uplift_nb._frameworks.tensorflow.python_calls import token_of
from uplift_nb._frameworks.user_functions import callees, library_name, user_code

READING_OPS = ("ReadFile", "TFRecordDataset", "TextLineDataset", "FixedLengthRecord", "CSVDataset")
_LIBRARIES = ("tensorflow", *KERAS)


@dataclass(frozen=True)
class StageFunction:
    name: str | None = None  # as it stands between the brackets
    maker: str = ""  # the library function that defined it, if one did
    source: Source = field(default_factory=Source)
    inner_map: Source | None = None  # the one function that the datasets it makes are mapped with
    tokens: tuple[str, ...] = ()  # of the Python functions that it calls
    reads_files: bool = False
    is_identity: bool = False


def read_function(wrapper: Any) -> StageFunction:
    """`wrapper` is tf.data's `StructuredFunctionWrapper`, or None."""
    if wrapper is None:
        return StageFunction()
    function, graph = wrapper._func, wrapper.function.graph
    types, tokens, mapped = set(), [], []
    for op_type, _, node in nodes_in(graph):
        types.add(op_type)
        if token := token_of(op_type, node):
            tokens.append(token)
        elif "MapDataset" in op_type and "Flat" not in op_type:
            mapped.append(getattr(node, "node_def", node).attr["f"].func.name)

    outer = user_code(function)
    inner = {found for token in tokens if (found := user_code(script_ops._py_funcs.get(token)))}
    # Of several Python functions in one stage, none is known to be the slow one.
    found = inner.pop() if len(inner) == 1 else outer
    named = outer or found
    is_library = module_of(function).startswith(_LIBRARIES)
    maker = getattr(function, "__qualname__", "").partition(".<locals>")[0] if is_library else ""
    source = source_of(found[0], function=found[1]) if found else Source()
    name = source_of(named[0], function=named[1]).name if named else library_name(function)
    if not is_library and getattr(function, "__name__", None) == "<lambda>":
        name = "lambda" if name in (None, "<lambda>") else f"lambda: {name}"
    return StageFunction(
        name="lambda" if name == "<lambda>" else name,
        maker=maker,
        source=source,
        inner_map=None if tokens else _inner_map(function, mapped),
        tokens=tuple(tokens),
        reads_files=any(op_type.startswith(READING_OPS) for op_type in types),
        is_identity=_is_identity(graph),
    )


def _inner_map(function: Any, mapped: list[str]) -> Source | None:
    """A graph knows a mapped function only by a name like `__inference_Dataset_map_parse_12`."""
    if len(mapped) != 1:
        return None
    name = mapped[0].partition("Dataset_map_")[2].rpartition("_")[0]
    return next((source_of(code) for code in callees(function) if code.co_name == name), None)


def _is_identity(graph: Any) -> bool:
    if any(op.type not in ("Placeholder", "Identity") for op in graph.get_operations()):
        return False
    returned = [output.op.inputs[0] if output.op.inputs else output for output in graph.outputs]
    return [tensor.name for tensor in returned] == [tensor.name for tensor in graph.inputs]
