"""Room in the host's memory for the copies from which a framework's arrays are put back."""

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._samplers.cgroups import Memory

# The rest is left for the experiment's batches and workers.
MEMORY_SHARE = 0.6


def require_room(needed_bytes: float, what: str) -> None:
    free_bytes = Memory().free_bytes()
    if needed_bytes > MEMORY_SHARE * free_bytes:
        raise UpliftError(
            f"To put {what} back afterwards, an experiment has to copy {units.size(needed_bytes)}, "
            f"and only {units.size(free_bytes)} of RAM are free. Delete the models and arrays that "
            "you no longer need, or try it on a part of your data."
        )
