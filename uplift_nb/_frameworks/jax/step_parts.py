"""Reads a step's program once in a run, for its arithmetic and for parts that are slow."""

from uplift_nb._frameworks.jax import callbacks, programs
from uplift_nb._frameworks.jax.functions import Jitted
from uplift_nb._recorder.active import ActiveRun


def read(run: ActiveRun, jitted: Jitted) -> None:
    facts, jaxpr = run.facts, jitted.program.jaxpr
    work = jaxpr and programs.count_work(jaxpr, jitted.batch.state_size)
    facts.work.append(lambda examples: None if jitted.tail else work)
    if jaxpr is None:
        facts.is_step_opaque = True
        return
    parts = list(dict.fromkeys(programs.find_slow_parts(jaxpr, jitted.batch.first_size)))
    facts.step_parts += [
        lambda steps: parts,
        callbacks.time_callbacks(run, programs.find_callbacks(jaxpr)),
    ]
