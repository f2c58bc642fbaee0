"""The steps of plain PyTorch loops are found, and split as they really passed."""

import copy
import itertools
import pickle
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_jobs import (
    WIDTH,
    line_of,
    network,
    only_run,
    recorded,
    stepper,
    table,
    top_finding,
    train,
)

import uplift_nb
from uplift_nb._diagnosis.evidence import Evidence
from uplift_nb._diagnosis.small_batch import most_fixed_s
from uplift_nb._frameworks.torch.example_loops import count_ops_per_example
from uplift_nb._frameworks.torch.gradients import MOST_NODES, count_work, walk_graph
from uplift_nb._frameworks.torch.steadiness import FEWEST_ALIKE, Steadiness

HERE = sys.modules[__name__]


def median(run, column):
    return float(np.nanmedian(getattr(run.steps, column)))


def test_steps_epochs_and_examples_are_counted():
    run = only_run(train, table(6, short_by=1), epochs=3)
    assert (run.framework, run.placement.kind) == ("PyTorch", "cpu")
    assert run.steps.examples.tolist() == [4, 4, 4, 4, 4, 3] * 3
    assert run.steps.epoch.tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert median(run, "compute_s") >= 0.005
    assert set(run.phases) == {"forward", "backward", "optimizer"}
    assert run.phases["forward"] >= 0.005


def test_one_slow_step_does_not_set_the_phases():
    pauses = itertools.chain([0, 0.3], itertools.repeat(0.01))
    run = only_run(train, table(50), lambda: time.sleep(next(pauses)))
    assert 0.01 <= run.phases["forward"] < 0.03


def test_the_arithmetic_is_counted_from_the_graph():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(4 * 6, 5))
    work = count_work([*walk_graph(model(torch.rand(7, 2, 8)).sum())])
    with FlopCounterMode(display=False) as forward:
        model(torch.rand(7, 2, 8))
    assert work.conv_flops == 3 * 2 * (7 * 4 * 6) * (2 * 3)
    assert work.conv_flops + work.matmul_flops == 3 * forward.get_total_flops()
    assert work.parameters == sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(
    ("shape", "take_apart", "ops"),
    [
        ((16, 3), lambda x: torch.stack([row.abs().max() for row in x]).sum(), 4),
        ((16, 3), lambda x: sum(x[n].abs().max() for n in range(len(x))), 6),
        ((16, 3), lambda x: x[0].sum() + x[1].sum() + x[2].sum(), 0),
        ((16, 16), lambda x: sum(column.sum() for column in x.unbind(1)), 0),
        ((20, 16, 3), lambda x: sum(moment.sum() for moment in x), 0),
        ((16, 16, 3), lambda x: sum(moment.sum() for moment in x), 0),
    ],
)
def test_a_loop_over_16_examples_is_told_from_one_over_time(shape, take_apart, ops):
    loss = take_apart(torch.ones(shape, requires_grad=True) * 2).exp().log()
    assert count_ops_per_example([*walk_graph(loss)], 16) == ops


def ranking_loss(scores):
    return sum(score.abs().clamp(min=0.1).sqrt().log() for score in scores).sum()


def test_a_loss_that_loops_over_the_examples_is_named():
    model = network(0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def job():
        for x, _ in table(100, 256):
            ranking_loss(model(x)).backward()
            optimizer.step()

    [part] = only_run(job).step_parts
    assert (part.kind, part.source.function, part.ops) == ("example loop", "ranking_loss", 10)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_model_that_is_called_on_each_example_and_one_that_is_called_for_each_time(is_recurrent):
    layer = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)

    def job():
        for x, _ in table(12, 16):
            parts = [x[:, :4] * moment for moment in range(16)] if is_recurrent else x[:, :4]
            sum(layer(part).sum() for part in parts).backward()
            optimizer.step()

    assert [part.kind for part in only_run(job).step_parts] == ["example loop"] * (not is_recurrent)


def test_anomaly_detection_is_reported():
    with torch.autograd.set_detect_anomaly(True):
        report = uplift_nb.diagnose(recorded(train, table(20)))
    [finding] = [finding for finding in report.findings if finding.id == "debug-mode"]
    assert "set_detect_anomaly" in finding.summary


def test_code_that_makes_the_steps_arguments_is_not_told_to_run_less_often():
    def tokenize(x):
        time.sleep(0.02)
        return x

    step = stepper(network())

    def job():
        for x, y in table(30):
            words = tokenize(x)
            step(words, y)

    def in_one_line():
        for x, y in table(30):
            step(tokenize(x), y)

    for each in (job, in_one_line):
        assert top_finding("host", each).fix.startswith("The step needs its result.")


