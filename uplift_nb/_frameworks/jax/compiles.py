"""Notes each time that XLA compiles inside a step, and which input made it."""

import re
import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, Literal

from uplift_nb._core.compiles import RECOMPILED
from uplift_nb._core.measurements import Compile, Work
from uplift_nb._core.source import Source, innermost, user_stack
from uplift_nb._recorder.events import Compiled
from uplift_nb._recorder.log import RunLog
from uplift_nb._recorder.tracker import Cycle

Cause = Literal["first", "shape", "recreated"]

# A step with more arithmetic than this is not small, and its program is not worth reading.
MOST_FLOPS = 5e9
# The optimizer reads and writes each parameter about this often.
PARAMETER_VISITS = 12
# On a CPU, drawing random numbers is a loop, but a short one. JAX 0.6 inlines it into the sampler.
_DRAWS = re.compile(r"threefry|@_(uniform|randint)(_\d+)?$")


@dataclass
class _History:
    inputs: dict[str, list[str]] = field(default_factory=dict)  # the latest, by program
    latest: tuple[int, Compile] | None = None  # with its row


_histories: "weakref.WeakKeyDictionary[RunLog, _History]" = weakref.WeakKeyDictionary()


def describe(log: RunLog, cycle: Cycle, program: Any, recompiles: deque[Source]) -> Compiled:
    """Call when `program` has been compiled. All that one step compiles is one event."""
    history = _histories.setdefault(log, _History())
    name = str(program.operation.attributes["sym_name"])
    main = next(op for op in program.body.operations if hasattr(op, "entry_block"))
    inputs = [str(kind) for kind in main.type.inputs]
    cause, change = _difference(history.inputs.get(name), inputs)
    history.inputs[name] = inputs

    now = perf_counter()
    seconds = now - max(cycle.start, cycle.fetch_end, cycle.work_start)
    source = log.facts.step_source if log.kind != "loop" else innermost(user_stack())
    event = Compile(now, "xla", source, cause, change, None, seconds, seconds, framework="JAX")
    earlier = history.latest[1] if history.latest and history.latest[0] == log.calls else None
    if earlier and earlier.cause != "first":
        event = replace(earlier, call_s=seconds, trace_s=seconds)
    elif recompiles and log.kind == "loop":
        event = replace(event, source=recompiles.popleft(), cause="recompiled", change=RECOMPILED)
    history.latest = (log.calls, event)
    return Compiled(event, replaces_latest=earlier is not None)


def _difference(before: list[str] | None, now: list[str]) -> tuple[Cause, str]:
    if before is None:
        return "first", "its first call"
    for old, new in zip(before, now, strict=False):
        if old != new:
            return "shape", f"an input changed from {_spelled(old)} to {_spelled(new)}"
    if len(before) != len(now):
        return "shape", "the number of its inputs changed"
    return "recreated", "it is jitted anew, or a static argument changed"


def _spelled(kind: str) -> str:
    """Turns "tensor<16x8xf32>" into "f32 (16, 8)"."""
    found = re.fullmatch(r"tensor<((?:\d+x)*)(.+)>", kind)
    return f"{found[2]} {tuple(map(int, found[1].split('x')[:-1]))}" if found else kind


def work_of(program: Any, executable: Any, parameters: float) -> Work | None:
    """XLA's own count. It takes a loop for one round, and knows nothing of a foreign call."""
    try:
        costs = executable.cost_analysis()
    except RuntimeError:
        return None  # not every backend counts
    flops = max(costs.get("flops", 0.0), 0.0)
    if flops > MOST_FLOPS:
        return None
    text = program.operation.get_asm(large_elements_limit=4)
    own = [part for part in text.split("func.func") if not _DRAWS.search(part.partition("(")[0])]
    if any(op in part for part in own for op in ("stablehlo.while", "stablehlo.custom_call")):
        return None
    elements = max(costs.get("bytes accessed", 0.0) / 4 - PARAMETER_VISITS * parameters, 0.0) / 4
    convolving = flops if "stablehlo.convolution" in text else 0.0
    return Work(flops - convolving, convolving, elements, text.count(" = "), parameters)
