"""Searches a DataLoader's settings, and then proves the winner in rounds of its own."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, isnan
from statistics import median
from typing import Any

import torch

from uplift_nb._core import units
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.risks import ask_if_pure
from uplift_nb._experiments.arms import BASELINE, Arm, Budget, Plan, StopRule
from uplift_nb._experiments.errors import training_failed
from uplift_nb._experiments.harness import Harness
from uplift_nb._experiments.purity.workers import is_vouched_for
from uplift_nb._experiments.rounds import compare
from uplift_nb._experiments.search import WORTH_A_CHANGE, best_of
from uplift_nb._experiments.tuning import TUNED, Offer, Tuned, conclude
from uplift_nb._frameworks.torch.experiments.judge import Doubt, Judge
from uplift_nb._frameworks.torch.experiments.loader_data import Settings
from uplift_nb._frameworks.torch.experiments.loader_fix import write_code, write_fix
from uplift_nb._frameworks.torch.experiments.plans import arm_of, loader_of
from uplift_nb._samplers.cgroups import cpu_quota
from uplift_nb._samplers.host import usable_cores

# The parts of the spare time that the search for workers, and each later search, may take.
WORKERS_SHARE, LATER_SHARE = 0.55, 0.5
# This part of the budget is kept for the proof.
PROOF_SHARE = 0.35
MOST_WORKERS = 32
# Around the number of workers that should keep up with the step, these multiples are tried.
MULTIPLES = (0.25, 0.5, 1, 1.5, 2)
DEEPER = (4, 8)  # prefetch factors, which help where some batches take far longer than others
# A loader keeps up if training takes less than this many times as long as the step alone.
KEEPS_UP = 1.1
WORTH_AN_ARGUMENT = 0.05  # the gain for which one more setting is changed
STEP_PROBE_S = 0.2


@dataclass(frozen=True)
class Candidate:
    changes: Sequence[str]
    assumes: str = ""
    fills_cache: bool = False


def tune(harness: Harness, pure: Sequence[Any], namespace: Mapping[str, Any]) -> Tuned:
    data, loader = loader_of(harness), harness.job.data.value
    _require_known(pure, harness)
    harness.context.announce("timing the loader and the step, and checking what may change")
    step_s, step_draws = _probe_step(harness)
    judge = Judge(data, functools.partial(is_vouched_for, pure=pure), step_draws=step_draws)
    needed = _workers_needed(judge, step_s, data.length)
    search = _Search(harness, lambda settings: not judge.doubts(settings), step_s)
    notes, vetoes = judge.notes(), []
    best = search.run(needed)
    if best.num_workers != data.own.num_workers and not judge.gives_same_batches(best):
        vetoes.append("Another number of workers was faster, but it gave other batches.")
        best = data.own

    def describe(settings: Settings) -> Candidate:
        return Candidate([f"`{change}`" for change in settings.spelled_against(data.own)])

    arms = [harness.baseline(), *([arm_of(harness, TUNED, best)] if best != data.own else [])]
    offers = []
    bolder = best.with_workers(max(needed, best.num_workers))
    bolder = bolder if judge.doubts(bolder) else bolder._replace(persistent_workers=True)
    if obstacle := data.obstacle(bolder):
        notes.append(f"{units.count(bolder.num_workers, 'worker')} could not be tried: {obstacle}")
    elif doubts := judge.doubts(bolder):
        offers.append(_offer(doubts, describe(bolder)))
        arms.append(arm_of(harness, offers[0].arm, bolder, offers[0].note))
    outcomes = compare(Plan(arms), harness.context)

    tuned = conclude(
        describe(best), offers, outcomes, notes, vetoes, is_thorough=search.is_thorough
    )
    if tuned.tone != "gain":
        return tuned
    code = write_code(loader, best, namespace)
    fix = write_fix(loader, best, namespace, code)
    return replace(tuned, dataset=best.apply(loader), code=code, fix=fix)


class _Search:
    def __init__(
        self, harness: Harness, is_safe: Callable[[Settings], bool], step_s: float
    ) -> None:
        self.is_thorough = True
        self._harness, self._data = harness, loader_of(harness)
        self._is_safe = is_safe
        self._step_s = step_s
        self._arms: dict[Settings, Arm] = {}

    def run(self, needed: int) -> Settings:
        own, length = self._data.own, self._data.length
        most = min(MOST_WORKERS, length or MOST_WORKERS)
        counts = {min(ceil(needed * multiple), most) for multiple in MULTIPLES}
        # Where few are needed, starting them may cost more than they gain.
        counts |= {own.num_workers} | ({0} if needed * min(MULTIPLES) < 1 else set())
        field = [self._with_workers(count) for count in sorted(counts)]
        if not any(self._is_allowed(each) for each in field if each.num_workers > own.num_workers):
            field.append(self._with_workers(own.num_workers or 1))  # one worker keeps any order
        best = self._race([own, *field], WORKERS_SHARE)
        while best.num_workers == max(counts) < most and best != own:
            counts.add(min(2 * best.num_workers, most))
            best = self._race([best, self._with_workers(max(counts))], LATER_SHARE)
        milder = best._replace(persistent_workers=own.persistent_workers)
        deeper = [best._replace(prefetch_factor=n) for n in DEEPER if 0 < best.depth < n]
        if self._arm(best).step_s < KEEPS_UP * self._step_s:
            deeper = []
        if best.num_workers:
            best = self._race([milder, best, *deeper], LATER_SHARE, best, WORTH_AN_ARGUMENT)
        if self._harness.job.model.backend.has_accelerator():
            best = self._race([best, best._replace(pin_memory=not best.pin_memory)], LATER_SHARE)
        return best

    def _with_workers(self, count: int) -> Settings:
        plain = self._data.own.with_workers(count)
        lasting = plain._replace(persistent_workers=bool(count))
        return lasting if self._is_safe(lasting) else plain

    def _is_allowed(self, settings: Settings) -> bool:
        return self._is_safe(settings) and not self._data.obstacle(settings)

    def _race(
        self,
        field: Iterable[Settings],
        share: float,
        leader: Settings | None = None,
        lead: float = WORTH_A_CHANGE,
    ) -> Settings:
        """The field is in order of preference. Its first, or `leader`, is known to work."""
        field = list(filter(self._is_allowed, dict.fromkeys(field)))
        leader, budget = leader or field[0], self._harness.context.budget
        if len(field) < 2:
            return leader
        if budget.left_s <= PROOF_SHARE * budget.seconds:
            self.is_thorough = False
            return leader
        arms = [self._arm(each) for each in field]
        # Starting many workers can be slow, and must not take the time that the proof needs.
        spare = Budget(budget.left_s - PROOF_SHARE * budget.seconds)
        context = replace(self._harness.context, budget=spare)
        winner = best_of(arms, context, share * spare.seconds, lead)
        self.is_thorough &= all(arm.costs or arm.failure is not None for arm in arms)
        return field[arms.index(winner)] if winner.costs else leader

    def _arm(self, settings: Settings) -> Arm:
        if settings not in self._arms:
            name = ", ".join(settings.spelled_against(self._data.own)) or BASELINE
            self._arms[settings] = arm_of(self._harness, name, settings)
        return self._arms[settings]


def _probe_step(harness: Harness) -> tuple[float, bool]:
    """The time of a step on batches from memory, and whether it draws from PyTorch's generator."""
    budget, before = harness.context.budget, torch.get_rng_state()
    rule = StopRule(STEP_PROBE_S, 2, lambda: not budget.left_s)
    try:
        timing = harness.trainer.run(harness.data.first.repeated(), rule)
    except Exception as error:
        raise training_failed(error) from error
    return median(timing.steps_s or [budget.seconds]), not torch.equal(
        before, torch.get_rng_state()
    )


