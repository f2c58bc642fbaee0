"""What every rule starts from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from uplift_nb._core import usage
from uplift_nb._core.measurements import Flags, Floats, HostCost, Run, Stage, Steps
from uplift_nb._core.source import Source
from uplift_nb._core.summary import Summary, known_median, ratio, summarise
from uplift_nb._diagnosis.advice import advice_for
from uplift_nb._diagnosis.advice.neutral import Advice

# Beyond this, a cause's share of the time says little about what would be left without it.
LARGEST_SHARE = 0.995
SATURATED_CPU = 0.85
# What Python may take around a fetch and a call, outside the parts of them that are timed.
CALLING_S = 1e-3
# Host time that nothing of the user's explains, up to this much a step, is the framework's own.
FRAMEWORK_S = 2e-3


@dataclass(frozen=True)
class Evidence:
    run: Run

    @cached_property
    def steps(self) -> Steps:
        """Those after warm-up."""
        return self.run.steps.where(~self.run.steps.warmup)

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.steps)

    @cached_property
    def batch_size(self) -> float:
        """The usual one. Steps from before a loop was known to train may have none."""
        return known_median(self.steps.examples)

    @property
    def mean_step_s(self) -> float:
        return ratio(self.summary.total_s, self.summary.count)

    @property
    def mean_wait_s(self) -> float:
        return self.mean_step_s * self.summary.input_wait_fraction

    @property
    def mean_busy_s(self) -> float:
        return self.mean_step_s - self.mean_wait_s

    @property
    def interference_fraction(self) -> float:
        """The part of the time that counts as input wait, though it passed inside the steps."""
        return self.run.interference_s / self.summary.total_s if self.summary.total_s else 0.0

    @cached_property
    def steady_since_s(self) -> float:
        """The end of warm-up, even where those steps are no longer held."""
        steps = self.run.past.stretches.means if self.run.past else self.steps
        return float(steps.start_s[~steps.warmup].min(initial=self.steps.start_s[0]))

    @cached_property
    def host_costs(self) -> list[HostCost]:
        """Those that the user's code is to answer for."""
        little_s = min(CALLING_S * self.summary.count, 0.25 * self.summary.total_s)
        return [
            cost
            for cost in self.run.host_costs
            if cost.kind != "loader"
            and not (
                cost.kind in ("code", "preparing")
                and cost.source.function == self.run.source.function
                and cost.seconds < little_s
            )
        ]

    @cached_property
    def cpu_is_saturated(self) -> bool:
        uses = self.mean("cpu", "utilization"), self.mean("cpu", "quota_utilization")
        return any(use >= SATURATED_CPU for use in uses)

    @cached_property
    def accelerator_use(self) -> float:
        return usage.accelerator_use(self.run)

    @property
    def idle_share(self) -> float:
        """Of the time, that in which no accelerator is known to be busy."""
        return 1 - float(np.nan_to_num(self.accelerator_use))

    @property
    def accelerator(self) -> str:
        return "TPU" if self.run.devices_of("tpu") else "GPU"

    @cached_property
    def framework(self) -> str:
        """A loop that the user marked may show its framework only by its pipeline."""
        parts = (self.run, self.run.placement, *self.run.stages)
        return next((part.framework for part in parts if part and part.framework), "")

    @property
    def advice(self) -> Advice:
        in_fit = self.run.kind != "loop" or bool(self.run.compiled_at.file)
        return advice_for(self.framework, in_fit=in_fit)

    @property
    def input_advice(self) -> Advice:
        """The input may be another framework's than the model."""
        own = next((stage.framework for stage in self.run.stages if stage.framework), None)
        if not own and any(line.library == "grain" for line in self.run.profile.lines):
            own = "Grain"  # a loop fetches from it with no hook to see that
        return advice_for(own) if own else self.advice

    @property
    def computing(self) -> float:
        """The part of the time that a faster device would shorten. All, if steps are not split."""
        return float(np.nan_to_num(self.summary.compute_fraction, nan=1.0))

    def mean(self, kind: str, metric: str) -> float:
        return usage.mean_of(self.run, kind, metric)

    def of_family(self, metric: str) -> float:
        """Of this process and its children."""
        return self.mean("process", metric) + float(np.nan_to_num(self.mean("children", metric)))

    @cached_property
    def epoch_starts(self) -> Flags:
        """The steady steps whose call began an epoch."""
        epoch, calls = self.run.steps.epoch, self.run.batches_per_call
        before = epoch[:1] - (not self.run.first_step)
        earlier = np.concatenate([np.repeat(before, calls), epoch])[: len(epoch)]
        return np.asarray((epoch != earlier)[~self.run.steps.warmup])

    @cached_property
    def waits_at_epoch_starts(self) -> bool:
        """Whether most of the input wait falls on the first step of each epoch."""
        wait, starts = self.steps.input_wait_s, self.epoch_starts
        if self.run.interference_s:  # which includes the work at the end of the epoch before
            starts = starts | np.append(starts[1:], False)
        return bool(self.epoch_starts.mean() < 0.5 and wait[starts].sum() > 0.6 * wait.sum())


def is_one_off(seconds: Floats) -> bool:
    """Whether a single step holds most of it, as when the whole machine pauses once."""
    return bool(seconds.max() > 0.7 * seconds.sum())


def speedup_without(share: float) -> float:
    return round(1 / (1 - min(max(float(share), 0.0), LARGEST_SHARE)), 2)


def at(source: Source) -> dict[str, Any]:
    """The fields of a finding that point to code."""
    return {"function": source.function, "file": source.file, "line": source.line}


def as_subject(source: Source) -> str:
    """To begin a sentence with."""
    return f"{source}{',' if source.place and source.name else ''}" or "The step"


def at_stage(run: Run, index: int) -> dict[str, Any]:
    stage = run.stages[index]
    place = stage.source if stage.source.file else stage.written_at
    fields = at(Source(stage.source.function, place.file, place.line))
    return fields | {"stage": stage.method, "_stage_index": index}


def named(stage: Stage) -> str:
    """A stage with its function and place, as far as they are known."""
    parts = [f"`{stage.label}`"]
    name = stage.source.name
    in_label = stage.label.partition("(")[2][:-1].removeprefix("lambda: ")
    if name and name not in (stage.label, in_label, "<lambda>"):
        parts.append(f"in `{name}`")
    return ", ".join(filter(None, [*parts, stage.source.place or stage.written_at.place]))
