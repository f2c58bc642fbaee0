"""Says which settings of a DataLoader keep what the model learns.

A worker is a copy of the process. It has its own copy of the dataset, sees nothing that changes
after it has started, and gets new seeds for the global generators of PyTorch, NumPy and Python.
"""

import ast
import functools
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from math import nan
from time import perf_counter, process_time
from typing import Any, NamedTuple

import torch
from torch.utils.data import SequentialSampler

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.risks import CHANGING, RANDOM, Risk
from uplift_nb._core.source import is_user_file, is_users_code
from uplift_nb._experiments import parts
from uplift_nb._experiments.borrowing import randomness
from uplift_nb._experiments.borrowing.reachable import Reachable, find_reachable, instructions
from uplift_nb._experiments.purity import syntax
from uplift_nb._experiments.purity.constants import list_cells
from uplift_nb._experiments.purity.libraries import GENERATORS
from uplift_nb._experiments.purity.workers import BY_EPOCH, risks_in_workers
from uplift_nb._frameworks.torch.experiments.loader_data import LoaderData, Settings, is_streamed
from uplift_nb._frameworks.torch.experiments.state import stop_workers

# The sample, and the comparison of two loaders, take so many batches, or stop after this long.
SAMPLE_BATCHES, SAMPLE_S = 8, 1.0
# The seed that PyTorch picks by itself has over 50 random bits. One that a person picks is short.
LARGEST_CHOSEN_SEED = 2**32
_SEEDS_TORCH = ("manual_seed", "seed_everything", "set_seed", "set_random_seed")
_OTHER_NUMBERS = "May training get other random numbers than your seed gives it now?"


class Doubt(NamedTuple):
    reason: str  # a clause
    question: str = ""  # to which a yes would settle it, unless `pure=` can
    function: str = ""  # the one that `pure=` would have to name


class Sample(NamedTuple):
    """What reading a few batches in this process showed."""

    batch_s: float = nan
    cpu_s: float = nan  # of one batch
    draws: bool = True  # from a global generator
    own_generator: str | None = None  # the name of another that it draws from


