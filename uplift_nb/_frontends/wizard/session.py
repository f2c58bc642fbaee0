"""One walk through the wizard: it does the work that each move asks for."""

import keyword
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from math import inf
from typing import Any

from uplift_nb._api import experimenting, process, profiling
from uplift_nb._api.progress import Show
from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.risks import Question
from uplift_nb._core.targets import Aim, Targets
from uplift_nb._diagnosis.pooling import pooled
from uplift_nb._diagnosis.verdict import has_enough_steps, judge
from uplift_nb._experiments import interrupts
from uplift_nb._experiments.errors import describe_error
from uplift_nb._frameworks.keras_versions import is_legacy
from uplift_nb._frontends.wizard import guide, script
from uplift_nb._frontends.wizard.choices import Choices, Picked
from uplift_nb._frontends.wizard.guide import FasterSetting, Job, Path
from uplift_nb._recorder.assemble import assemble
from uplift_nb._views.comparison import Comparison, Tuning
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card

# For each target that can be set: its label, and the scale of what is typed.
TARGET_FIELDS = {
    "speedup": ("Times as fast as now, at least", 1.0),
    "examples_per_s": ("Examples a second, at least", 1.0),
    "p95_s": ("Slow steps (p95), at most, in ms", 1e-3),
}

_INTERRUPTED = Card(
    "Interrupted",
    "That test was cancelled. Your model is as it was, and the earlier results are kept.",
)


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
        self._namespace = namespace
        self._asked_about: str | None = None
        self._pure: list[str] = []  # the functions that the user has vouched for

    def attempt(self, move: Callable[[], object]) -> bool:
        self.trouble, self.notice = None, ""
        try:
            with interrupts.deferred():
                move()
        except KeyboardInterrupt:
            self.trouble = _INTERRUPTED
        except Exception as error:
            self.trouble = Card("That did not work", describe_error(error))
        return self.trouble is None

    def pick(self, model: str, data: str | None) -> None:
        self.names, self._pure = (model, data), []
        self.choices.look()  # "the last run" is the one at this moment
        picked = self._picked()
        choice = experimenting.choose_job(picked.model, picked.data)
        is_recorded = choice.same_model and choice.same_data
        is_recorded = is_recorded and has_enough_steps(assemble(process.session.last_job.log, 0.0))
        is_keras, is_jax = choice.model.kind == "fit", choice.model.backend.name == "JAX"
        job = Job(choice.data.kind, is_keras, is_jax, is_recorded)
        job = replace(job, is_legacy=is_legacy(choice.model.value))
        self.path = self.path.picked(job)

    def aim(self, typed: Mapping[str, str]) -> None:
        values = {}
        for name, words in typed.items():
            label, scale = TARGET_FIELDS[name]
            if words.strip():
                values[name] = _number(label, words) * scale
        self.path = self.path.aimed(Targets(**values) if values else None)

    def skip(self) -> None:
        self.path = self.path.skipped()

    def back(self) -> None:
        self.path = self.path.back()
        if self.path.step == guide.PICK:
            self.choices.look()

    def run(self, show: Show | None) -> None:
        """With no `show`, progress appears as it does for an experiment."""
        step = self.path.step
        interrupts.check()
        try:
            self.path = self.path.answered(self._result(step, show))
        except UpliftError as refusal:
            # The first two show whether the job trains at all. A later one may just not suit it.
            if step in (guide.BASELINE, guide.SYNTHETIC):
                raise
            self.path = self.path.answered(None, f"Not run. {refusal}")

    def say_yes(self, show: Show | None) -> None:
        """Answers the last screen's question, and repeats the test that asked it."""
        self._pure += self.question.functions if self.question else ()
        self.back()
        self.run(show)

    @property
    def tuning(self) -> Tuning | None:
        """The change that was measured to be faster, and is known to keep the data."""
        found = self.path.last_tuning
        return found if found and found.comparison._tone == "gain" else None

    @property
    def question(self) -> Question | None:
        found = self.path.last_tuning
        return found.comparison._question if found else None

    def unused_name(self) -> str:
        names = ("tuned_ds", *(f"tuned_ds{number}" for number in range(2, 1000)))
        return next(name for name in names if name not in self._namespace)

    def keep(self, name: str) -> None:
        """A name that is taken has to be asked for twice in a row."""
        name, dataset = name.strip(), self.tuning and self.tuning.dataset
        if not name.isidentifier() or keyword.iskeyword(name):
            raise UpliftError(f"{name!r} cannot be the name of a variable.")
        asked, self._asked_about = self._asked_about, None
        if self._namespace.get(name, dataset) is not dataset and asked != name:
            self._asked_about = name
            self.notice = f"`{name}` is in use. Press again to replace it, or choose another name."
        else:
            self._namespace[name] = dataset
            self.notice = f"`{name}` now holds the faster dataset. Train on it in place of yours."

    def _picked(self) -> Picked:
        return self.choices.get(*self.names)

    def _baseline_aim(self) -> Aim:
        """A speedup is over the baseline itself."""
        return Aim(self.path.targets and replace(self.path.targets, speedup=None))

    def _recorded(self) -> Report:
        run = assemble(process.session.last_job.log, 0.0)
        return Report(judge([replace(run, trials=())]), self._baseline_aim())

    def _result(self, step: str, show: Show | None) -> Report | Comparison | Tuning:
        path, budget_s = self.path, script.lines(self.path, step).budget_s
        if step in (guide.RECOMPILES, guide.HARDWARE):
            baseline: Report = path.result(guide.BASELINE)
            return baseline
        picked = self._picked()
        job = picked.model, picked.data
        if step == guide.BASELINE and path.job and path.job.is_recorded:
            return self._recorded()
        if step == guide.BASELINE:
            passes = experimenting.baseline(*job, budget_s, show)
            return Report(judge(pooled(passes, lambda _: True)), self._baseline_aim())
        if step == guide.PROFILE:
            verdict = path.result(guide.BASELINE)
            return profiling.profile(*job, None, verdict and verdict._diagnosis, show, budget_s)
        if step == guide.TUNE:
            return experimenting.tune(*job, budget_s, picked.namespace, self._pure, show)
        if step == guide.CONFIRM and path.setting:
            return self._confirmed(path.setting, picked, budget_s, show)
        return experimenting.experiment(step, *job, None, budget_s, show)

    def _confirmed(
        self, setting: FasterSetting, picked: Picked, budget_s: float, show: Show | None
    ) -> Tuning:
        job = picked.model, picked.data
        comparison = experimenting.experiment(
            setting.experiment, *job, [setting.value], budget_s, show
        )
        facts, choice = self.path.job or Job("arrays"), experimenting.choose_job(*job)
        names = {id(value): name for name, value in picked.namespace.items() if name[0] != "_"}
        dataset = None
        code = script.code_for(
            setting, facts, names.get(id(choice.model.value)), names.get(id(choice.data.value))
        )
        if setting.experiment == "parallelism" and comparison._tone == "gain" and not self._pure:
            return _asking_about_workers(
                choice.data.value, Tuning(dataset=None, code=code, comparison=comparison)
            )
        if setting.experiment == "batch-size" and facts.data == "pipeline":
            dataset, code = experimenting.rebatch(*job, setting.value, picked.namespace)
        return Tuning(dataset=dataset, code=code, comparison=comparison)


def _asking_about_workers(loader: Any, tuning: Tuning) -> Tuning:
    """Its code is held back while it is not known whether the loader can run in threads."""
    from uplift_nb._frameworks.keras.experiments.plans import workers_question

    if (asked := workers_question(loader)) is None:
        return tuning
    outcomes = tuning.comparison._outcomes
    text = f"{asked} Then {units.speedup(outcomes[1].speedup)}, with `{outcomes[1].name}`."
    question = Question(
        text, f"If so, give the loader {outcomes[1].name}.", (type(loader).__name__,)
    )
    headline = Card("One question", "More workers are faster, but not shown to keep the data.")
    comparison = Comparison("unknown", headline, outcomes, (), _question=question)
    return replace(tuning, code="", comparison=comparison)


def _number(label: str, words: str) -> float:
    try:
        if 0 < (number := float(words)) < inf:
            return number
    except ValueError:
        pass
    raise UpliftError(f'"{label}" needs a number above 0, not {words!r}.')
