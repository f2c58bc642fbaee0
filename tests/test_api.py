"""The public surface. Whatever is pinned here is promised to every later release."""

import inspect
import json
import subprocess
import sys

import pytest
from jobs import batches, compiled, diagnosed, fit, recorded, slowly

import uplift_nb


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.fixture(scope="module")
def recording():
    return recorded(fit, compiled(step_s=0.005), batches(20).map(slowly(0.04)))


def test_names():
    functions = {"current", "diagnose", "experiment", "record", "step", "tune", "wizard"}
    functions |= {"compare", "load", "profile"}
    types = {"Finding", "Recorder", "Recording", "Report", "UpliftError"}
    types |= {"Comparison", "Targets", "Tuning"}
    assert set(uplift_nb.__all__) == functions | types
    assert public(uplift_nb) == functions | types | {
        "load_ipython_extension",
        "unload_ipython_extension",
    }
    assert public(uplift_nb.Recorder) == {"snapshot"}
    assert public(uplift_nb.Recording) == {
        "steps",
        "stages",
        "devices",
        "save",
        "to_tensorboard",
        "with_cloud_monitoring",
    }
    assert public(uplift_nb.Report) == {"cause", "findings", "to_dict", "to_frame"}
    assert public(uplift_nb.Comparison) == {"to_frame"}
    assert [*inspect.signature(uplift_nb.Tuning).parameters][:3] == [
        "dataset",
        "code",
        "comparison",
    ]
    assert hasattr(uplift_nb.Tuning, "diff")
    assert " ".join(inspect.signature(uplift_nb.Targets).parameters) == (
        "median_s p95_s examples_per_s speedup variation input_wait_fraction utilization"
    )


def test_arguments():
    def arguments(function):
        return [
            (p.name, p.kind.name, p.default)
            for p in inspect.signature(function).parameters.values()
        ]

    targets = ("targets", "KEYWORD_ONLY", None)
    subject = [(name, "POSITIONAL_OR_KEYWORD", None) for name in ("model", "dataset")]
    budget = ("budget_s", "KEYWORD_ONLY", 60)
    assert arguments(uplift_nb.current) == arguments(uplift_nb.wizard) == []
    path, expose, logdir = ((name, "KEYWORD_ONLY", None) for name in ("path", "expose", "logdir"))
    assert arguments(uplift_nb.record) == [path, targets, expose]
    assert arguments(uplift_nb.profile) == [*subject, logdir]
    assert arguments(uplift_nb.Recording.save)[2:] == [("overwrite", "KEYWORD_ONLY", False)]
    for function, names in (
        (uplift_nb.load, "path"),
        (uplift_nb.compare, "before after"),
        (uplift_nb.Recording.save, "self path overwrite"),
        (uplift_nb.Recording.to_tensorboard, "self logdir"),
        (uplift_nb.Recording.with_cloud_monitoring, "self project instance metrics client"),
    ):
        assert " ".join(inspect.signature(function).parameters) == names
    assert arguments(uplift_nb.experiment)[1:] == [
        *subject,
        ("values", "KEYWORD_ONLY", None),
        budget,
    ]
    assert arguments(uplift_nb.tune) == [*subject, budget, ("pure", "KEYWORD_ONLY", ())]
    assert arguments(uplift_nb.step) == [("examples", "KEYWORD_ONLY", None)]
    assert arguments(uplift_nb.diagnose) == [("recording", "POSITIONAL_OR_KEYWORD", None), targets]


