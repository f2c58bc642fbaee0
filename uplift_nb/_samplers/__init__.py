"""Readers of device and host counters.

Each opener imports its modules when it is called, on a sampling thread, to keep `%load_ext` quick.
"""

from uplift_nb._core.reasons import Reason, Reasons
from uplift_nb._recorder.sampling import Opener, Sampler

HOST_BUDGET = 0.0012  # the part of a core, for each of its samplers


def open_host(unavailable: Reasons) -> list[Sampler]:
    from uplift_nb._samplers.host import HostSampler
    from uplift_nb._samplers.processes import ProcessSampler
    from uplift_nb._samplers.traffic import TrafficSampler

    readers: dict[str, HostSampler | TrafficSampler | ProcessSampler] = {
        "host sampling": HostSampler(unavailable),
        "disk and network sampling": TrafficSampler(unavailable),
        "process sampling": ProcessSampler(unavailable),
    }
    return [
        Sampler(name, read, HOST_BUDGET, overdraws=True, is_quiet=read.is_quiet)
        for name, read in readers.items()
    ]


def open_gpus(unavailable: Reasons) -> list[Sampler]:
    """Beside an NVIDIA card, an AMD one is most often the processor's own graphics."""
    from uplift_nb._samplers import amd, nvidia
    from uplift_nb._samplers.card import BUDGET, NoGpu

    try:
        cards = nvidia.cards(unavailable) or amd.cards(unavailable)
    except NoGpu as missing:
        unavailable["gpu"] = missing.reason
        return []
    if not cards:
        unavailable["gpu"] = Reason("no NVIDIA or AMD driver found", "no-driver")
    return [Sampler(card.name, card.read, BUDGET / len(cards), card.close) for card in cards]


def open_tpus(unavailable: Reasons) -> list[Sampler]:
    from uplift_nb._samplers import tpu

    return tpu.samplers(unavailable)


ACCELERATOR_OPENERS: dict[str, Opener] = {"gpu": open_gpus, "tpu": open_tpus}
OPENERS: dict[str, Opener] = {"host": open_host, **ACCELERATOR_OPENERS}
