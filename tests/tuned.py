"""The changes that `tune` may make to a pipeline, without the race that chooses among them."""

from uplift_nb._experiments.arms import Budget, Context
from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import PipelineData
from uplift_nb._frameworks.tensorflow.experiments.tuning.candidates import Candidates, Recipe
from uplift_nb._frameworks.tensorflow.experiments.tuning.probe import Probe
from uplift_nb._frameworks.tensorflow.tfdata.elements import are_same
from uplift_nb._frameworks.tensorflow.tfdata.judge import Judge
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.verifying import checked_code
from uplift_nb._samplers.meter import MachineMeter

EVERYTHING = Recipe(calls=8, shuffles_early=True, batches_early=True, caches=True)


def candidates_of(dataset, pure=(), *, is_timed=False, has_second_check=True, budget_s=60):
    data = PipelineData(read(dataset), Context(Budget(budget_s), MachineMeter()), None, None)
    probe = Probe(data, Budget(budget_s))
    if not is_timed:
        probe.is_costly = probe.waits = lambda node: True  # so that every stage is changed
    if not has_second_check:
        probe.is_inconsistent = lambda node: False
    return Candidates(data, Judge(data.tree, pure), probe, is_jittery=False)


def changes(dataset, recipe=EVERYTHING, **options):
    return " | ".join(candidates_of(dataset, **options).made(recipe).changes)


def pasted(tree, dataset, names):
    text = checked_code(tree, dataset, names)
    names = dict(names)
    exec(text, names)
    return text, names[text.partition(" = (\n")[0].rpartition("\n")[2]]


def expect_same(ours, theirs):
    assert len(ours) == len(theirs)
    assert are_same(ours, theirs)
