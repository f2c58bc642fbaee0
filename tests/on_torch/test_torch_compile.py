"""Recompiles are named with their guard, and watching changes nothing that is compiled."""

import time
import warnings
from dataclasses import replace

import made_up
import pytest
import torch
from naming import is_named
from torch_jobs import WIDTH, only_run, recorded, stepper, table

import uplift_nb
from uplift_nb._core.measurements import Compile
from uplift_nb._core.source import Source
from uplift_nb._frameworks.torch.compiles import explain


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Tagged(torch.nn.Linear):
    def forward(self, x, tag=""):
        return super().forward(x) * (1 + len(tag))


def test_a_python_value_is_named_but_not_kept():
    model = torch.compile(Tagged(WIDTH, 1), backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def job():
        for number, (x, _) in enumerate(table(25)):
            model(x, f"secret {number}").sum().backward()
            optimizer.step()

    recording = recorded(job)
    compiles = recording._runs[0].compiles
    assert [(e.cause, e.argument) for e in compiles] == [("first", None), *[("value", "tag")] * 8]
    assert [event.gave_up for event in compiles] == [False] * 8 + [True]
    assert "secret" not in repr(compiles)
    [finding] = [f for f in uplift_nb.diagnose(recording).findings if f.id == "compile-limit"]
    assert is_named(finding, Tagged.forward) and "`tag` as a tensor" in finding.fix


def test_a_compiler_that_gave_up_is_not_healthy_however_brief_the_run():
    run = made_up.Clockwork().train(0.0, [0.1] + [0.03] * 8 + [0.002] * 51).run()
    again = Compile(0.0, "trace", Source("forward"), "value", "`tag` changed", "tag", 0.028, 0.028)
    compiles = [replace(again, time_s=time) for time in run.steps.start_s[1:9] + 0.001]

    def cause(gave_up):
        events = (*compiles[:-1], replace(compiles[-1], gave_up=gave_up))
        steps = replace(run.steps, warmup=run.steps.compute_s > 0.01)
        return uplift_nb.diagnose(
            uplift_nb.Recording([replace(run, steps=steps, compiles=events)])
        ).cause

    assert (cause(gave_up=True), cause(gave_up=False)) == ("retracing", "compute")


def test_a_plain_run_after_a_compiled_one_is_seen_into():
    model = Tagged(WIDTH, 1)
    for step, is_opaque in (
        (torch.compile(stepper(model), backend="eager"), True),
        (stepper(model), False),
    ):
        run = only_run(lambda step=step: [(step(x, y), time.sleep(0.01)) for x, y in table(15)])
        assert run.is_step_opaque == is_opaque


def test_a_new_shape_is_named():
    step = stepper(torch.compile(Tagged(WIDTH, 1), backend="eager", dynamic=False))
    run = only_run(lambda: [step(torch.rand(n, WIDTH), 0) for n in (2, 2, 2, 3, 3)])
    assert "dimension 0 of `x` changed from 2 to 3" in run.compiles[-1].change


@pytest.mark.parametrize(
    ("reason", "cause", "argument"),
    [
        ("0/0: GLOBAL_STATE changed: grad_mode ", "first", None),
        ("0/1: self.steps == 3  # return x * self.steps  # /home/a/b.py:3", "value", "self.steps"),
        ("0/0: G['RATE'] == 0.5", "value", "RATE"),
        ("0/0: ___check_obj_id(loss_of, 1399), type=<class 'function'>", "recreated", "loss_of"),
        ("0/2: 2 <= x.size()[0]  # return x", "shape", None),
        (
            "0/0: tensor 'self._parameters['bias']' size mismatch at index 0. expected 8, actual 9",
            "recompiled",
            None,
        ),
        ("0/0: something else", "value", None),
    ],
)
def test_guards_are_explained(reason, cause, argument):
    found = explain([reason])
    assert (found[0], found[2]) == (cause, argument)
    assert "#" not in found[1]


@pytest.mark.parametrize("whole_step", [False, True])
def test_the_same_graphs_are_compiled_without_the_kit(whole_step):
    def job():
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs, model = [], Tagged(WIDTH, 1)

        def backend(graph, inputs):
            graphs.append(
                [str(node.target) for node in graph.graph.nodes if node.op != "placeholder"]
            )
            return graph.forward

        if whole_step:
            step = torch.compile(stepper(model), backend=backend)
        else:
            step = stepper(torch.compile(model, backend=backend, fullgraph=True))
        with warnings.catch_warnings(record=True) as caught:
            for x, y in table(40):
                step(x, y)
        return graphs, model.weight.tolist(), [str(each.message) for each in caught]

    job()  # some warnings come only once
    with uplift_nb.record() as recorder:
        watched = job()
    assert watched == job()
    assert len(recorder.snapshot().steps) == 40


def test_only_the_first_compile_is_start_up_although_its_code_is_thrown_away():
    model = torch.compile(Tagged(WIDTH, 1), backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def job():
        for _ in range(3):
            torch.compiler.reset()
            for x, _ in table(5):
                model(x).sum().backward()
                optimizer.step()

    causes = [event.cause for event in only_run(job).compiles]
    assert causes == ["first", "recompiled", "recompiled"]
