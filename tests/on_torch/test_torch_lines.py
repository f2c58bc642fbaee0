"""Python that holds the GIL too briefly to be sampled is named with its line all the same."""

import gc
import statistics
import sys
import time

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader
from torch_jobs import WIDTH, Rows, line_of, network, only_run, stepper, table, top_finding, train

from uplift_nb._recorder.line_timer import LineTimer
from uplift_nb._recorder.tracing import Trace, may_trace

pytestmark = pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
HERE = sys.modules[__name__]
LOSSES = torch.rand(20_000).tolist()


def summarise():
    middle = statistics.median(LOSSES)  # sorting
    time.sleep(0)
    return torch.full((4, WIDTH), middle)


@pytest.mark.parametrize("cause", ["host", pytest.param("input", marks=pytest.mark.slow)])
def test_between_steps(cause):
    step, x = stepper(network(0.001)), torch.rand(4, WIDTH)

    def logs():
        for _ in range(500):
            step(x, x[:, :1])
            summarise()

    def loads():
        for _ in range(250):
            batch = summarise()
            step(batch, x[:, :1])

    finding = top_finding(cause, logs if cause == "host" else loads)
    assert finding.function == "summarise" and "sorting" in line_of(finding, HERE)
    assert "waits, as for" not in finding.summary and sys.gettrace() is None


class Summaries(Rows):
    def __getitem__(self, index):
        return summarise()[0], torch.ones(1)


@pytest.mark.slow  # a loader that has to share its core is left to the samples
@pytest.mark.parametrize("workers", [0, 1])
def test_in_a_dataset(workers):
    finding = top_finding("input", train, DataLoader(Summaries(600), num_workers=workers), 0)
    assert "sorting" in line_of(finding, HERE)


@pytest.mark.parametrize("method", ["begin", "end"])
def test_a_fault_in_a_workers_tracing_loses_no_batch(monkeypatch, method):
    monkeypatch.setattr(LineTimer, method, lambda *_: 1 / 0)
    loader = table(12, num_workers=1, multiprocessing_context="fork")
    assert only_run(train, loader, 0).step_count == 12


def test_an_agent_that_acts_with_the_model_it_trains_does_not_hide_its_world_in_the_step():
    model, x = network(0.001), torch.rand(4, WIDTH)
    step = stepper(model)

    def job():
        for _ in range(40):
            with torch.no_grad():
                model(x[0])
            time.sleep(0.01)
            step(x, x[:, :1])

    steps = only_run(job).steps
    assert statistics.median(steps.compute_s) < 0.01 <= statistics.median(steps.duration_s)


@pytest.mark.parametrize("has_loader", [False, True])
def test_code_before_a_call_without_gradients_is_no_compute_however_long_the_run(has_loader):
    model, x = network(0.001), torch.rand(4, WIDTH)
    step = stepper(model)

    def job():
        for _ in table(60) if has_loader else range(60):
            time.sleep(0.015)
            with torch.no_grad():
                model(x)
            step(x, x[:, :1])

    steps = only_run(job).steps.where(slice(30, -1))
    assert statistics.median(steps.compute_s) < 0.015 <= statistics.median(steps.duration_s)


def test_the_trace_function_is_never_compiled():
    compiled, x = torch.compile(lambda x: x.sin(), backend="eager"), torch.ones(3)
    compiled(x)
    before, trace = dict(counters["frames"]), Trace(60)
    trace.start()
    compiled(x)
    assert trace.stop(0.0) == {} and dict(counters["frames"]) == before


def test_the_fix_for_a_tensor_dataset_gives_the_same_batches():
    def epoch(loader):
        torch.manual_seed(0)
        return [x for x, _ in loader]

    names = {"loader": table(20, 1024, short_by=5, shuffle=True), "DataLoader": DataLoader}
    before = epoch(names["loader"])
    exec(top_finding("input", train, names["loader"], 0).fix.splitlines()[-1].strip(), names)
    assert names["loader"].batch_size is None
    assert all(torch.equal(*pair) for pair in zip(before, epoch(names["loader"]), strict=True))


@pytest.mark.slow
def test_a_line_that_collects_garbage_is_not_sent_to_another_thread():
    step = stepper(network(0.001))

    def job():
        for x, y in table(12):
            step(x, y)
            gc.collect()

    assert top_finding("host", job).fix.startswith("Take it out of the loop.")
