"""PyTorch's adapter."""

import os
import sys
from dataclasses import replace
from types import CodeType
from typing import TYPE_CHECKING, Any

from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._core.measurements import Stage
from uplift_nb._core.source import Frames, Source
from uplift_nb._frameworks.torch import loader_stages, out_of_memory, trainers
from uplift_nb._frameworks.torch.experiments.base import TorchExperiments
from uplift_nb._recorder.patching import Patches
from uplift_nb._recorder.probes import ModelLocation, Role
from uplift_nb._recorder.session import Session

if TYPE_CHECKING:
    from uplift_nb._frameworks.torch.steps import Steps

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("_next_data", "_get_iterator"), "input"),
    **dict.fromkeys(("_engine_run_backward", "_call_impl"), "step"),
    # These belong to the step, though they are called apart from it.
    **dict.fromkeys(("zero_grad", "clip_grad_norm_", "clip_grad_value_"), "model"),
}
_SCALER_FILE = os.path.join("amp", "grad_scaler.py")


class Torch(TorchExperiments):
    name = "PyTorch"
    modules = ("torch", "torch._dynamo")  # which is imported later, if at all
    steps: "Steps"

    def install(self, module: str, session: Session, patches: Patches) -> None:
        if module == "torch":
            from uplift_nb._frameworks.torch import hooks

            self.steps = hooks.install(session, patches)
        elif "torch" in session.frameworks:
            from uplift_nb._frameworks.torch import compiles

            compiles.install(session, patches, self.steps)

    def describe_input(self, data: Any) -> Stage | None:
        if not isinstance(data, sys.modules["torch"].utils.data.DataLoader):
            return None
        dataset = next(s for s in loader_stages.describe(data) if s.kind in loader_stages.READING)
        return replace(dataset, consumer=None)

    def locate_default(self) -> ModelLocation | None:
        from uplift_nb._frameworks.torch import placement

        return placement.locate_default()

    def read_out_of_memory(self, error: BaseException, on_cpu: bool) -> OutOfMemory | None:
        return out_of_memory.read(str(error)) if isinstance(error, RuntimeError) else None

    def role_of(self, code: CodeType) -> Role | None:
        if code.co_name == "_call_impl" and not self.steps.may_arm:
            return "model"  # beside compiled code, the call of a plain model is not seen
        return "model" if code.co_filename.endswith(_SCALER_FILE) else _ROLES.get(code.co_name)

    def name_host_work(self, calls: Frames) -> Source | None:
        return trainers.name_host_work(calls)

    def survey(self) -> Placement:
        import torch

        from uplift_nb._frameworks.torch.placement import obstacle

        seen = torch.cuda.device_count()
        return Placement(self.name, "gpu" if seen else "cpu", seen=seen, obstacle=obstacle())