def test_a_graph_that_is_not_all_seen_has_no_count():
    class Hidden(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: x * 1)

    weight = torch.ones(1, requires_grad=True)
    hidden = Hidden.apply(weight)
    assert count_work([*walk_graph(hidden)]) is None
    assert count_work([*walk_graph(sum([weight] * MOST_NODES * 2))]) is None


@pytest.mark.slow
@pytest.mark.parametrize(("work", "cause"), [(0, "small_batch"), (0.004, "compute")])
def test_tiny_batches_are_blamed_only_if_the_graph_explains_the_step(work, cause):
    step, batch = stepper(network(work)), (torch.rand(2, WIDTH), torch.rand(2, 1))
    report = uplift_nb.diagnose(recorded(lambda: [step(*batch) for _ in range(800)]))
    assert report.cause == cause, str(report)


def test_accumulated_rows_have_a_batch_size_and_a_small_fixed_cost():
    model, x = network(0), torch.rand(1, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def job():
        for number in range(1, 50):
            model(x).sum().backward()
            if number % 16 == 0:
                optimizer.step()

    run = only_run(job)
    assert Evidence(run).batch_size == 1
    assert most_fixed_s(run.work) < 0.002


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_in_float64_is_noted(dtype):
    step = stepper(network(0).to(dtype))
    [run] = recorded(lambda: [step(x.to(dtype), y.to(dtype)) for x, y in table(6)])._runs
    assert ("float64" in [part.kind for part in run.step_parts]) == (dtype == torch.float64)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_float16_on_a_cpu(is_enabled):
    model = network(0.02)
    model.forward = torch.autocast("cpu", torch.float16, is_enabled)(model.forward)
    step = stepper(model)
    report = uplift_nb.diagnose(recorded(lambda: [step(x, y) for x, y in table(14)]))
    assert ("float16-on-cpu" in [finding.id for finding in report.findings]) == is_enabled
    assert ("`torch.autocast`" in str(report)) == is_enabled


def test_accumulated_batches_are_steps_and_no_validation():
    model, loader = network(0.001), table(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def job():
        for _ in range(3):
            for number, (x, _) in enumerate(loader, 1):
                model(x).sum().backward()
                if number % 4 == 0:
                    optimizer.step()

    run = only_run(job)
    assert (run.step_count, run.validation_steps, run.steps.epoch[-1]) == (24, 0, 2)


def test_two_optimizers_on_one_batch_are_one_step():
    first, second = stepper(network(0.003)), stepper(network(0.003))
    run = only_run(lambda: [(first(x, y), second(x, y)) for x, y in table(12)])
    assert run.step_count == 12
    assert median(run, "compute_s") >= 0.006


def test_a_closure_that_runs_several_times_is_one_step():
    model = network(0.001)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def job():
        for x, y in table(8):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                loss = (model(x) - y).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)

    assert only_run(job).step_count == 8


@pytest.mark.parametrize("through_data", [False, True])
def test_weights_that_are_updated_by_hand_are_training(through_data):
    weights, x = torch.ones(WIDTH, requires_grad=True), torch.rand(4, WIDTH)

    def job():
        for _ in range(20):
            (x @ weights).square().mean().backward()
            with torch.no_grad():
                (weights.data if through_data else weights).sub_(0.01 * weights.grad)

    assert only_run(job).step_count >= 19


def test_a_loop_with_no_loader_has_its_batch_size():
    step, rows = stepper(network(0.001)), torch.rand(6, WIDTH)
    run = only_run(lambda: [step(rows, rows[:, :1]) for _ in range(150)])
    assert (run.step_count, median(run, "examples")) == (150, 6)


def test_a_loop_that_leaves_its_loader_keeps_its_steps():
    step, batches = stepper(network(0)), itertools.cycle(table(40))
    run = only_run(lambda: [step(*next(batches)) for _ in range(300)])
    assert run.step_count == 300


def test_a_batch_that_is_split_into_many_chunks_is_one_step():
    model = network(0.001)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def job():
        for x, _ in table(12):
            for chunk in x.repeat(4, 1).chunk(16):
                model(chunk).sum().backward()
            optimizer.step()

    run = only_run(job)
    assert run.step_count == 12 and median(run, "compute_s") >= 0.016
    assert median(run, "input_wait_s") > 0


@pytest.mark.parametrize("is_by_example", [True, False])
def test_a_backward_pass_for_each_example_is_a_loop_over_the_batch(is_by_example):
    model = network(0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def job():
        for x, _ in torch.utils.data.DataLoader(table(60).dataset, 20):
            for row in x:
                model(row[None] if is_by_example else x).sum().backward()
            optimizer.step()

    kinds = [part.kind for part in only_run(job).step_parts]
    assert kinds.count("example loop") == is_by_example


def test_an_optimizer_that_calls_its_base_class_steps_once():
    class Clipped(torch.optim.SGD):
        def step(self):
            super().step()

    model, rows = network(0), torch.rand(4, WIDTH)
    torch.optim.SGD(model.parameters())  # which puts PyTorch's hooks on the base class too
    optimizer = Clipped(model.parameters(), 1e-6)
    run = only_run(lambda: [(model(rows).sum().backward(), optimizer.step()) for _ in range(200)])
    assert run.step_count == 200


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_loop_that_only_computes_is_no_run(has_gradients):
    model = network(0.001)

    def job():
        for x, _ in table(20):
            with torch.set_grad_enabled(has_gradients):
                score = model(x.requires_grad_()).sum()
            if has_gradients:
                score.backward()

    assert not recorded(job)._runs


def test_a_validation_with_no_loader_is_seen_after_an_epoch_in_which_the_hooks_came_off():
    model, x = network(0.001), torch.rand(1, WIDTH)
    step = stepper(model)

    def job():
        for _ in range(2):
            for batch in table(4 * FEWEST_ALIKE):
                step(*batch)
            with torch.no_grad():
                for _ in range(10):
                    model(x)

    assert only_run(job).validation_steps == 20


@pytest.mark.parametrize("way", ["loader", "loader with gradients", "tensors"])
def test_validation_is_set_apart(way):
    model, loader, held_out = network(0.004), table(6), table(5)
    step, batches = stepper(model), list(held_out)

    def job():
        for _ in range(3):
            for x, y in loader:
                step(x, y)
            with torch.set_grad_enabled(way == "loader with gradients"):
                for x, _ in batches if way == "tensors" else held_out:
                    model(x)

    run = only_run(job)
    assert (run.step_count, run.validation_steps) == (18, 15)
    assert run.validation_s >= 15 * 0.004
    assert median(run.validation, "duration_s") >= 0.004


def test_epochs_that_end_without_running_out_are_counted():
    step, loader = stepper(network(0)), table(80, num_workers=1, persistent_workers=True)
    run = only_run(lambda: [step(*b) for _ in range(3) for b in itertools.islice(loader, 60)])
    assert (run.step_count, run.steps.epoch[-1]) == (180, 2)


def test_a_teacher_is_part_of_the_step():
    teacher, step = network(0.01).eval(), stepper(network(0.001))

    def job():
        for x, _ in table(12):
            with torch.no_grad():
                y = teacher(x)
            step(x, y)

    run = only_run(job)
    assert (run.step_count, run.validation_steps) == (12, 0)
    assert median(run, "compute_s") >= 0.01


def send(loss):
    time.sleep(0.02)  # sending


@pytest.mark.parametrize("place", ["after the step", "before the update", "before backward"])
def test_logging_is_named_with_its_line(place):
    model = network(0.002)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def job():
        for x, _ in table(25):
            loss = model(x).sum()
            if place == "before backward":
                send(loss)
            loss.backward()
            if place == "before the update":
                send(loss)
            optimizer.step()
            if place == "after the step":
                send(loss.item())

    finding = top_finding("host", job)
    assert (finding.function, "sending" in line_of(finding, HERE)) == ("send", True)


def test_a_loop_with_no_loader_at_all_shows_its_first_validation(monkeypatch):
    model, batch, resting = network(0.001), next(iter(table(1))), []
    step, own_eval = stepper(model), torch.nn.Module.eval
    monkeypatch.setattr("uplift_nb._frameworks.torch.steadiness.WATCH_FACTOR", 0)  # as below
    monkeypatch.setattr("uplift_nb._frameworks.torch.steadiness.LARGEST_GAP", 9)

    def job():
        for _ in range(3):
            model.train()
            for _ in range(4 * FEWEST_ALIKE):
                step(*batch)
            resting.append(not hasattr(torch.autograd._engine_run_backward, "__wrapped__"))
            model.eval()
            with torch.no_grad():
                for _ in range(10):
                    model(batch[0])

    assert only_run(job).validation_steps == 30
    assert any(resting) and torch.nn.Module.eval is own_eval


@pytest.mark.slow
def test_the_model_takes_no_share_of_the_wait_in_a_validation_with_no_loader():
    model, batch = network(0.02), next(iter(table(1)))
    step = stepper(model)

    def held_out():
        for _ in range(25):
            time.sleep(0.02)
            yield batch[0]

    def job():
        for _ in range(2):
            model.train()
            for _ in range(10):
                step(*batch)
            model.eval()
            with torch.no_grad():
                for x in held_out():
                    model(x)

    steps = only_run(job).validation.steps
    assert steps.input_wait_s.sum() > 4 * steps.host_s.sum()


def test_quick_steps_rest_their_hooks_and_lose_nothing():
    model, loader, held_out, resting = network(0), table(400, short_by=1), table(3), []
    step = stepper(model)

    def job():
        for _ in range(2):
            for x, y in loader:
                step(x, y)
                resting.append(not hasattr(torch.autograd._engine_run_backward, "__wrapped__"))
            with torch.no_grad():
                [model(x) for x, _ in held_out]

    with pytest.MonkeyPatch.context() as patch:  # a busy machine makes steps unusual
        patch.setattr("uplift_nb._frameworks.torch.steadiness.WATCH_FACTOR", 0)
        patch.setattr("uplift_nb._frameworks.torch.steadiness.LARGEST_GAP", 9)
        run = only_run(job)
    assert any(resting)
    assert (run.step_count, run.validation_steps, run.steps.examples.sum()) == (800, 6, 2 * 1599)


def rests_with(extra_s, *, is_in_work=False):
    """Whether the hooks are off after each of 2,000 steps of 1 ms, and of what `extra_s` adds."""
    steadiness, now, rests = Steadiness(), 0.0, [False]
    for number in range(2000):
        now += (seconds := 0.001 + extra_s(number))
        work_s = np.nan if rests[-1] else seconds if is_in_work else 0.001
        rests.append(steadiness.allows_rest(now, seconds, work_s, is_plain=True))
    return rests[1:]


def test_an_unusual_step_keeps_the_hooks_on_until_it_could_have_come_again():
    rests = rests_with(lambda number: 0.05 * (number == 100))
    assert rests.index(True) == FEWEST_ALIKE - 1
    assert rests.index(True, 100) == pytest.approx(1100, abs=2)


def test_small_delays_keep_the_hooks_on_only_if_they_add_up_outside_the_model():
    assert all(rests_with(lambda number: 0.003 * (number % 150 == 99))[FEWEST_ALIKE:])
    assert not any(rests_with(lambda number: 0.003 * (number % 30 == 29))[400:])
    assert any(rests_with(lambda number: 0.003 * (number % 30 == 29), is_in_work=True)[400:])


def test_watching_leaves_nothing_on_the_model_or_in_pytorch():
    model, loader = network(0), table(5)
    step, before = stepper(model), pickle.dumps(loader)

    def job():
        for x, y in loader:
            step(x, y)
            with torch.no_grad():
                model(x)
            assert not any(module._forward_hooks for module in copy.deepcopy(model).modules())

    recorded(job)
    assert len(pickle.dumps(loader)) == len(before)
    assert not nn.modules.module._has_any_global_hook()
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks


def test_running_out_of_host_memory_is_the_verdict():
    step = stepper(network(0.001))

    def job():
        for number, (x, y) in enumerate(table(8)):
            step(x, y)
            torch.empty(2**58 * (number == 5), dtype=torch.uint8)

    with pytest.raises(RuntimeError), uplift_nb.record():
        job()
    finding = uplift_nb.diagnose().findings[0]
    assert finding.id == "out-of-memory"
    assert "The host ran out of memory after 6 steps" in finding.summary


@pytest.mark.parametrize(
    ("kind", "options", "is_tied", "rows", "is_dense"),
    [
        (nn.Embedding, {}, False, 4, True),
        (nn.EmbeddingBag, {}, False, 4, True),
        (nn.Embedding, {"sparse": True}, False, 4, False),
        (nn.Embedding, {}, True, 4, False),
        (nn.Embedding, {}, False, 500, False),
    ],
)
def test_a_table_is_updated_whole_for_few_of_its_rows(kind, options, is_tied, rows, is_dense):
    lookup = kind(1000, WIDTH, **options)
    optimizer = torch.optim.SGD(lookup.parameters(), 0.01)

    def job():
        for _ in range(12):
            found = lookup(torch.randint(1000, (rows, 2)))
            (found @ lookup.weight.T if is_tied else found).sum().backward()
            optimizer.step()

    parts = [(part.kind, part.source.function, part.size) for part in only_run(job).step_parts]
    assert parts == [("dense update", kind.__name__, 1000 * WIDTH)] * is_dense
