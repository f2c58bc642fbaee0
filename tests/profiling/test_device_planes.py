"""Made-up captures of accelerators, in the layout of TensorFlow's CUPTI collector."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.compiler.xla.service.hlo_pb2 import HloProto
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from uplift_nb import UpliftError
from uplift_nb._core.capture import Capture, Layer, Op
from uplift_nb._diagnosis import model_layers
from uplift_nb._diagnosis.verdict import judge
from uplift_nb._frameworks.tensorflow.profiler.reading import read
from uplift_nb._views.profile import Profile

LAYERS = Layer("lookup", "Embedding"), Layer("head", "Dense")
STEPS, STEP_US = 4, 10_000
PRODUCT = "uplift.1/head/MatMul:MatMul"


def add_plane(space, name, lines):
    """An event is a name, a start and a length in microseconds, and its stats. Each step has it."""
    plane, events, stats = space.planes.add(name=name), {}, {}

    def stat_id(text):
        number = stats.setdefault(text, len(stats) + 1)
        plane.stat_metadata[number].name = text
        return number

    for line_name, rows in lines.items():
        line = plane.lines.add(name=line_name, timestamp_ns=5000)
        for step in range(STEPS):
            for event_name, start, length, values in rows:
                number = events.setdefault(event_name, len(events) + 1)
                plane.event_metadata[number].name = event_name
                offset = (step * STEP_US + start) * 10**6
                event = line.events.add(
                    metadata_id=number, offset_ps=offset, duration_ps=length * 10**6
                )
                for key, value in values.items():
                    stat = event.stats.add(metadata_id=stat_id(key))
                    if isinstance(value, str):
                        stat.ref_value = stat_id(value)
                    else:
                        stat.int64_value = value + 100 * step * (key == "correlation_id")


def space_with(python=(), pool=(), **streams):
    space = XSpace()
    step = [("train", 0, STEP_US, {"_r": 1}), ("FunctionRun", 1100, 5, {"id": 7}), *python]
    pool = [("ExecutorState::Process", 1200, 3000, {"id": 7}), *pool]
    add_plane(space, "/host:CPU", {"python": step, "tf_Compute/1": pool})
    for number, lines in enumerate(streams.values()):
        add_plane(space, f"/device:GPU:{number}", lines)
    return space


def report_of(space):
    return Profile(judge([]), [], read(space, LAYERS))


def gpu_report():
    copy = {"memcpy_details": "kind_src:pinned kind_dst:device size:4000000 dest:0 async:1"}
    return report_of(
        space_with(
            python=[
                ("EagerLocalExecute: IteratorGetNext", 0, 1000, {}),
                ("EagerKernelExecute", 0, 1000, {}),
            ],
            pool=[
                ("uplift.0/lookup/Gather:ResourceGather", 1200, 2000, {}),
                ("uplift.1/head/Reshape:Reshape", 3300, 2, {}),
                (PRODUCT, 3400, 300, {}),
            ],
            gpu={
                "Stream #14(MemcpyH2D)": [("MemcpyH2D", 3200, 500, copy)],
                "Stream #13(Kernel)": [
                    ("sgemm_128x64_nn", 4000, 1000, {"tf_op": PRODUCT}),
                    ("sgemm_128x64_nt", 5000, 3000, {"tf_op": f"gradient_tape/{PRODUCT}"}),
                ],
                "CUPTI overhead": [("Activity Buffer Request", 0, 9000, {})],
            },
        )
    )


def test_kernels_cpu_ops_copies_and_gaps_are_told_apart():
    report = gpu_report()
    assert report.ops[["type", "layer", "phase", "device"]].values.tolist() == [
        ["MatMul", "head", "backward", "GPU"],
        ["ResourceGather", "lookup", "forward", "CPU"],
        ["MatMul", "head", "forward", "GPU"],
    ]
    assert list(report.ops.total_s) == pytest.approx([3e-3, 2e-3, 1e-3])
    capture = report.to_dict()["capture"]
    parts = [capture[f"{p}_fraction"] for p in ("op", "cpu_op", "copy", "input_wait", "host_gap")]
    assert parts == pytest.approx([0.4, 0.2, 0.05, 0.1, 0.25])
    [copy] = capture["copies"]
    assert (copy["direction"], copy["runs"], copy["size_bytes"]) == ("host to device", 1, 4e6)
    for view in (repr(report), report._repr_html_()):
        assert "On the CPU, beside the GPU" in view and "8 GB/s" in view


def test_several_gpus_give_the_figures_of_one():
    lines = {"Stream #13(Kernel)": [("sgemm", 4000, 1000, {"tf_op": PRODUCT})]}
    ops = report_of(space_with(first=lines, second=lines, idle={})).ops
    assert (len(ops), ops.runs[0], ops.total_s[0]) == (1, 1, pytest.approx(1e-3))


def test_an_eager_kernel_is_of_the_layer_that_launched_it_long_before():
    python = [
        ("uplift.0/lookup", 100, 400, {}),
        ("EagerLocalExecute: Tanh", 200, 200, {}),
        ("EagerKernelExecute", 210, 150, {}),
        ("cuLaunchKernel", 250, 20, {"correlation_id": 1}),
        ("uplift.1/head", 600, 4000, {}),
    ]
    kernel = ("Tanh_GPU_kernel", 2000, 500, {"tf_op": "Tanh:Tanh", "correlation_id": 1})
    ops = report_of(space_with(python, gpu={"Stream #13(Kernel)": [kernel]})).ops
    assert ops[["type", "layer", "device"]].values.tolist() == [
        ["Python", "head", "CPU"],
        ["Tanh", "lookup", "GPU"],
    ]


def test_a_fusion_of_two_layers_is_no_layers():
    proto = HloProto()
    proto.hlo_module.name = "step"
    entry = proto.hlo_module.computations.add(id=1)
    fusions = {
        "fusion.1": [("add", "uplift.0/a"), ("tanh", "uplift.1/b")],
        "gemm_fusion.2": [("add", "uplift.0/a"), ("dot", "gradient_tape/uplift.1/b")],
        "loop_fusion.3": [("exp", "uplift.0/a"), ("parameter", "uplift.1/b")],
    }
    for number, (name, parts) in enumerate(fusions.items(), 2):
        entry.instructions.add(name=name, opcode="fusion", called_computation_ids=[number])
        inner = proto.hlo_module.computations.add(id=number)
        for opcode, scope in parts:
            inner.instructions.add(
                name=f"{opcode}.{number}", opcode=opcode
            ).metadata.op_name = scope
    kernels = [
        ("fusion_1", 2000, 400, {"hlo_module": "step", "hlo_op": "fusion.1"}),
        ("gemm_fusion_2", 3000, 300, {"hlo_module": "step", "hlo_op": "gemm_fusion.2"}),
        ("loop_fusion_3", 4000, 200, {"hlo_module": "step", "hlo_op": "command_buffer"}),
        ("other", 5000, 100, {"hlo_module": "unknown", "hlo_op": "fusion.1"}),
    ]
    space = space_with(gpu={"Stream #13(Kernel)": kernels})
    plane = space.planes.add(name="/host:metadata")
    plane.stat_metadata[1].name = "Hlo Proto"
    plane.event_metadata[1].stats.add(metadata_id=1, bytes_value=proto.SerializeToString())
    report = report_of(space)
    assert report.ops[["layer", "phase"]].values.tolist() == [
        ["(fused by XLA)", "fused"],
        ["head", "backward"],
        ["lookup", "forward"],
        ["(fused by XLA)", "fused"],
    ]
    assert "hides the layer behind 50%" in repr(report)


def test_a_tpus_loop_is_not_counted_beside_its_ops():
    space = space_with()
    ops = [("while.1", 2000, 3000, {}), ("fusion.4", 2100, 2000, {"tf_op": PRODUCT})]
    add_plane(space, "/device:TPU:0", {"XLA Ops": ops, "XLA Modules": [("step", 2000, 3000, {})]})
    assert report_of(space).ops[["layer", "device"]].values.tolist() == [["head", "TPU"]]


def test_a_fused_rnn_gets_no_advice_on_its_kernels():
    name = "uplift.0/lstm/CudnnRNNV3:CudnnRNNV3"
    kernels = [("RNN_cell", 2000 + 20 * n, 10, {"tf_op": name}) for n in range(200)]
    layer = Layer("lstm", "LSTM", shape=(32, 100, 8), has_weights=True, unfused_by=())
    capture = read(space_with(gpu={"Stream #13(Kernel)": kernels}), [layer])
    assert not model_layers.findings(capture, 1.0, 32)


def test_a_capture_with_no_step_or_no_op():
    with pytest.raises(UpliftError, match="no step"):
        read(XSpace(), ())
    report = report_of(space_with())
    assert report.layers.empty and "none of TensorFlow's ops" in repr(report)
    assert "Timeline" in report._repr_html_() and report._answer("?").tone == "unknown"


@given(st.lists(st.tuples(st.integers(-5, 25), st.integers(0, 10)), max_size=8))
def test_overlapping_stretches_count_once(spans):
    rows = np.array([(start, start + length) for start, length in spans], float).reshape(-1, 2)
    capture = Capture(np.array([0.0, 20.0]), (), (), {"forward": rows})
    expected = [any(start <= t < end for start, end in rows) for t in range(20)]
    assert capture.covered(["forward"], np.arange(21.0)) == pytest.approx(np.array(expected, float))
    assert sum(capture.split().values()) == pytest.approx(1)


@pytest.mark.parametrize(("each_us", "ids"), [(20, ["op-loop"]), (1500, [])])
def test_a_loop_of_large_ops_is_not_called_one_of_small_ops(each_us, ids):
    def op(kind, seconds):
        return Op(kind, kind, "GPU", 0, "forward", np.full(4, 30 * seconds), 30, seconds, loop=0)

    ops = op("Conv2D", each_us * 1e-6), *(op(f"Shape{n}", 1e-6) for n in range(20))
    capture = Capture(np.arange(5.0), (Layer("scan", "Scan", shape=(8, 30, 4)),), ops, {})
    assert [finding.id for finding in model_layers.findings(capture, 1.0, 8)] == ids
