"""The wizard's decisions: which step comes next, and what all the answers add up to."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from uplift_nb._core.edits import Fix
from uplift_nb._core.findings import Finding
from uplift_nb._core.measurements import Run
from uplift_nb._core.outcome import Outcome, Trial
from uplift_nb._core.risks import Question
from uplift_nb._core.targets import Aim, Targets
from uplift_nb._core.usage import in_use
from uplift_nb._diagnosis.trials import SMALLEST_GAIN
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._experiments.tuning import TUNED
from uplift_nb._frameworks import catalogue
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.report import Report

PICK, TARGETS, BASELINE, SYNTHETIC = "pick", "targets", "baseline", "synthetic-input"
RECOMPILES, HARDWARE, TUNE, CONFIRM, END = "recompiles", "hardware", "tune", "before-after", "end"
PROFILE = "profile"

INPUT_TESTS = ("read-vs-decode", "prefetch", "parallelism", "cache", TUNE)
HARDWARE_CAUSES = (
    *("placement", "configuration", "interconnect"),
    *("throttling", "contention", "memory"),
)

# Several steps for each call pay only where a step is this short.
SHORT_STEP_S = 0.02
# A larger batch changes what is learnt, so unless it is the fault, it has to gain this much.
WORTH_A_NEW_BATCH = 1.5
# Of settings that are nearly as fast as the best, the mildest is taken.
AS_GOOD = 0.85


@dataclass(frozen=True)
class Job:
    data: str  # its kind
    tests: frozenset[str]  # the experiments that suit it, with "tune" and "profile"
    is_keras: bool = True
    on_jax: bool = False
    is_recorded: bool = False  # the latest run trained it, and is good for a baseline
    is_legacy: bool = False  # a model of tf-keras


@dataclass(frozen=True)
class Answer:
    step: str
    result: Report | Comparison | None = None
    excuse: str = ""  # why there is no result
    fix: Fix = field(default_factory=Fix)  # applies the fastest arm
    dataset: Any = None  # one that has that fix
    question: Question | None = None  # a gain that waits for the user's word

    @property
    def arms(self) -> tuple[Outcome, ...]:
        return self.result._outcomes[1:] if isinstance(self.result, Comparison) else ()


class Remedy(NamedTuple):
    """A change that was measured to be faster."""

    answer: Answer
    values: list[Any]  # with which its experiment repeats it
    outcome: Outcome

    @property
    def step(self) -> str:
        return self.answer.step


@dataclass(frozen=True)
class Path:
    """How far the user has come. Every move gives a new one."""

    job: Job | None = None
    targets: Targets | None = None
    answers: tuple[Answer, ...] = ()

    def picked(self, job: Job) -> "Path":
        return Path(job, None, (Answer(PICK),))

    def aimed(self, targets: Targets | None) -> "Path":
        return replace(self, targets=targets).answered(Answer(TARGETS))

    def answered(self, answer: Answer) -> "Path":
        return self if self.step in (PICK, END) else replace(self, answers=(*self.answers, answer))

    def skipped(self) -> "Path":
        if self.step == TARGETS:
            return self.aimed(None)
        return self.answered(Answer(self.step, excuse="Skipped."))

    def back(self) -> "Path":
        return replace(self, answers=self.answers[:-1])

    def reopened(self, steps: Collection[str]) -> "Path":
        """These are to be run again, and so is the before and after. All other answers stay."""
        kept = (answer for answer in self.answers if answer.step not in (*steps, CONFIRM))
        return replace(self, answers=tuple(kept))

    @property
    def step(self) -> str:
        return self.route[len(self.answers)]

    @property
    def route(self) -> tuple[str, ...]:
        """The steps behind, and those ahead as far as the evidence tells."""
        return tuple(dict.fromkeys([*(answer.step for answer in self.answers), *self._wanted()]))

    def answer(self, step: str) -> Answer:
        return next((answer for answer in self.answers if answer.step == step), Answer(step))

    def result(self, step: str) -> Any:
        return self.answer(step).result

    @property
    def causes(self) -> list[Finding]:
        """Those of the baseline that are worth treating, the one that costs most time first."""
        return by_cost(self._findings())

    @property
    def step_s(self) -> float:
        baseline = self.result(BASELINE)
        return (baseline and baseline.to_dict()["steps"]["median_s"]) or 0.0

    @property
    def is_input_bound(self) -> bool:
        causes = self.causes
        suspected = any(finding.cause == "input" for finding in causes)
        arm = next((o for o in self.answer(SYNTHETIC).arms if o.name == "synthetic"), None)
        # Repeated batches have few shapes, so they also cure recompiles.
        if arm is None or any(finding.cause == "retracing" for finding in causes):
            return suspected
        if arm.verdict == "faster" and arm.speedup >= SMALLEST_GAIN:
            return suspected or not causes or arm.speedup >= (causes[0].estimated_speedup or 1)
        return (
            suspected and arm.verdict in ("inconclusive", "failed") and not arm.high < SMALLEST_GAIN
        )

    @property
    def candidates(self) -> list[Remedy]:
        """What the tests have found, in their order. These are to be measured together."""
        found = [remedy for a in self.answers if (remedy := remedy_of(a, self.job))]
        found = [remedy for remedy in found if remedy.step == TUNE or not remedy.answer.question]
        others = [remedy for remedy in found if remedy.step != "batch-size"]
        if any(finding.experiment == "batch-size" for finding in self.causes):
            is_new_batch = len(others) < len(found)
        else:
            # It would only spread the cost of a fault, whose own fix keeps what is learnt.
            is_sound = not others and all(each.severity != "problem" for each in self.causes)
            is_new_batch = is_sound and any(r.outcome.speedup >= WORTH_A_NEW_BATCH for r in found)
        # A larger batch and several steps for each call save the same fixed cost.
        return [r for r in found if r.step != "steps-per-execution"] if is_new_batch else others

    @property
    def remedies(self) -> list[Remedy]:
        """Without the settings that lost when they were timed again. `tune` has its own proof."""
        lost = any(arm.verdict in ("same", "slower") for arm in self.answer(CONFIRM).arms)
        return [remedy for remedy in self.candidates if remedy.step == TUNE or not lost]

    @property
    def asking(self) -> Answer | None:
        return next((answer for answer in self.answers if answer.question), None)

    @cached_property
    def verdict(self) -> Report | None:
        """The baseline's, held against the experiments since."""
        baseline: Report | None = self.result(BASELINE)
        if baseline is None:
            return None
        trials = tuple(
            Trial(answer.step, answer.arms, True)
            for answer in self.answers
            if answer.step in catalogue.NAMES
            and isinstance(answer.result, Comparison)
            and answer.result._tone != "unknown"
        )
        runs = [replace(run, trials=run.trials + trials) for run in baseline._runs]
        return Report(judge(runs), Aim(self.targets))

    def _wanted(self) -> Iterator[str]:
        yield from (PICK, TARGETS, BASELINE)
        if job := self.job:
            views = (RECOMPILES, HARDWARE) if self.result(BASELINE) else ()
            yield from (step for step in self._tests(job) if step in (*job.tests, *views))
        if any(remedy.step != TUNE for remedy in self.candidates):
            yield CONFIRM
        yield END

    def _tests(self, job: Job) -> Iterator[str]:
        """Those for each cause in turn, and then those that any job may gain from."""
        for_input = (SYNTHETIC, *INPUT_TESTS * self.is_input_bound)
        for finding in self.causes:
            yield from for_input if finding.cause == "input" else ()
            yield from [RECOMPILES] * (finding.cause == "retracing")
            yield from [HARDWARE] * (finding.cause in HARDWARE_CAUSES)
            if finding.cause not in ("input", "memory") and finding.experiment:
                yield finding.experiment
        yield from for_input
        if self.is_input_bound and not job.tests.isdisjoint(INPUT_TESTS):
            return
        yield RECOMPILES
        # While the step recompiles, any other test would mostly time the compiler.
        if not any(finding.cause == "retracing" for finding in self.causes):
            asked_for = {finding.experiment for finding in self._findings()}
            yield from ["callbacks"] * ("callbacks" in asked_for)
            yield from (PROFILE, "batch-size")
            yield from ["graph"] if "graph" in asked_for else ["xla"] * (not self._holds_python)
            is_short = "graph" not in asked_for and self.step_s < SHORT_STEP_S
            yield from ["steps-per-execution"] * is_short
            yield from ["mixed-precision"] * any(map(in_use, self._runs))
        yield HARDWARE

    @property
    def _holds_python(self) -> bool:
        """XLA cannot compile such a step."""
        return any(part.kind == "python" for run in self._runs for part in run.step_parts)

    @property
    def _runs(self) -> Sequence[Run]:
        baseline = self.result(BASELINE)
        return baseline._runs if baseline else ()

    def _findings(self) -> list[Finding]:
        baseline = self.result(BASELINE)
        return baseline.findings if baseline else []


