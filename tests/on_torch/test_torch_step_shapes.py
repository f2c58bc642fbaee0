"""Steps that take several batches or run other code are not mistaken for validation or pauses."""

import itertools
import runpy
import sys
import time

import numpy as np
import pytest
import torch
from naming import is_named
from scipy.optimize import linear_sum_assignment
from torch_jobs import line_of, network, only_run, stepper, table, top_finding

HERE = sys.modules[__name__]
STEPS, FORWARD_S = 40, 0.002


def two_forwards(model, first, second):
    loss = model(next(first)[0]).sum()
    (loss + model(next(second)[0]).sum()).backward()


def two_backwards(model, first, second):
    model(next(first)[0]).sum().backward()
    model(next(second)[0]).sum().backward()


def labels_first(model, first, second):
    with torch.no_grad():
        labels = model(next(first)[0])
    x = next(second)[0]
    (model(x) - labels).sum().backward()


def fetches_ahead(model, first, second):
    loss = model(torch.rand(4, 8)).sum() + model(torch.rand(4, 8)).sum()
    next(first)
    loss.backward()


@pytest.mark.parametrize("learn", [two_forwards, two_backwards, labels_first, fetches_ahead])
def test_a_fetch_in_the_middle_of_a_step(learn):
    model = network(FORWARD_S)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def job():
        first, second = iter(table(STEPS)), iter(table(STEPS))
        for _ in range(STEPS):
            learn(model, first, second)
            optimizer.step()

    run = only_run(job)
    assert run.step_count == STEPS and run.validation_steps <= 1
    assert np.median(run.steps.compute_s) >= 2 * FORWARD_S > np.median(run.steps.host_s)


def test_a_validation_that_forgets_eval_and_no_grad_is_still_one():
    model = network(0)
    step = stepper(model)

    def job():
        for _ in range(3):
            for x, y in table(5):
                step(x, y)
            for x, _ in itertools.islice(table(9), 4):
                model(x)
                time.sleep(0.002)

    run = only_run(job)
    assert (run.step_count, run.validation_steps) == (15, 12)


def test_a_loader_that_is_restarted_when_it_runs_out_stays_in_its_run():
    step, loader = stepper(network(0)), table(6)

    def job():
        batches = iter(loader)
        for _ in range(18):
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            step(*batch)

    assert only_run(job).steps.epoch.tolist() == [0] * 6 + [1] * 6 + [2] * 6


def test_a_second_pass_over_each_batch_is_seen_in_every_step():
    model = network(0.001)
    step = stepper(model)

    def job():
        for x, y in table(STEPS):
            step(x, y)
            with torch.no_grad():
                model(x)

    assert only_run(job).validation_steps >= STEPS - 1


def test_a_metric_in_the_validation_loop_is_named():
    model = network(0.001)
    step = stepper(model)

    def job():
        for _ in range(3):
            for x, y in table(10):
                step(x, y)
            for x, _ in table(8):
                with torch.no_grad():
                    model(x)
                time.sleep(0.04)  # scoring

    finding = top_finding("validation", job)
    assert finding.id == "validation-code" and "scoring" in line_of(finding, HERE)


class Matched(torch.nn.Module):
    costs = np.random.default_rng(0).random((600, 600))

    def forward(self, output):
        linear_sum_assignment(self.costs)
        return output


def test_scipy_in_a_forward_is_no_compute():
    step = stepper(torch.nn.Sequential(network(0.001), Matched()))
    finding = top_finding("host", lambda: [step(x, y) for x, y in table(60)])
    assert is_named(finding, Matched.forward) and "linear_sum" in line_of(finding, HERE)


class Scaled(torch.nn.Module):
    weights = torch.rand(700, 700)

    def forward(self, output):
        scores = self.weights @ self.weights / np.sqrt(700)
        return output + 0 * scores[0, 0]


def test_a_constant_from_numpy_does_not_make_a_layer_host_code():
    step = stepper(torch.nn.Sequential(network(0), Scaled()))
    assert not only_run(lambda: [step(x, y) for x, y in table(60)]).step_parts


def test_a_pass_that_only_gathers_labels_feeds_no_step():
    data, held_out = table(6), table(8)

    def job():
        step = stepper(network(0))
        for _ in range(3):
            for x, y in data:
                step(x, y)
            torch.cat([y for _, y in held_out])

    run = only_run(job)
    assert (run.step_count, len(set(run.steps.examples))) == (18, 1)
    assert run.validation_steps == 24


class Attributes(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (torch.Tensor.to_sparse, torch.Tensor.to_dense),
        (torch.Tensor.to_sparse_csr, torch.Tensor.to_dense),
        (lambda x: torch.nested.nested_tensor(list(x)), lambda x: x.to_padded_tensor(0.0)),
        (lambda x: Attributes(x=x), lambda batch: batch.x),
    ],
)
def test_any_kind_of_batch_is_counted(pack, unpack):
    model = torch.nn.Linear(4, 1)
    # A group is empty where a model has no weights of its kind, such as those without decay.
    optimizer = torch.optim.SGD([{"params": []}, {"params": model.parameters()}], 0.01)
    data = torch.utils.data.DataLoader(
        torch.rand(43, 4), 8, collate_fn=lambda rows: pack(torch.stack(rows))
    )

    def job():
        for batch in data:
            model(unpack(batch)).mean().backward()
            optimizer.step()

    assert only_run(job).steps.examples.tolist() == [8] * 5 + [3]


@pytest.mark.parametrize(("calls", "validation_steps"), [(2, 0), (8, 8 * 8 - 3)])
def test_another_model_in_a_loop_with_no_loader_teaches_or_is_validated(calls, validation_steps):
    step, other = stepper(network(0)), network(0.002).eval()
    x, y = next(iter(table(1)))

    def job():
        for number in range(10):
            with torch.no_grad():
                for _ in range(calls * (number > 1)):
                    other(x)
            step(x, y)

    run = only_run(job)
    # The first three calls may yet be a teacher's.
    assert (run.step_count, run.validation_steps) == (10, validation_steps)
    assert (np.median(run.steps.compute_s) > 0.004) == (not validation_steps)


def test_a_teacher_hides_no_slow_generator():
    step, teacher = stepper(network(0.002)), network(0.002).eval()
    x, y = next(iter(table(1)))

    def read():
        for _ in range(40):
            time.sleep(0.015)
            yield x, y

    def job():
        for x, y in read():
            with torch.no_grad():
                teacher(x)
            step(x, y)

    assert is_named(top_finding("input", job), read)


TRAINER = """
import time

def fit(model, optimizer, loader):
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        time.sleep(0.01)  # its own part of the step
        loss.backward()
        optimizer.step()
"""


def test_a_librarys_trainer_is_no_python_of_the_users_in_the_step(tmp_path):
    (home := tmp_path / "site-packages").mkdir()
    (home / "coach.py").write_text(TRAINER)
    fit, model = runpy.run_path(str(home / "coach.py"))["fit"], network(0)
    run = only_run(lambda: fit(model, torch.optim.SGD(model.parameters(), 0.01), table(60)))
    assert run.step_count == 60 and "python" not in [part.kind for part in run.step_parts]
