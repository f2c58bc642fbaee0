"""The wizard's decisions: which step comes next, and what all the answers add up to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from uplift_nb._core.findings import Finding
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._core.targets import Aim, Targets
from uplift_nb._core.usage import in_use
from uplift_nb._diagnosis.trials import SMALLEST_GAIN
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frameworks import catalogue
from uplift_nb._views.comparison import Comparison, Tuning
from uplift_nb._views.report import Report

PICK, TARGETS, BASELINE, SYNTHETIC = "pick", "targets", "baseline", "synthetic-input"
RECOMPILES, HARDWARE, TUNE, CONFIRM, END = "recompiles", "hardware", "tune", "before-after", "end"
PROFILE = "profile"

# Several steps for each call pay only where a step is this short.
SHORT_STEP_S = 0.02
# A larger batch changes what is learnt, so unless it is the fault, it has to gain this much.
WORTH_A_NEW_BATCH = 1.5
# Of settings that are nearly as fast as the best, the mildest is taken.
AS_GOOD = 0.85

_FOR_INPUT = {
    "pipeline": ("read-vs-decode", "prefetch", "parallelism", "cache", TUNE),
    "loader": ("parallelism",),
}


@dataclass(frozen=True)
class Job:
    data: Literal["pipeline", "loader", "arrays"]
    is_keras: bool = True
    on_jax: bool = False
    is_recorded: bool = False  # the latest run trained it, and is good for a baseline
    is_legacy: bool = False  # a model of tf-keras


@dataclass(frozen=True)
class Answer:
    step: str
    result: Report | Comparison | Tuning | None = None
    excuse: str = ""  # why there is no result


class FasterSetting(NamedTuple):
    """One that an experiment measured to be faster."""

    experiment: str
    value: Any  # for that experiment's `values`
    outcome: Outcome


@dataclass(frozen=True)
class Path:
    """How far the user has come. Every move gives a new one."""

    job: Job | None = None
    targets: Targets | None = None
    answers: tuple[Answer, ...] = ()

    def picked(self, job: Job) -> "Path":
        return Path(job, None, (Answer(PICK),))

    def aimed(self, targets: Targets | None) -> "Path":
        return replace(self, targets=targets).answered(None)

    def answered(self, result: Report | Comparison | Tuning | None, excuse: str = "") -> "Path":
        if self.step in (PICK, END):
            return self
        return replace(self, answers=(*self.answers, Answer(self.step, result, excuse)))

    def skipped(self) -> "Path":
        return self.aimed(None) if self.step == TARGETS else self.answered(None, "Skipped.")

    def back(self) -> "Path":
        return replace(self, answers=self.answers[:-1])

    @property
    def step(self) -> str:
        return self.route[len(self.answers)]

    @property
    def route(self) -> tuple[str, ...]:
        """The steps behind, and those ahead as far as the evidence tells."""
        behind = tuple(answer.step for answer in self.answers)
        return (*behind, *(step for step in self._wanted() if step not in behind))

    def result(self, step: str) -> Any:
        return next((answer.result for answer in self.answers if answer.step == step), None)

    @property
    def last_tuning(self) -> Tuning | None:
        found: Tuning | None = self.result(TUNE) or self.result(CONFIRM)
        return found

    @property
    def problem(self) -> Finding | None:
        """The baseline's worst."""
        findings = self._findings()
        return findings[0] if findings and findings[0].severity == "problem" else None

    @property
    def step_s(self) -> float:
        baseline = self.result(BASELINE)
        return (baseline and baseline.to_dict()["steps"]["median_s"]) or 0.0

    @property
    def is_input_bound(self) -> bool:
        problem = self.problem
        suspected = bool(problem and problem.cause == "input")
        arm = next((o for o in self._outcomes(SYNTHETIC) if o.name == "synthetic"), None)
        # Repeated batches have few shapes, so they also cure recompiles.
        if arm is None or (problem and problem.cause == "retracing"):
            return suspected
        if arm.verdict == "faster" and arm.speedup >= SMALLEST_GAIN:
            return suspected or not problem or arm.speedup >= (problem.estimated_speedup or 1)
        return (
            suspected and arm.verdict in ("inconclusive", "failed") and not arm.high < SMALLEST_GAIN
        )

    @property
    def setting(self) -> FasterSetting | None:
        """The one to recommend. What cures the diagnosed fault comes before a larger gain."""
        found = [s for a in self.answers if (s := _fastest(a.step, self._outcomes(a.step)))]
        named = self.problem and self.problem.experiment
        cures = [s for s in found if s.experiment == named]
        harmless = [s for s in found if s.experiment != "batch-size"]
        large = [s for s in found if s.outcome.speedup >= WORTH_A_NEW_BATCH]
        return max(cures or harmless or large, key=lambda s: s.outcome.speedup, default=None)

    @property
    def verdict(self) -> Report | None:
        """The baseline's, held against the experiments since."""
        baseline: Report | None = self.result(BASELINE)
        if baseline is None:
            return None
        trials = tuple(
            Trial(answer.step, answer.result._outcomes[1:], True)
            for answer in self.answers
            if answer.step in catalogue.NAMES
            and isinstance(answer.result, Comparison)
            and answer.result._tone != "unknown"
        )
        runs = [replace(run, trials=run.trials + trials) for run in baseline._runs]
        return Report(judge(runs), Aim(self.targets))

    def _wanted(self) -> Iterator[str]:
        yield from (PICK, TARGETS, BASELINE, SYNTHETIC)
        if self.job and self.is_input_bound and self.job.data in _FOR_INPUT:
            yield from _FOR_INPUT[self.job.data]
        elif self.job:
            yield from self._for_the_step(self.job)
        if self.setting and not (self.is_input_bound and self.job and self.job.data == "pipeline"):
            yield CONFIRM
        yield END

    def _for_the_step(self, job: Job) -> Iterator[str]:
        baseline, findings = self.result(BASELINE), self._findings()
        asked_for = {finding.experiment for finding in findings}
        if baseline:
            yield RECOMPILES
        if self.problem and self.problem.cause == "retracing":
            yield from ["xla"] * ("xla" in asked_for)  # any other would mostly time the compiler
        else:
            yield from ["callbacks"] * ("callbacks" in asked_for and job.is_recorded)
            yield from [PROFILE] * (not job.on_jax)
            yield from ["batch-size"] * (job.data != "loader")
            if "graph" in asked_for:
                yield "graph"
            else:
                yield from ["xla"] * (not job.on_jax)
                yield from ["steps-per-execution"] * (job.is_keras and self.step_s < SHORT_STEP_S)
            has_accelerator = baseline and any(map(in_use, baseline._runs))
            can_switch = job.is_keras and not job.is_legacy
            yield from ["mixed-precision"] * bool(can_switch and has_accelerator)
        if baseline:
            yield HARDWARE

    def _findings(self) -> list[Finding]:
        baseline = self.result(BASELINE)
        return baseline.findings if baseline else []

    def _outcomes(self, step: str) -> tuple[Outcome, ...]:
        result = self.result(step)
        return result._outcomes[1:] if isinstance(result, Comparison) else ()


def _fastest(experiment: str, outcomes: tuple[Outcome, ...]) -> FasterSetting | None:
    """Arms come mildest first."""
    faster = [
        FasterSetting(experiment, value, outcome)
        for outcome in outcomes
        if outcome.verdict == "faster"
        and outcome.speedup >= SMALLEST_GAIN
        and (value := _value_of(experiment, outcome.name)) is not None
    ]
    best = max((setting.outcome.speedup for setting in faster), default=0.0)
    return next((s for s in faster if s.outcome.speedup >= AS_GOOD * best), None)


def _value_of(experiment: str, arm: str) -> Any:
    """None for an arm that is no setting of the user's, or one that `tune` takes care of."""
    first, _, rest = arm.partition(" ")
    if experiment == "batch-size" or (experiment, first) == ("parallelism", "workers"):
        return int(rest)
    if experiment == "steps-per-execution":
        return int(first)
    if experiment == "xla":
        return rest == "on"
    if experiment == "callbacks" and rest != "any":
        return rest
    return arm if experiment == "mixed-precision" or arm == "graph" else None
