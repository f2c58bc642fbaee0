"""Follows `fit` on PyTorch, where Keras takes a batch from a DataLoader before its step begins."""

from uplift_nb._frameworks.keras.fit import KerasFit, is_float32
from uplift_nb._frameworks.torch import placement
from uplift_nb._recorder.events import Event, Fetch, StepBegan, StepsEnded
from uplift_nb._recorder.fit import FitTracker
from uplift_nb._recorder.probes import ModelLocation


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


class TorchFit(KerasFit):
    tracker_type = _FetchFirstTracker
    begins_steps_with_fetch = False

    def locate_model(self) -> ModelLocation:
        devices = {weight.value.device for weight in self.model.weights}
        return placement.locate(devices, is_float32=is_float32(self.model))

    def _device(self) -> None:
        """Keras reads each step's metrics as numbers, so the step ends with its work."""
