"""Reports the forward pass, the backward pass and the optimizer's step of any PyTorch loop.

Nothing runs for each module or op. The forward pass is noticed by a global hook that is armed
between steps, and takes itself off as the first module with weights is called.
"""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

from uplift_nb._core.source import Stack, user_stack
from uplift_nb._experiments.parts import count_examples
from uplift_nb._frameworks import recorded_loop
from uplift_nb._frameworks.torch import placement
from uplift_nb._frameworks.torch.example_loops import FEWEST_EXAMPLES
from uplift_nb._frameworks.torch.gradients import (
    read_outer_loop,
    read_step,
)
from uplift_nb._frameworks.torch.step_samples import StepSamples
from uplift_nb._frameworks.torch.thread_step import Step
from uplift_nb._recorder.active import ActiveRun
from uplift_nb._recorder.events import GRADIENT, UPDATE, Call, Continued
from uplift_nb._recorder.patching import Args, Patches, observer
from uplift_nb._recorder.session import Session
from uplift_nb._recorder.stream import Events

MOST_MODELS = 64
_PROBE = "step timing"
_ARMED: dict[Any, Any] = torch_module._global_forward_pre_hooks
_KEY = "uplift_nb"
_BACKWARD = "_engine_run_backward"

FindWeight = Callable[[Any], Any]  # gives one of those that an optimizer updates


def _first_weight(optimizer: Any) -> Any:
    return next(each for group in optimizer.param_groups for each in group["params"])


class _Threads(dict[Events, Step]):
    def __init__(self, steps: "Steps") -> None:
        self._steps = steps

    def __missing__(self, events: Events) -> Step:
        return self.setdefault(events, Step(events, self._steps.arm))


