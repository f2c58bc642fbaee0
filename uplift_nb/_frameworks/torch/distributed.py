"""Times how long a worker waits for the others, under `DistributedDataParallel`.

The exchange of gradients is timed with the backward pass, in `steps.py`.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from uplift_nb._core.workers import UNTIMED_SYNC
from uplift_nb._frameworks.torch.steps import Steps
from uplift_nb._frameworks.torch.thread_step import Step
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import Collective
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

_NOT_DDP = "it is timed only under DistributedDataParallel"


def install(session: Session, patches: Patches, steps: Steps) -> None:
    observe = partial(observer, session, probe="timing under DDP")
    has_ddp = False

    def made(events: Events, args: Args, result: Any, start: float, end: float) -> None:
        nonlocal has_ddp
        has_ddp = True

    def adopted(step: Step, run: ActiveRun) -> None:
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            step.is_distributed = has_ddp
            if not has_ddp:
                run.facts.unavailable[UNTIMED_SYNC] = _NOT_DDP

    def waiting(events: Events, args: Args, kwargs: Any) -> Step | None:
        step = steps.threads[events]
        if step.is_distributed and step.since and step.timeline:
            step.timeline.mark("forward")
        return step if step.is_distributed else None

    def waited(events: Events, step: Step, result: Any, start: float, end: float) -> None:
        if not step.since:
            events.emit(Collective(end - start))
        elif step.timeline:
            step.timeline.mark("sync")

    steps.on_adoption.append(adopted)
    patches.wrap(DistributedDataParallel, "__init__", observe(made, is_inner=True))
    # A forward pass begins by taking the first worker's buffers, such as those of batch norm.
    patches.wrap(DistributedDataParallel, "_sync_buffers", observe(waited, before=waiting))
    patches.wrap(torch.distributed.Work, "wait", observe(waited, before=waiting))