class Judge:
    """Make it while the data is borrowed, since it reads some."""

    def __init__(
        self,
        data: LoaderData,
        is_pure: Callable[[Any], bool] = lambda function: False,
        *,
        step_draws: bool = True,
    ) -> None:
        self._own, self._loader = data.own, data.source
        loader = data.source
        self.name = type(loader.dataset).__name__
        self._step_draws = step_draws
        makers = [loader.dataset, loader.collate_fn]
        self._reachable = find_reachable(makers)
        self._code = [risk for part in makers for risk in risks_in_workers(part, is_pure)]
        self._starting = risks_in_workers(loader.worker_init_fn, is_pure)
        self._sampling = risks_in_workers(next(_users_samplers(loader), None), is_pure)
        generators = [
            (_name_attribute(value, self._reachable) or name, value)
            for name, value in self._reachable
            if issubclass(type(value), (*GENERATORS, torch.Generator))
            and all(value is not shared for shared in _global_generators())
        ]
        self.sample = self._read_sample(generators)
        may_draw = any(risk.kind == RANDOM for risk in self._code)
        self.draws = self.sample.draws or may_draw
        # A draw may be too rare to show in the sample.
        suspects = (name for name, _ in generators if may_draw)
        self._generator = self.sample.own_generator or next(suspects, None)

    def doubts(self, settings: Settings) -> list[Doubt]:
        """Empty if these settings keep the data. Those that `pure=` cannot lift come first."""
        return sorted(self._doubts(settings), key=lambda doubt: not doubt.question)

    def notes(self) -> list[str]:
        if not (self._own.num_workers > 1 and is_streamed(self._loader)) or self._is_sharded:
            return []
        return [
            f"Check `{self.name}`: each of your {self._own.num_workers} workers seems to read all "
            "of it, so that every example comes that often in an epoch. Give each its share with "
            "`torch.utils.data.get_worker_info()`."
        ]

    def gives_same_batches(self, settings: Settings) -> bool:
        """A second check, on batches from all over the data. Random ones cannot be compared."""
        if self.draws:
            return True
        order = self._spread_order()
        # Workers go first, since reading in this process may change the dataset that they copy.
        more, fewer = sorted([settings, self._own], reverse=True, key=lambda s: s.num_workers)
        ours, theirs = (self._read(each, order) for each in (more, fewer))
        return all(_are_close(*pair) for pair in zip(ours, theirs, strict=False))

    def _doubts(self, new: Settings) -> Iterator[Doubt]:
        own = self._own
        moves = new.num_workers != own.num_workers
        restarts = new.persistent_workers != own.persistent_workers
        if moves:
            yield from self._doubts_of_order(max(new.num_workers, own.num_workers))
        if moves or restarts:
            yield from self._doubts_of_draws()
            harmless = {RANDOM} if restarts else {RANDOM, BY_EPOCH}
            if new.num_workers and own.num_workers and not restarts:
                harmless.add(CHANGING)  # workers of any number see the dataset as the epoch began
            yield from (_doubt(r) for r in (*self._code, *self._starting) if r.kind not in harmless)
        if restarts and self._is_seeded(torch_only=True) and self._is_torch_drawn:
            yield Doubt(
                "your program sets a seed, and with persistent workers PyTorch draws other random "
                "numbers from the second epoch on",
                _OTHER_NUMBERS,
            )
        if moves or new.depth != own.depth:  # the sampler then runs further ahead of the step
            harmless = {BY_EPOCH} if self._is_seeded() else {BY_EPOCH, RANDOM}
            yield from (_doubt(risk) for risk in self._sampling if risk.kind not in harmless)

    def _doubts_of_order(self, most_workers: int) -> Iterator[Doubt]:
        if most_workers < 2:
            return
        if is_streamed(self._loader) and not self._is_sharded:
            yield Doubt(
                f"`{self.name}` is an IterableDataset, and each worker would repeat all of it",
                f"Can `{self.name}` give each worker its own share of the data, with "
                "`get_worker_info()`, and may the order of the examples change?",
            )
        elif is_streamed(self._loader) or not getattr(self._loader, "in_order", True):
            yield Doubt(
                f"the order in which `{self.name}` is read depends on the number of workers",
                "May the examples come in another order?",
            )

    def _doubts_of_draws(self) -> Iterator[Doubt]:
        if self._generator:
            yield Doubt(
                f"each worker gets a copy of the random generator `{self._generator}`, and would "
                "repeat the same random numbers",
                f"Can `{self.name}` draw from `torch.rand` or `np.random`, which each worker seeds "
                f"anew, in place of `{self._generator}`?",
            )
        elif self.draws and self._is_seeded():
            reason = f"your program sets a seed, and `{self.name}` would get other random numbers"
            yield Doubt(reason, _OTHER_NUMBERS)

    @property
    def _is_torch_drawn(self) -> bool:
        """Each start of workers takes a number from the generator that these go on to use."""
        loader = self._loader
        sampler = getattr(loader.batch_sampler, "sampler", loader._index_sampler)
        shuffles = not (is_streamed(loader) or type(sampler) is SequentialSampler)
        return shuffles or (self._step_draws and loader.generator is None)

    @functools.cached_property
    def _is_sharded(self) -> bool:
        """A library's dataset is taken to give each worker its share."""
        names = {step.argval for code in self._reachable.codes for step in instructions(code)}
        is_users = "__iter__" in {code.co_name for code in self._reachable.codes}
        return "get_worker_info" in names or not is_users or bool(self._loader.worker_init_fn)

    def _is_seeded(self, *, torch_only: bool = False) -> bool:
        if self._loader.generator or torch.initial_seed() < LARGEST_CHOSEN_SEED:
            return True
        return not self._seeding_calls.isdisjoint(_SEEDS_TORCH + ("seed",) * (not torch_only))

    @functools.cached_property
    def _seeding_calls(self) -> set[str]:
        """The names of the calls with arguments in the script, the cells and the data's files."""
        codes = [*self._reachable.codes, *find_reachable([self._loader.worker_init_fn]).codes]
        script = getattr(sys.modules["__main__"], "__file__", None) or ""
        files = filter(is_user_file, {script, *list_cells(), *(code.co_filename for code in codes)})
        return {
            ast.unparse(node.func).rpartition(".")[2]
            for file in files
            for node in ast.walk(syntax.parse(syntax.text_of(file)))
            if isinstance(node, ast.Call) and (node.args or node.keywords)
        }

    def _spread_order(self) -> dict[str, Any]:
        """Fixes the indices of the first batches, so that no sampler draws while they are read."""
        loader = self._loader
        if is_streamed(loader):
            return {}
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        every = list(islice(loader._index_sampler, 100 * SAMPLE_BATCHES))
        return {name: every[:: max(len(every) // SAMPLE_BATCHES, 1)]}

    def _read(self, settings: Settings, order: dict[str, Any]) -> list[Any]:
        plain = settings._replace(persistent_workers=False, pin_memory=False)
        iterator = iter(plain.apply(self._loader, generator=torch.Generator(), **order))
        found, end = [], perf_counter() + SAMPLE_S
        try:
            for batch in islice(iterator, SAMPLE_BATCHES):
                found.append(batch)
                if perf_counter() > end:
                    break
        finally:
            stop_workers(iterator)
        return found

    def _read_sample(self, generators: Sequence[tuple[str, Any]]) -> Sample:
        order = self._spread_order()
        watched = [*((None, each) for each in _global_generators()), *generators]
        before = [_state(generator) for _, generator in watched]
        began, cpu_began = perf_counter(), process_time()
        try:
            count = len(self._read(self._own.with_workers(0), order))
        except UpliftError:
            raise
        except Exception:  # it works in a worker only
            return Sample()
        batch_s, cpu_s = (perf_counter() - began) / count, (process_time() - cpu_began) / count
        used = [n for (n, each), old in zip(watched, before, strict=True) if _state(each) != old]
        return Sample(batch_s, cpu_s, None in used, next(filter(None, used), None))


def _doubt(risk: Risk) -> Doubt:
    question = {
        RANDOM: _OTHER_NUMBERS,
        BY_EPOCH: f"Does `{risk.function}` read the same values in every epoch?",
    }
    return Doubt(risk.reason, question.get(risk.kind, ""), risk.function)


def _users_samplers(loader: Any) -> Iterator[Any]:
    """PyTorch's own give the same indices however far ahead they are read."""
    sampler = loader._index_sampler
    while sampler is not None:
        code = getattr(getattr(type(sampler), "__iter__", None), "__code__", None)
        if code and is_users_code(code):
            yield sampler
            return
        sampler = getattr(sampler, "sampler", None)


def _name_attribute(value: Any, reachable: Reachable) -> str | None:
    """What an object merely holds is known to `reachable` by the name of that object."""
    attributes = (getattr(owner, "__dict__", {}) for _, owner in reachable)
    return next((name for held in attributes for name, v in held.items() if v is value), None)


def _global_generators() -> list[Any]:
    return [torch.default_generator, *randomness.global_generators()]


def _state(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return pickle.dumps(generator)


def _are_close(ours: Any, theirs: Any) -> bool:
    """A worker computes on one thread, which may round differently."""
    for one, other in zip(parts.arrays_in(ours), parts.arrays_in(theirs), strict=True):
        try:
            torch.testing.assert_close(one, other, equal_nan=True)
        except AssertionError:
            return False
        except TypeError:  # an array of strings or objects
            continue
    return True
