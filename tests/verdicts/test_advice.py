"""The rules name no framework, and a run gets advice only in its own framework's terms."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from replay import FOLDER

import uplift_nb
from uplift_nb._core.hardware import OutOfMemory, Placement
from uplift_nb._diagnosis.advice.neutral import Advice
from uplift_nb._diagnosis.verdict import judge

NAMES = r"tensorflow|keras|jax|torch|\btf[._]"
THEIR_TERMS = re.compile(
    rf"{NAMES}|autotun|`fit`|`compile|jit_compile|steps_per_|_on_batch|_freq|_steps`|\.cache\("
    r"|\.repeat\(|num_parallel|workers=",
    re.IGNORECASE,
)
PACKAGE = Path(uplift_nb.__file__).parent


def relabel(run, framework):
    def own(part):
        return replace(part, framework=framework) if part and part.framework else part

    parts = {name: tuple(map(own, getattr(run, name))) for name in ("stages", "compiles")}
    parts["validation"] = run.validation and relabel(run.validation, framework)
    return replace(run, framework=framework, placement=own(run.placement), **parts)


def last_run(name):
    return uplift_nb.load(next(FOLDER.glob(name)))._runs[-1]


def test_no_recorded_fault_gets_another_frameworks_advice():
    reworded = set()
    for path in FOLDER.glob("*/*.uplift"):
        runs = uplift_nb.load(path)._runs
        known, unknown = judge(runs), judge([relabel(run, "Paddle") for run in runs])
        assert unknown.cause == known.cause, path.name
        for was, finding in zip(known.findings, unknown.findings, strict=True):
            assert (finding.id, finding.line) == (was.id, was.line)
            assert finding.fix
            assert not THEIR_TERMS.search(finding.fix), (path.name, finding.fix)
            told = " ".join([finding.summary, *finding.evidence]).replace("Paddle", "")
            for reason in (run.unavailable.get("stages") for run in runs):  # an adapter's own words
                told = told.replace(str(reason), "")
            assert not re.search(r"TensorFlow|Keras|tf\.data", told), (path.name, told)
            reworded |= {finding.id} if THEIR_TERMS.search(was.fix) else set()
    assert reworded >= {"slow-stage", "eager-step", "retracing", "slow-callback", "small-batch"}


def test_no_neutral_phrase_names_a_framework():
    phrases = [text for name, text in vars(Advice).items() if name[0] != "_" and type(text) is str]
    assert len(phrases) > 10
    assert not [text for text in phrases if THEIR_TERMS.search(text)]


@pytest.mark.parametrize("obstacle", ["build", "libraries", "setting", "scope", None])
def test_an_unknown_framework_on_the_cpu_is_judged_after_saving(tmp_path, obstacle):
    placement = Placement("Paddle", "cpu", seen=1, obstacle=obstacle)
    run = replace(last_run("healthy/*"), framework="", stages=(), placement=placement)
    uplift_nb.Recording([replace(run, reason_codes={})]).save(tmp_path / "a")
    report = uplift_nb.diagnose(uplift_nb.load(tmp_path / "a"))
    [finding] = [finding for finding in report.findings if finding.cause == "placement"]
    assert not THEIR_TERMS.search(f"{finding.summary} {finding.fix}".replace("Paddle", ""))
    assert not report.to_dict()["is_cut_short"]


@pytest.mark.parametrize(
    ("framework", "says"),
    [("Keras", "`gradient_accumulation_steps`"), ("Paddle", "with gradient accumulation")],
)
def test_running_out_of_memory(framework, says):
    run = replace(relabel(last_run("healthy/*"), framework), out_of_memory=OutOfMemory(0, False))
    assert says in judge([run]).findings[0].fix


def test_a_marked_loop_gets_the_advice_of_its_pipelines_framework():
    run = last_run("input/*prefetch*")
    marked = replace(run, kind="loop", framework="", placement=None)
    assert judge([marked]).findings[0].fix.endswith(".prefetch(2)")


def test_only_the_advice_names_a_framework():
    paths = [*PACKAGE.glob("_diagnosis/*.py"), *PACKAGE.glob("_core/*.py")]
    assert len(paths) > 40
    assert not [path.name for path in paths if re.search(NAMES, path.read_text(), re.IGNORECASE)]
