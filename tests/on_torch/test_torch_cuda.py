"""On a simulated GPU: a queue of work, with CUDA's events and the allocator's figures."""

import time
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import pairwise_distances
from torch.utils.data import DataLoader
from torch_jobs import WIDTH, Rows, network, only_run, recorded, stepper, table, train

import uplift_nb
from uplift_nb._core.hardware import About, Device
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frameworks.torch import out_of_memory, placement, thread_step

GIB = 2**30
CUDA = torch.device("cuda", 0)
MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 16.00 GiB of "
    "which 1.10 GiB is free. Of the allocated memory 9.00 GiB is allocated by PyTorch, and {} is "
    "reserved by PyTorch but unallocated."
)


class Gpu:
    def __init__(self):
        self.done_at, self.retries, self.is_capturing = 0.0, 0, False
        self.kernels = []  # the start and the end of each

    def launch(self, seconds):
        start = max(self.done_at, time.perf_counter())
        self.done_at = start + seconds
        self.kernels.append((start, self.done_at))

    def diagnose(self, job):
        """With the readings that a driver would have given."""
        [run] = recorded(job)._runs
        kernels = np.array(self.kernels) - self.kernels[0][0] + run.steps.start_s[0]
        edges = np.arange(run.steps.start_s[0], kernels.max(), 0.1)
        busy_s = [np.diff(kernels.clip(*span)).sum() for span in pairwise(edges)]
        metrics = {"utilization": np.array(busy_s) / 0.1}
        card = Device("gpu:0", "gpu", edges[1:], np.diff(edges), metrics, About(ordinal=0))
        return uplift_nb.diagnose(uplift_nb.Recording([replace(run, devices=(card,))]))

    def wait(self):
        time.sleep(max(self.done_at - time.perf_counter(), 0))

    def figures(self, number):
        sizes = {"allocated_bytes": 9, "reserved_bytes": 15, "inactive_split_bytes": 5}
        found = {k: {"all": {"current": n * GIB, "peak": n * GIB}} for k, n in sizes.items()}
        return found | {"num_alloc_retries": self.retries}


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()

    class Event:
        """It has no `synchronize`, so a probe that waited would fail."""

        def __init__(self, enable_timing):
            assert not gpu.is_capturing

        def record(self, stream):
            self.at = max(gpu.done_at, time.perf_counter())

        def query(self):
            assert not gpu.is_capturing
            return time.perf_counter() >= self.at

        def elapsed_time(self, later):
            assert later.query()
            return 1e3 * (later.at - self.at)

    for name, value in {
        "Event": Event,
        "current_stream": lambda device: None,
        "is_current_stream_capturing": lambda: gpu.is_capturing,
        "device_count": lambda: 1,
        "memory_allocated": lambda number: GIB,
        "get_device_properties": lambda number: SimpleNamespace(total_memory=16 * GIB),
        "memory_stats_as_nested_dict": gpu.figures,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    # The tensors stay on the CPU.
    timeline, locate = thread_step.Timeline, placement.locate
    monkeypatch.setattr(thread_step, "Timeline", lambda device, log: timeline(CUDA, log))
    monkeypatch.setattr(placement, "locate", lambda devices, **facts: locate([CUDA], **facts))
    return gpu


def shares(run):
    steps = run.steps.where(slice(5, None))
    parts = (steps.input_wait_s, steps.compute_s, steps.host_s)
    return [part.sum() / steps.duration_s.sum() for part in parts]


def test_waiting_for_the_loss_is_compute(gpu):
    step = stepper(network(lambda: gpu.launch(0.03)))

    def job():
        for x, y in table(25):
            step(x, y)
            gpu.wait()

    run = only_run(job)
    assert shares(run)[1] > 0.8
    assert 0.03 <= sum(run.phases.values()) < 0.045
    assert (run.placement.kind, run.placement.used, run.placement.is_float32) == ("gpu", (0,), True)


def test_loading_behind_a_busy_gpu_is_no_wait(gpu):
    step = stepper(network(lambda: gpu.launch(0.04)))

    def job():
        for x, y in DataLoader(Rows(80, 0.004), 4):
            gpu.wait()  # as a blocking copy does
            step(x, y)
        gpu.wait()

    assert shares(only_run(job))[0] < 0.1


def test_a_gpu_that_waits_for_input(gpu):
    run = only_run(train, DataLoader(Rows(80, 0.008), 4), lambda: gpu.launch(0.005))
    assert shares(run)[0] > 0.6


def test_steps_that_are_only_queued_take_the_gpus_time(gpu):
    run = only_run(lambda: (train(table(40), lambda: gpu.launch(0.02)), gpu.wait()))
    assert np.median(run.steps.duration_s) == pytest.approx(0.02, rel=0.2)


def test_waiting_for_queued_validation_is_validation(gpu):
    model, loader, held_out = network(lambda: gpu.launch(0.02)), table(6), table(6)
    step = stepper(model)

    def job():
        for _ in range(3):
            with torch.no_grad():
                [model(x) for x, _ in held_out]
            gpu.wait()
            for x, y in loader:
                step(x, y)
                gpu.wait()

    assert only_run(job).validation_s >= 0.8 * 12 * 0.02


@pytest.mark.parametrize(
    ("pause_s", "id", "gain"), [(0, "gpu-work-between-steps", 3), (0.06, "slow-host-code", 2)]
)
def test_work_that_is_queued_outside_the_step_is_no_slow_line(gpu, pause_s, id, gain):
    step = stepper(network(lambda: gpu.launch(0.02)))

    def job():
        for x, y in table(30):
            step(x, y)
            gpu.launch(0.04)  # a moving average of the weights
            gpu.wait()
            time.sleep(pause_s)

    finding = gpu.diagnose(job).findings[0]
    assert (finding.id, finding.estimated_speedup) == (id, pytest.approx(gain, rel=0.3))


@pytest.mark.parametrize(("count", "batch_s"), [(12, 0.03), (200, 0.002)])
def test_a_validation_that_keeps_the_gpu_busy_is_only_long(gpu, count, batch_s):
    model = network(lambda: gpu.launch(batch_s if not torch.is_grad_enabled() else 0.02))
    step, loader, held_out = stepper(model), table(6), table(count)

    def job():
        for _ in range(4):
            for x, y in loader:
                step(x, y)
                gpu.wait()
            with torch.no_grad():
                for x, _ in held_out:
                    model(x)
                    gpu.wait()

    assert gpu.diagnose(job).findings[0].id == "long-validation"


@pytest.mark.parametrize(("kernel_s", "cause"), [(0.12, "compute"), (0.002, "host")])
def test_python_in_the_step_costs_only_what_the_gpu_idles(gpu, kernel_s, cause):
    rows = np.random.default_rng(0).random((300, 30))

    def work():
        gpu.launch(kernel_s)
        until = time.perf_counter() + 0.07
        while time.perf_counter() < until:
            pairwise_distances(rows, metric="chebyshev")

    step = stepper(network(work))

    def job():
        for x, y in table(20):
            step(x, y)
            gpu.wait()

    report = gpu.diagnose(job)
    assert report.cause == cause, str(report)


def test_no_event_is_touched_while_a_graph_is_captured(gpu):
    step = stepper(network(0.03))

    def job():
        for number, (x, y) in enumerate(table(12)):
            gpu.is_capturing = number > 3
            step(x, y)

    assert only_run(job).step_count == 12


def test_a_slow_copy_is_named(gpu):
    step, batch = stepper(network(lambda: gpu.launch(0.005))), torch.zeros(1, WIDTH)
    loader = DataLoader([(batch.expand(4_000_000, WIDTH), batch)] * 25, None)

    def job():
        for _, x in loader:
            gpu.launch(0.03)
            gpu.wait()
            step(x, 0)

    finding = uplift_nb.diagnose(recorded(job)).findings[0]
    assert (finding.id, "pin_memory=True" in finding.fix) == ("host-copies", True)


def test_fragmentation_is_read_from_the_allocator(gpu):
    def work():
        gpu.retries += 1
        time.sleep(0.03)

    run = only_run(train, table(45), work)
    [allocator] = run.devices_of("allocator")
    assert [allocator.latest(f"{n}_bytes") / GIB for n in ("memory", "reserved")] == [9, 15]
    [finding] = [f for f in judge([run]).findings if f.id == "allocator-retries"]
    assert "expandable_segments" in finding.fix

    for unused, expected in (("5.50 GiB", "fragmentation"), ("80.00 MiB", "out-of-memory")):
        error = replace(out_of_memory.read(MESSAGE.format(unused)), steps=45)
        assert (error.request_bytes, error.allocator, error.on_host) == (2 * GIB, 0, False)
        assert judge([replace(run, out_of_memory=error)]).findings[0].id == expected


def test_autocast_is_not_float32(gpu):
    step = stepper(network(0))

    def job():
        for x, y in table(4):
            with torch.autocast("cpu", torch.bfloat16):
                step(x, y)

    assert not only_run(job).placement.is_float32