@pytest.mark.parametrize("empty", [False, True])
def test_columns(recording, empty):
    recording = recorded(lambda: None) if empty else recording
    assert " ".join(recording.steps) == (
        "run epoch warmup start_s duration_s input_wait_s compute_s host_s examples host_function "
        "step count longest_s sync_s worker"
    )
    assert " ".join(recording.stages) == (
        "run stage label fused function file line elements per_element_s per_batch_s share "
        "parallelism buffer_fill buffer_bytes worker"
    )
    assert " ".join(recording.devices) == (
        "run device time_s utilization memory_bytes memory_limit_bytes label span_s sm_activity "
        "tensor_activity dram_activity temperature_c temperature_limit_c power_w power_limit_w "
        "default_power_limit_w clock_mhz max_clock_mhz memory_clock_mhz throttled_heat "
        "throttled_power throttled_brake pcie_in_bytes_per_s pcie_out_bytes_per_s "
        "pcie_replays_per_s pcie_generation pcie_max_generation pcie_width pcie_max_width "
        "link_in_bytes_per_s link_out_bytes_per_s link_limit_bytes_per_s link_errors_per_s "
        "peak_bytes reserved_bytes stranded_bytes retries "
        "quota_cores quota_utilization throttled_quota read_bytes_per_s "
        "write_bytes_per_s processes queued_threads operations_per_s latency_s queue_depth "
        "pressure worker"
    )
    assert " ".join(uplift_nb.diagnose(recording).to_frame()) == (
        "id cause severity summary fix evidence experiment stage function file line worker "
        "estimated_speedup "
        "estimated_saving_s outcome layer host worker_cause since_step since_s"
    )


def test_json(recording):
    report = uplift_nb.diagnose(recording)
    result = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert result == report.to_dict()
    assert " ".join(result) == (
        "format_version cause summary findings time steps warmup_steps validation_steps "
        "validation_s closing_s unavailable targets is_cut_short"
    )
    assert " ".join(result["steps"]) == (
        "count total_s median_s p95_s p99_s variation examples_per_s input_wait_fraction "
        "compute_fraction host_fraction idle_gaps longest_idle_gap_s"
    )
    assert (result["format_version"], result["steps"]["count"]) == (1, 19)
    assert set(result["findings"][0]) == public(report.findings[0]) == set(report.to_frame())
    assert result["unavailable"]["gpu"]


def test_every_result_has_text_and_html(recording):
    report = uplift_nb.diagnose(recording)
    for result in (recording, report, report.findings[0]):
        assert "map(" in repr(result)
        assert "map(" in result._repr_html_()


def test_without_training_figures_are_missing_and_not_zero():
    result = diagnosed(lambda: None).to_dict()
    assert result["cause"] == "unknown"
    assert result["steps"]["median_s"] is result["steps"]["input_wait_fraction"] is None


@pytest.mark.parametrize("examples", [-1, 2.5, "32", True])
def test_step_refuses_what_is_no_count(examples):
    with pytest.raises(uplift_nb.UpliftError, match="whole number"):
        uplift_nb.step(examples=examples)


def test_diagnose_says_what_to_pass():
    with pytest.raises(uplift_nb.UpliftError, match=r"recorder\.snapshot\(\)"):
        uplift_nb.diagnose(uplift_nb.record())


def test_a_recorder_cannot_be_entered_twice_at_once():
    with uplift_nb.record() as recorder, pytest.raises(uplift_nb.UpliftError, match="already"):
        recorder.__enter__()


def test_marked_steps_are_diagnosed_without_tensorflow_or_widgets():
    program = """
import sys, time
sys.modules.update(tensorflow=None, keras=None, ipywidgets=None, bqplot=None)
import uplift_nb
with uplift_nb.step():
    pass
try:
    uplift_nb.current()
except uplift_nb.UpliftError as error:
    print(error)
with uplift_nb.record():
    for _ in range(15):
        with uplift_nb.step(examples=4):
            time.sleep(0.02)
print(uplift_nb.diagnose().cause)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    assert done.stdout.startswith("No training has been recorded yet.")
    assert done.stdout.endswith("\ncompute\n")


def test_loading_the_extension_imports_no_library_that_it_may_not_need():
    program = """
import sys
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_line_magic("load_ext", "uplift_nb")
print(*sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    loaded = set(done.stdout.split())
    assert "uplift_nb._views.html" in loaded
    assert not loaded & {"jinja2", "requests", "prometheus_client", "bqplot", "pandas", "keras"}