def _workers_needed(judge: Judge, step_s: float, length: int | None) -> int:
    """Enough to keep up with the step, as far as there are cores for the part that computes."""
    quota, sample = cpu_quota(), judge.sample
    cores = min(len(usable_cores()), quota.cores if quota else inf)
    if isnan(sample.batch_s):
        return ceil(cores)
    by_cores = cores * max(sample.batch_s / max(sample.cpu_s, 1e-9), 1)
    return min(ceil(min(sample.batch_s / step_s, by_cores)), MOST_WORKERS, length or MOST_WORKERS)


def _offer(doubts: Sequence[Doubt], candidate: Candidate) -> Offer:
    note = f"not applied, since {doubts[0].reason}."
    if doubts[0].question:
        return Offer("advice", candidate, doubts[0].question, note)
    functions = list(dict.fromkeys(doubt.function for doubt in doubts))
    return Offer("advice: if pure", candidate, ask_if_pure(functions), note, functions)


def _require_known(pure: Sequence[Any], harness: Harness) -> None:
    reachable = harness.job.data.reachable
    names = {code.co_name for code in reachable.codes} | {name for name, _ in reachable}
    for _, value in reachable:
        kind = type(value).__name__
        # The `__getattr__` of other objects, such as a dict of settings, may raise anything.
        names.add(getattr(value, "__name__", kind) if callable(value) else kind)
    for entry in pure:
        if isinstance(entry, str) and not names.issuperset(entry.split(".")):
            raise UpliftError(f"The DataLoader has no function or class `{entry}` to call pure.")