class Steps:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.threads = _Threads(self)
        self.models: set[int] = set()  # the ids of those that have been called with gradients
        self.on_adoption: list[Callable[[Step, ActiveRun], None]] = []
        # Dynamo warns of a global hook, and may compile again for one. So the hook stays off
        # in a run that has compiled code.
        self.may_arm = True
        self._compiled_at = -inf
        self.resting: Step | None = None
        self.resting_on = 0  # the id of that loop's iterator
        self._hook = self._module_called
        self._backward: Any = None
        self._eval_hook: Patches | None = None

    def install(self, patches: Patches) -> None:
        backward = observer(self.session, self._differentiated, before=self._differentiating)
        patches.wrap(torch.autograd, _BACKWARD, backward)
        self._backward = vars(torch.autograd)[_BACKWARD]
        patches.on_undo += [
            torch_optimizer.register_optimizer_step_pre_hook(self.note_updating).remove,
            torch_optimizer.register_optimizer_step_post_hook(self.note_updated).remove,
            self.disarm,
            self.wake,
            self._unhook_eval,
        ]

    def _rest(self, step: Step) -> None:
        engine = vars(torch.autograd)
        is_alone = sum(bool(each.run) for each in list(self.session.threads.values())) == 1
        if is_alone and engine[_BACKWARD] is self._backward:
            engine[_BACKWARD] = self._backward.__wrapped__
            self.resting, step.is_resting = step, True
            self.resting_on = step.feed.key if step.feed else 0
            self.disarm()
            if self.may_arm and not (step.feed or self._eval_hook):
                self._eval_hook = Patches()
                switching = observer(self.session, None, before=self._begin_validation)
                self._eval_hook.wrap(torch.nn.Module, "eval", switching)

    def _begin_validation(self, events: Events, args: Args, kwargs: Any) -> None:
        """In a loop with no loader, only `eval` tells that a rest should end."""
        if (step := self.resting) and step.events is events and not step.feed:
            step.is_resting = False  # no step has begun meanwhile
            step.steadiness.note_other_pattern()
            self.wake()
            self.arm()

    def _unhook_eval(self) -> None:
        hook, self._eval_hook = self._eval_hook, None
        if hook:
            hook.undo()

    def wake(self) -> None:
        """Puts every hook back."""
        step, self.resting, self.resting_on = self.resting, None, 0
        if step:
            engine = vars(torch.autograd)
            if engine[_BACKWARD] is self._backward.__wrapped__:
                engine[_BACKWARD] = self._backward
            if step.is_resting:
                step.wake(perf_counter())

    def arm(self) -> None:
        if self.may_arm:
            _ARMED[_KEY] = self._hook

    def disarm(self) -> None:
        _ARMED.pop(_KEY, None)

    def note_compiled_code(self) -> None:
        """Call before any is made or run."""
        self._compiled_at = perf_counter()
        if self.may_arm:
            self.wake()
            self._unhook_eval()
            self.may_arm = False
            self.disarm()
            for step in list(self.threads.values()):
                step.sees_forward = False

    def find_step(self) -> Step | None:
        """The calling thread's, if what it does now is to be reported as a loop's work."""
        session = self.session
        events = session.threads.get(get_ident()) or session.events()
        if events.is_muted or events.fit or not session.recorders or _PROBE in session.faults.off:
            return None
        return self.threads[events]

    def _module_called(self, module: Any, args: Args) -> None:
        start = perf_counter()
        try:
            step = self.find_step()
            if step is None or not step.run:
                self.disarm()
            elif id(module) in self.models or next(module.parameters(), None) is not None:
                # Until the model that trains is known, this call may be one by which it acts.
                if self.models or torch.is_grad_enabled() or not step.events.is_learning:
                    self.disarm()
                # A hook of its own would take this layer off its fused path.
                if self.begin_call(step, module, args, start) and not isinstance(
                    module, torch.nn.TransformerEncoderLayer
                ):
                    self._await_return(step, module, args, start)
        except Exception as fault:
            self.session.faults.turn_off(_PROBE, fault)

    def begin_call(self, step: Step, module: Any, args: Args, start: float) -> bool:
        """A model is called. True if that is work of its own, for `end_call` to report."""
        step.sees_forward = True
        is_trained = id(module) in self.models
        has_gradients = torch.is_grad_enabled()
        if has_gradients and not is_trained and len(self.models) < MOST_MODELS:
            self.models.add(id(module))
        if step.since:
            return False
        step.mark_call()
        # With no loader to tell steps apart, another model's call may be a teacher's.
        if has_gradients or not (
            is_trained or step.feed or (self.models and _find_validation_site(step, module))
        ):
            step.since, step.is_forward_open = step.teachers.take_start() or start, True
            step.is_training = has_gradients and module.training
            if not step.feed:
                step.examples = count_examples(args) or nan
            return False
        step.is_forward_open = False
        step.since = start if step.is_fed else 0.0
        return True

    def _await_return(self, step: Step, module: Any, args: Args, start: float) -> None:
        def returned(*_: Any) -> None:
            handle.remove()
            step.is_in_call = False
            self.session.faults.guard(_PROBE, self.end_call, step, module, args, start)

        step.is_in_call = True
        handle = module.register_forward_hook(returned, always_call=True)

    def end_call(self, step: Step, module: Any, args: Args, start: float) -> None:
        """Of a model without gradients. An agent that acts between its steps validates nothing."""
        end = perf_counter()
        may_teach = module.training or id(module) not in self.models
        if step.is_fed and may_teach and step.has_side_batch:
            step.report_part(start, end)
        elif step.is_fed:
            step.report_forward(start, end)
        elif site := _find_validation_site(step, module):
            is_in_doubt = not (step.feed or id(module) in self.models)
            if is_in_doubt and step.teachers.may_teach(site, start):
                end = step.idle_since  # the call will count as the beginning of the next step
            else:
                step.report_validation(start, end, site, count_examples(args) or nan)
        step.earlier_gaps_s += (start if step.is_fed else end) - step.idle_since
        step.idle_since = end
        self.arm()

    def _differentiating(self, events: Events, args: Args, kwargs: Any) -> Any:
        # `autograd.grad` is a part of the forward pass, as for a gradient penalty.
        if not (kwargs.get("accumulate_grad") and args[0]):
            return None
        if events.fit:
            if events.is_learning:
                self.session.faults.guard("reading the step", _read_step_of_fit, events, args[0][0])
            return None
        step, loss = self.threads[events], args[0][0]
        # Checkpointing runs a backward pass inside another, which on a GPU has its own thread.
        is_nested = torch._C._current_graph_task_id() >= 0
        if is_nested or not (isinstance(loss, torch.Tensor) and loss.requires_grad):
            return None
        if step.timeline:
            step.timeline.mark("forward")
            if step.is_distributed:
                marking = partial(self.session.faults.guard, _PROBE, step.timeline.mark, "backward")
                _call_after_last_gradient(loss, marking)
        return step, loss

    def _differentiated(
        self, events: Events, context: Any, result: Any, start: float, end: float
    ) -> None:
        step, loss = context
        if step.timeline:
            step.timeline.mark("sync" if step.is_distributed else "backward")
        is_update = step.manual.is_awaited and step.manual.has_updated(loss)
        # Each of the batches that were fetched together has a key of its own.
        key, step.batches = step.batches, max(step.batches - 1, 0)
        start = step.since or (step.idle_since if step.run or step.is_fed else start)
        step.began = step.idle_since - step.earlier_gaps_s
        step.steadiness.gap_s = start - step.began
        step.backward_passes += 1
        is_reuse = step.feed and not step.is_fed
        step.chunks = step.chunks + 1 if is_reuse and step.backward_passes > 1 else 1
        step.reuses = step.reuses + (step.backward_passes == 1) if is_reuse else 0
        step.report_work(start, end, UPDATE if is_update else GRADIENT, key)
        step.updated_by, step.trained_on = 0, step.feed
        if run := events.run:
            if run is not step.run:
                self._adopt(step, run, loss.device)
            if not run.is_located:
                run.locate(partial(placement.locate_loss, loss))
                step.samples.foreign.add_step(user_stack())
            if not run.facts.work:
                examples = step.feed.batch_size if step.feed else step.examples
                read = run.facts, loss, examples, step.samples
                self.session.faults.guard("reading the step", read_step, *read)
            if step.feed and FEWEST_EXAMPLES <= step.chunks == step.feed.batch_size:
                looped = loss, step.chunks, step.samples
                self.session.faults.guard("reading the step", read_outer_loop, *looped)
            if is_update:
                self._end_update(step, end)
            self.arm()

    def note_updating(self, *_: Any) -> None:
        if not self.resting and (step := self.session.faults.guard(_PROBE, self.find_step)):
            step.updating_since = step.updating_since or perf_counter()

    def note_updated(
        self, optimizer: Any, args: Args, kwargs: Any, find_weight: FindWeight = _first_weight
    ) -> None:
        """An optimizer that is not PyTorch's own needs `find_weight`."""
        end, step = perf_counter(), self.resting
        try:
            if (
                step
                and id(optimizer) == step.updated_by
                and (step.is_fed or not step.feed)
                and end - step.updated_at < step.steadiness.limit_s
                and end < step.probe_due
            ):
                start = step.idle_since + step.steadiness.usual_gap_s
                step.events.emit(Call(min(start, end), end, UPDATE, 0, None, step.examples))
                step.idle_since = step.updated_at = end
                step.is_fed = False
            else:
                self._report_update(optimizer, end, find_weight)
        except Exception as fault:
            self.session.faults.turn_off(_PROBE, fault)

    def _report_update(self, optimizer: Any, end: float, find_weight: FindWeight) -> None:
        rested = self.resting
        self.wake()
        step, key = self.find_step(), id(optimizer)
        if step is None:
            return
        began, step.updating_since = step.updating_since, 0.0
        # An optimizer that calls its base class's `step` comes here twice.
        if key == step.updated_by and not (step.since or step is rested):
            step.steadiness.note_other_pattern()
            if not began:
                step.events.emit(Continued(step.idle_since, end))
                step.idle_since = end
            return
        # Its closure may have run the forward and the backward pass.
        start = min(step.since or max(began * (not step.awaits_update), step.idle_since), end)
        step.report_work(start, end, UPDATE, 0 if step is rested else key)
        step.updated_by, step.manual.is_awaited = key, False
        if run := step.events.run:
            if run is not step.run:
                self._adopt(step, run, find_weight(optimizer).device)
            self._end_update(step, end)
            if step.may_rest(end, has_rested=step is rested):
                self._rest(step)
            else:
                self.arm()

    def _end_update(self, step: Step, end: float) -> None:
        step.end_update(end)
        if step.events.is_learning:
            loader = step.feed.loader() if step.feed else None
            recorded_loop.note_update(self.session, step.events, loader)

    def _adopt(self, step: Step, run: ActiveRun, device: torch.device) -> None:
        step.adopt(run, device)
        self.may_arm = self._compiled_at < step.began
        guard = self.session.faults.guard
        run.on_close += [
            self.disarm,
            self.models.clear,
            self._unhook_eval,
            lambda: guard(_PROBE, step.release),
            self.wake,
        ]
        for prepare in self.on_adoption:
            prepare(step, run)


def _find_validation_site(step: Step, module: Any) -> Stack:
    """For a call without gradients. Empty if the step takes its result, or an agent acts by it."""
    if not (step.run and (step.feed or not module.training)):
        return ()
    site = tuple(each for each in user_stack() if not each[0].co_name.endswith("comp>"))
    return () if step.run.takes_result(site) else site


def _read_step_of_fit(events: Events, loss: Any) -> None:
    """In its second step, when the trainer's adapter has begun to sample."""
    run, tracker = events.run, events.tracker
    is_due = tracker.calls == 1 and isinstance(loss, torch.Tensor)
    if is_due and run and tracker.cycle and isinstance(run.step_sampler, StepSamples):
        read_step(run.facts, loss, tracker.cycle.examples, run.step_sampler)


def _call_after_last_gradient(loss: torch.Tensor, action: Callable[[], object]) -> None:
    """Callbacks run in order, so this comes before the one in which DDP waits for the others."""

    def queue(gradient: Any) -> None:
        handle.remove()
        torch.autograd.Variable._execution_engine.queue_callback(action)

    handle = loss.register_hook(queue)
