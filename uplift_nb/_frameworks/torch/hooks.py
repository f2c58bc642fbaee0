"""Installs all of PyTorch's hooks."""

import torch

from uplift_nb._frameworks.torch.loaders import Loaders
from uplift_nb._frameworks.torch.steps import Steps
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.session import Session


def install(session: Session, patches: Patches) -> Steps:
    steps = Steps(session)
    steps.install(patches)
    Loaders(session, steps).install(patches)
    if torch.distributed.is_available():
        from uplift_nb._frameworks.torch import distributed

        session.faults.guard("timing under DDP", distributed.install, session, patches, steps)
    return steps
