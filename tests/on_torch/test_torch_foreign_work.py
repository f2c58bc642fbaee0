"""Work inside a step that is not the model's is named, and the model's own never is."""

import io
import sys
import time

import numpy as np
import pytest
import torch
from torch_jobs import WIDTH, line_of, network, only_run, stepper, table, top_finding

from uplift_nb._recorder.tracing import may_trace

HERE = sys.modules[__name__]
WEIGHTS = torch.rand(600, 600) / 600


def spin(seconds):
    until, total = time.thread_time() + seconds, 0
    while time.thread_time() < until:
        for number in range(500):
            total += number * number
    return 0 * total


def count_right(output):
    return sum((output[0] > 0).item() for _ in range(2500))


def save(output):
    for _ in range(4):
        torch.save(WEIGHTS.repeat(4, 1), io.BytesIO())


def train(steps, aside=id, in_loss=lambda output: 0, before_update=id):
    model = network(0.002)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, y in table(steps):
        output = model(x)
        aside(output)
        loss = (output - y).square().mean() + in_loss(output)
        optimizer.zero_grad()
        loss.backward()
        before_update(output)
        optimizer.step()


def plot_gradient(gradient):
    for bins in range(10, 16):
        np.histogram(WEIGHTS.numpy(), bins)


def build_critic(output):
    return torch.nn.Linear(2000, 2000).bias[0].detach()


def fill_mask(output):
    mask = torch.zeros(40, 40)
    for row in range(40):
        for column in range(40):
            mask[row, column] += column <= row
    return mask[0, 1]


def post(output):
    time.sleep(0.01)


@pytest.mark.parametrize(
    ("place", "work", "function"),
    [
        ("aside", count_right, "count_right"),
        ("aside", save, "save"),
        ("in_loss", lambda output: spin(0.012), "spin"),
        ("aside", lambda output: output.register_hook(plot_gradient), "plot_gradient"),
        ("in_loss", build_critic, "build_critic"),
        ("in_loss", fill_mask, "fill_mask"),
        ("before_update", post, "post"),
    ],
)
def test_it_is_named_with_its_share(place, work, function):
    finding = top_finding("host", train, 100, **{place: work})
    assert (finding.id, finding.function) == ("python-in-step", function)
    assert finding.estimated_speedup > 1.4


@pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
def test_python_that_is_too_brief_to_be_sampled():
    finding = top_finding("host", train, 400, aside=lambda output: spin(0.003))
    assert finding.function == "spin" and "number" in line_of(finding, HERE)


@pytest.mark.slow
@pytest.mark.skipif(not may_trace(), reason="Python 3.10, a debugger or coverage")
def test_a_library_in_a_layer_that_keeps_every_sample_out():
    signal = pytest.importorskip("scipy.signal")

    class Smoothing(torch.nn.Module):
        def forward(self, x):
            return torch.from_numpy(np.stack([signal.medfilt(row, 5) for row in x.numpy()]))

    step = stepper(torch.nn.Sequential(Smoothing(), network(0.004)))
    batch = torch.rand(256, WIDTH), torch.rand(256, 1)
    finding = top_finding("host", lambda: [step(*batch) for _ in range(120)])
    assert finding.id == "python-in-step" and "medfilt" in line_of(finding, HERE)


def test_a_batch_that_is_loaded_between_the_two_passes_is_input():
    def read():
        time.sleep(0.01)
        return torch.rand(8, WIDTH)

    def job():
        model, x = network(0.002), read()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(80):
            loss = model(x).mean()
            x = read()
            loss.backward()
            optimizer.step()

    finding = top_finding("input", job)
    assert finding.id == "loading-in-step" and "sleep" in line_of(finding, HERE)


def test_a_heavy_loss_is_the_models():
    def measure(output):
        return (WEIGHTS @ WEIGHTS * output.mean()).sum()

    assert not only_run(train, 100, in_loss=measure).step_parts


def test_a_backward_pass_of_the_users_own_is_the_models():
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.sum()

        @staticmethod
        def backward(context, gradient):
            time.sleep(0.01)
            return gradient.expand(4, 1)

    assert not only_run(train, 60, in_loss=Kernel.apply).step_parts


def test_all_of_an_optimizer_that_calls_its_base_class_is_compute():
    class Lookahead(torch.optim.SGD):
        def step(self):
            time.sleep(0.01)
            super().step()
            time.sleep(0.01)

    model = network(0)
    torch.optim.SGD(model.parameters(), 0.01)  # which has PyTorch wrap the base class's too
    optimizer = Lookahead(model.parameters(), 0.01)

    def job():
        for x, _ in table(30):
            model(x).sum().backward()
            optimizer.step()

    assert np.median(only_run(job).steps.compute_s) >= 0.02