def by_cost(findings: Sequence[Finding]) -> list[Finding]:
    """The problems, and advice that would save real time. Dangers that cost none come last."""
    worth = [
        finding
        for finding in findings
        if finding.severity == "problem" or (finding.estimated_speedup or 1) >= SMALLEST_GAIN
    ]
    return sorted(worth, key=lambda finding: -(finding.estimated_speedup or 1))


def remedy_of(answer: Answer, job: Job | None) -> Remedy | None:
    """None for an experiment whose arms are no settings of the user's, or are left to `tune`."""
    if not (isinstance(answer.result, Comparison) and answer.result._tone == "gain"):
        return None
    if answer.step == TUNE:
        return Remedy(answer, [], next(arm for arm in answer.arms if arm.name == TUNED))
    faster = [
        Remedy(answer, [value], arm)
        for arm in answer.arms
        if arm.verdict == "faster"
        and arm.speedup >= SMALLEST_GAIN
        and (value := _value_of(answer.step, arm, job)) is not None
    ]
    if not faster:
        return None
    best = max(faster, key=lambda remedy: remedy.outcome.speedup)
    if answer.step == "callbacks":  # each one that is slow has to go
        return best._replace(values=[remedy.values[0] for remedy in faster])
    # Arms come mildest first.
    return next(r for r in faster if r.outcome.speedup >= AS_GOOD * best.outcome.speedup)


def _value_of(experiment: str, arm: Outcome, job: Job | None) -> Any:
    first, _, rest = arm.name.partition(" ")
    if experiment == "batch-size" or (experiment == "parallelism" and job and job.data == "loader"):
        return int(rest)
    if experiment == "steps-per-execution":
        return int(first)
    if experiment == "xla":
        return rest == "on"
    if experiment == "callbacks":
        return arm.without_callback or None
    return arm.name if experiment == "mixed-precision" or arm.name == "graph" else None
