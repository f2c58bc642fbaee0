"""Follows `fit` on PyTorch, where Keras takes a batch from a DataLoader before its step begins."""

from typing import Any

from uplift_nb._core.source import Frames, user_stack
from uplift_nb._frameworks.keras.fit import KerasFit, is_float32
from uplift_nb._frameworks.torch import placement
from uplift_nb._frameworks.torch.step_samples import StepSamples
from uplift_nb._recorder.events import Event, Fetch, StepBegan, StepsEnded
from uplift_nb._recorder.fit import FitTracker
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.probes import ModelLocation
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events
from uplift_nb._recorder.tracing import Timings


def hook_optimizers(session: Session, patches: Patches, keras: Any) -> None:
    """Outside `fit`, PyTorch's adapter follows the loop, and takes these for its own optimizers."""

    def updating(events: Events, args: Args, kwargs: Any) -> Any:
        adapter: Any = None if events.fit else session.frameworks.get("torch")
        if adapter:
            adapter.steps.note_updating()
        return adapter and (adapter.steps, args[0])

    def updated(events: Events, context: Any, *_: Any) -> None:
        steps, optimizer = context
        steps.note_updated(optimizer, (), {}, lambda each: each._trainable_variables[0].value)

    observed = observer(session, updated, before=updating, is_inner=True)
    patches.wrap(keras.optimizers.Optimizer, "apply", observed)


class _FetchFirstTracker(FitTracker):
    _early: tuple[Fetch, ...] = ()

    def take(self, event: Event) -> None:
        match event:
            case Fetch() if not self.cycle:
                self._early += (event,) if event.examples is not None else ()
            case StepBegan() if self._early:
                early, self._early = self._early, ()
                fetch_s = sum(fetch.end - fetch.start for fetch in early)
                super().take(StepBegan(early[0].start, event.end - fetch_s, event.batch))
                for fetch in early:
                    super().take(fetch)
            case _:
                self._early = () if isinstance(event, StepsEnded) else self._early
                super().take(event)


class _TrainStepSamples(StepSamples):
    """A `fit` times its callbacks, its input and its validation by other means."""

    def take(self, stack: Frames, pause_s: float, late_s: float) -> None:
        if _is_in_train_step(stack):
            super().take(stack, pause_s, late_s)

    def take_trace(self, timings: Timings) -> None:
        super().take_trace({stack: s for stack, s in timings.items() if _is_in_train_step(stack)})


def _is_in_train_step(stack: Frames) -> bool:
    return any(frame.f_code.co_name == "train_step" for frame in stack)


class TorchFit(KerasFit):
    tracker_type = _FetchFirstTracker
    begins_steps_with_fetch = False

    def inspect(self) -> None:
        super().inspect()
        if self.trains and (run := self.run) and not run.step_sampler:
            is_queued = any(weight.value.is_cuda for weight in self.model.weights)
            run.step_sampler = samples = _TrainStepSamples(is_queued=is_queued)
            samples.foreign.add_step(user_stack())
            run.is_in_step = lambda: True
            run.facts.step_parts.append(samples.parts)

    def locate_model(self) -> ModelLocation:
        devices = {weight.value.device for weight in self.model.weights}
        return placement.locate(devices, is_float32=is_float32(self.model))

    def _device(self) -> None:
        """Keras reads each step's metrics as numbers, so the step ends with its work."""
