"""One walk through the wizard: it does the work that each move asks for."""

import keyword
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from typing import Any

from uplift_nb._api import combining, experimenting, process, profiling
from uplift_nb._api.progress import Show
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.risks import Question
from uplift_nb._core.targets import Aim
from uplift_nb._diagnosis.pooling import pooled
from uplift_nb._diagnosis.verdict import has_enough_steps, judge
from uplift_nb._experiments import interrupts
from uplift_nb._experiments.errors import describe_error
from uplift_nb._experiments.job import Job as BorrowedJob
from uplift_nb._experiments.tuning import FIRST_EPOCH
from uplift_nb._frameworks import catalogue
from uplift_nb._frameworks.keras_versions import is_legacy
from uplift_nb._frontends.wizard import guide, script
from uplift_nb._frontends.wizard.choices import Choices, Picked
from uplift_nb._frontends.wizard.guide import Answer, Job, Path, Remedy
from uplift_nb._frontends.wizard.identity import Identity
from uplift_nb._frontends.wizard.settings import Subject, fix_for
from uplift_nb._recorder.assemble import assemble
from uplift_nb._views.comparison import Comparison
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card

# "Measure for longer" gives the tests this many times as long, each time that it is pressed.
LONGER = 3

_INTERRUPTED = Card(
    "Interrupted",
    "That test was cancelled. Your model is as it was, and the earlier results are kept.",
)


class _JobChanged(Exception):
    """No test may run, since its result would not go with the earlier ones."""


class Session:
    """No move raises. What went wrong is in `trouble`, and the path is where it was."""

    def __init__(self, namespace: MutableMapping[str, Any]) -> None:
        self.path = Path()
        self.choices = Choices(namespace)
        self.names: tuple[str, str | None] = (
            self.choices.models[0],
            next(iter(self.choices.data), None),
        )
        self.trouble: Card | None = None
        self.notice = ""
        self.has_job_changed = False
        self.stretches: dict[str, int] = {}  # of the steps that were given more time
        self._namespace = namespace
        self._identity: Identity | None = None
        self._asked_about: str | None = None
        self._pure: list[str] = []  # the functions that the user has vouched for

    def attempt(self, move: Callable[[], object]) -> bool:
        self.trouble, self.notice = None, ""
        try:
            with interrupts.deferred():
                move()
        except KeyboardInterrupt:
            self.trouble = _INTERRUPTED
        except _JobChanged:
            return False
        except Exception as error:
            self.trouble = Card("That did not work", describe_error(error))
        return self.trouble is None

    def pick(self, model: str, data: str | None) -> None:
        picked = self.choices.get(model, data)
        job = experimenting.choose_job(picked.model, picked.data)
        self.path = self.path.picked(_facts_of(job))
        self.names, self._identity, self.has_job_changed = (model, data), Identity(job), False
        self._pure, self.stretches = [], {}

    def check_job(self) -> bool:
        """Notes whether the chosen names now stand for another job. Training alone changes none."""
        try:
            picked = self._picked()
            job = experimenting.choose_job(picked.model, picked.data)
            is_same = self._identity is not None and self._identity.is_of(job)
        except UpliftError:
            is_same = False
        self.has_job_changed = bool(self.path.answers) and not is_same
        return self.has_job_changed

    def follow_job(self) -> None:
        """Begins again with the job as it is now, and with the same targets."""
        targets = self.path.targets
        try:
            self.pick(*self.names)
        except UpliftError:
            self.path, self.has_job_changed = Path(), False
            self.choices.look()
            raise
        self.path = self.path.aimed(targets)

    def skip(self) -> None:
        self.path = self.path.skipped()

    def skip_the_rest(self) -> None:
        while self.path.step != guide.END:
            self.skip()

    def back(self) -> None:
        self.path = self.path.back()
        if self.path.step == guide.PICK:
            self.has_job_changed = False
            self.choices.look()

    def run(self, show: Show | None) -> None:
        """With no `show`, progress appears as it does for an experiment."""
        step = self.path.step
        interrupts.check()
        self._require_same_job()
        try:
            self.path = self.path.answered(self._answer(step, show))
        except UpliftError as refusal:
            # These two show whether the job trains at all. Another may just not suit it.
            if step in (guide.BASELINE, guide.SYNTHETIC):
                raise
            self.path = self.path.answered(Answer(step, excuse=f"Not run. {refusal}"))

    def say_yes(self, run: Callable[[], None]) -> None:
        """Answers the last screen's question, and repeats the test that asked it."""
        if (asking := self.path.asking) and asking.question:
            self._pure += asking.question.functions
            self._repeat([asking.step], run)

    def measure_longer(self, steps: list[str], run: Callable[[], None]) -> None:
        self.stretches |= {step: LONGER * self.stretches.get(step, 1) for step in steps}
        self._repeat(steps, run)

    def lines(self, step: str) -> script.Lines:
        return script.lines(self.path, step, self.stretches.get(step, 1))

    @property
    def dataset(self) -> Any:
        """One that has all the fixes to the data, if there are any."""
        found = (remedy.answer.dataset for remedy in reversed(self.path.remedies))
        return next((dataset for dataset in found if dataset is not None), None)

    def unused_name(self) -> str:
        names = ("tuned_ds", *(f"tuned_ds{number}" for number in range(2, 1000)))
        return next(name for name in names if name not in self._namespace)

    def keep(self, name: str) -> None:
        """A name that is taken has to be asked for twice in a row."""
        name, dataset = name.strip(), self.dataset
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UpliftError(f"{name!r} cannot be the name of a variable.")
        asked, self._asked_about = self._asked_about, None
        if self._namespace.get(name, dataset) is not dataset and asked != name:
            self._asked_about = name
            self.notice = f"`{name}` is in use. Press again to replace it, or choose another name."
        else:
            self._namespace[name] = dataset
            self.notice = f"`{name}` now holds the faster dataset. Train on it in place of yours."

    def _repeat(self, steps: list[str], run: Callable[[], None]) -> None:
        """If that is cut short, the results that it was to replace stay."""
        self._require_same_job()
        before, self.path = self.path, self.path.reopened(steps)
        try:
            while self.path.step != guide.END and (
                before.step == guide.END or self.path.step in steps
            ):
                run()
        except BaseException:
            self.path = before
            raise

    def _require_same_job(self) -> None:
        if self.check_job():
            raise _JobChanged

    def _picked(self) -> Picked:
        return self.choices.get(*self.names)

    def _answer(self, step: str, show: Show | None) -> Answer:
        path, picked, budget_s = self.path, self._picked(), self.lines(step).budget_s
        model, data = picked.model, picked.data
        if step in (guide.RECOMPILES, guide.HARDWARE):
            return Answer(step, path.result(guide.BASELINE))
        if step == guide.BASELINE:
            return Answer(step, self._baseline(picked, budget_s, show))
        if step == guide.PROFILE:
            verdict = path.result(guide.BASELINE)
            diagnosis = verdict and verdict._diagnosis
            return Answer(step, profiling.profile(model, data, None, diagnosis, show, budget_s))
        if step == guide.TUNE:
            tuning = experimenting.tune(model, data, budget_s, picked.namespace, self._pure, show)
            found = tuning.comparison
            return Answer(step, found, "", tuning._fix, tuning.dataset, found._question)
        tuned = next((remedy for remedy in path.candidates if remedy.step == guide.TUNE), None)
        if step == guide.CONFIRM:
            return Answer(step, self._together(picked, tuned, budget_s, show))
        if tuned and step not in (guide.SYNTHETIC, *guide.INPUT_TESTS):
            picked = replace(picked, data=tuned.answer.dataset)
            result = combining.experiment_on(picked.data, step, model, data, budget_s, show)
        else:
            result = experimenting.experiment(step, model, data, None, budget_s, show)
        if remedy := guide.remedy_of(Answer(step, result), path.job):
            return self._with_fix(remedy, picked, is_tuned=bool(tuned))
        return Answer(step, result)

    def _baseline(self, picked: Picked, budget_s: float, show: Show | None) -> Report:
        # A speedup is over the baseline itself.
        aim = Aim(self.path.targets and replace(self.path.targets, speedup=None))
        if _facts_of(experimenting.choose_job(picked.model, picked.data)).is_recorded:
            run = assemble(process.session.last_job.log, 0.0)
            return Report(judge([replace(run, trials=())]), aim)
        budget_s = budget_s or script.STEPS[guide.BASELINE].budget_s
        passes = experimenting.baseline(picked.model, picked.data, budget_s, show)
        return Report(judge(pooled(passes, lambda _: True)), aim)

    def _together(
        self, picked: Picked, tuned: Remedy | None, budget_s: float, show: Show | None
    ) -> Comparison:
        settings = {r.step: r.values for r in self.path.candidates if r.step != guide.TUNE}
        arms = tuned.answer.arms if tuned else ()
        return combining.measure_together(
            *(picked.model, picked.data, settings, budget_s, show),
            tuned=tuned and tuned.answer.dataset,
            first_epoch=next((arm for arm in arms if arm.name == FIRST_EPOCH), None),
        )

    def _with_fix(self, remedy: Remedy, picked: Picked, *, is_tuned: bool) -> Answer:
        job, baseline = experimenting.choose_job(picked.model, picked.data), self.path.verdict
        names = {id(value): name for name, value in picked.namespace.items() if name[:1] != "_"}
        subject = Subject(
            _facts_of(job),
            names.get(id(job.model.value)),
            names.get(id(job.data.value)),
            [
                cost.source
                for run in (baseline._runs if baseline else ())
                for cost in run.host_costs
            ],
        )
        answer = replace(remedy.answer, fix=fix_for(remedy.step, remedy.values, subject))
        if remedy.step == "parallelism":
            return replace(answer, question=self._ask_about_workers(job.data.value, remedy))
        if remedy.step == "batch-size" and job.data.kind == "pipeline":
            [size] = remedy.values
            dataset, fix = combining.rebatch(picked.model, picked.data, size, picked.namespace)
            # Two diffs of one cell would each undo the other.
            fix = answer.fix if is_tuned else replace(fix, notes=(*fix.notes, *answer.fix.notes))
            return replace(answer, dataset=dataset, fix=fix)
        return answer

    def _ask_about_workers(self, loader: Any, remedy: Remedy) -> Question | None:
        """Its fix is held back while it is not known whether the loader can run in threads."""
        from uplift_nb._frameworks.keras.experiments.plans import workers_question

        name, arm = type(loader).__name__, remedy.outcome
        if name in self._pure or (asked := workers_question(loader)) is None:
            return None
        text = f"{asked} Then training is {arm.pace}, with `{arm.name}`."
        return Question(text, f"If so, give the loader {arm.name}.", (name,))


def _facts_of(job: BorrowedJob) -> Job:
    is_recorded = job.same_model and job.same_data
    is_recorded = is_recorded and has_enough_steps(assemble(process.session.last_job.log, 0.0))
    is_keras, backend = job.model.kind == "fit", job.model.backend.name
    is_of_keras_2 = is_legacy(job.model.value)
    suits = {
        guide.PROFILE: backend == "TensorFlow",
        "xla": backend == "TensorFlow",
        "callbacks": is_keras and is_recorded,
        "batch-size": job.data.kind != "loader",
        "mixed-precision": not is_of_keras_2,
    }
    tests = [name for name in (*catalogue.NAMES, guide.TUNE) if catalogue.can_run(name, job)]
    suitable = frozenset(name for name in (*tests, guide.PROFILE) if suits.get(name, True))
    return Job(job.data.kind, suitable, is_keras, backend == "JAX", is_recorded, is_of_keras_2)
