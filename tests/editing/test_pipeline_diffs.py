"""Each diff is applied and the whole program is run again, to see what it really builds."""

import gc
import runpy
import textwrap
from contextlib import nullcontext
from functools import partial

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tuned import candidates_of, expect_same

from uplift_nb._api import process
from uplift_nb._frameworks.tensorflow.experiments.tuning import tuner
from uplift_nb._frameworks.tensorflow.experiments.tuning.candidates import Recipe
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.replaying import other_pipelines
from uplift_nb._frameworks.tensorflow.experiments.tuning.diff.writing import Checks, write_fix
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.equivalence import is_same_pipeline
from uplift_nb._frameworks.tensorflow.tfdata.reading import read
from uplift_nb._frameworks.tensorflow.tfdata.tree import AUTOTUNE

HEAD = """\
import tensorflow as tf
rows = tf.reshape(tf.range(72.0), (24, 3))
def load(x): return x * 2
def jitter(x): return x + tf.random.uniform(())
"""
SLICES = "tf.data.Dataset.from_tensor_slices(rows)"
PARALLEL = Recipe(calls=AUTOTUNE)
CACHED = Recipe(caches=True)
EARLY = Recipe(shuffles_early=True, batches_early=True)

with_and_without_hooks = pytest.mark.parametrize(
    "is_watched", [True, pytest.param(False, marks=pytest.mark.slow)]
)


def fix_for(names, recipe):
    """The fix, and the pipeline that it is to give."""
    others = other_pipelines(names["train"])
    candidates = candidates_of(names["train"], has_second_check=False)
    candidates._probe.waits = lambda node: (recipe.calls or 0) > 1
    tree, data = candidates.made(recipe).tree, candidates._data
    checks = Checks(others, fits=partial(tuner._have_room, data, tree))
    return write_fix(data.tree, tree, names, checks), build(tree)


def run(path, text, *, is_watched=True):
    path.write_bytes(text.encode())
    with process.hooks() if is_watched else nullcontext():
        return runpy.run_path(str(path))


def changed(folder, body, recipe, *, head=HEAD, is_watched=True):
    """The changed program after its head, which has been run and found to be right."""
    names = run(folder / "job.py", head + textwrap.dedent(body), is_watched=is_watched)
    fix, tuned = fix_for(names, recipe)
    assert fix.diff and not fix.steps, fix
    again = run(folder / "changed.py", fix.sources[0].after, is_watched=False)
    assert is_same_pipeline(read(tuned), read(again["train"])), fix.diff
    if "val" in names:
        expect_same(list(again["val"]), list(names["val"]))
    return fix.sources[0].after.removeprefix(head)


def refused(folder, body, recipe):
    fix, _ = fix_for(run(folder / "job.py", HEAD + textwrap.dedent(body)), recipe)
    assert fix.diff is None, fix.diff
    return fix


@with_and_without_hooks
def test_a_chain_over_several_lines_keeps_each_comment_with_its_call(tmp_path, is_watched):
    body = f"""\
    AUTO = tf.data.AUTOTUNE
    train = (
        {SLICES}  # all rows
        # A new order in each epoch.
        .shuffle(24)  # of all
        .map(load)  # slow
        .batch(4)  # fits
    )
    """
    recipe = Recipe(calls=AUTOTUNE, caches=True)
    assert changed(tmp_path, body, recipe, is_watched=is_watched) == textwrap.dedent(f"""\
    AUTO = tf.data.AUTOTUNE
    train = (
        {SLICES}  # all rows
        .map(load, num_parallel_calls=AUTO)  # slow
        .cache()
        # A new order in each epoch.
        .shuffle(24)  # of all
        .batch(4)  # fits
        .prefetch(AUTO)
    )
    """)


@with_and_without_hooks
def test_statements_in_a_function_stay_statements(tmp_path, is_watched):
    body = f"""\
    def make(size):
        ds = {SLICES}

        # Decode.
        ds = ds.map(load)  # slow
        ds = ds.shuffle(24, seed=1)
        ds = ds.batch(size)
        return ds
    train = make(4)
    """
    assert changed(tmp_path, body, EARLY, is_watched=is_watched).splitlines()[1:-2] == [
        f"    ds = {SLICES}",
        "    ds = ds.shuffle(24, seed=1)",
        "    ds = ds.batch(size)",
        "    # Decode.",
        "    ds = ds.map(load)  # slow",
        "    ds = ds.prefetch(tf.data.AUTOTUNE)",
    ]


HELPER = f"""\
def make(training):
    ds = {SLICES}
    if training:
        ds = ds.shuffle(24)
    ds = ds.map(load)
    if training:
        ds = ds.map(jitter)
    return ds.batch(4)
train, val = make(True), make(False)
"""


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_helper_for_both_sets_leaves_the_validation_data_as_it_is(tmp_path, is_watched):
    lines = changed(tmp_path, HELPER, CACHED, is_watched=is_watched).splitlines()
    assert lines[2:5] == ["    ds = ds.map(load)", "    ds = ds.cache()", "    if training:"]


def test_a_helper_is_not_changed_in_a_way_that_would_freeze_its_other_dataset(tmp_path):
    body = f"""\
    def make(function):
        return {SLICES}.map(function).batch(4)
    train, views = make(load), make(jitter)
    """
    fix = refused(tmp_path, body, CACHED)
    assert "also build `views`" in fix.notes[0]
    assert fix.steps[0] == "After `batch(4)` (job.py line 6), add `.cache()`."


def test_a_cache_goes_into_the_branch_for_training_if_the_other_set_cannot_have_one(tmp_path):
    body = f"""\
    def make(function, training):
        ds = {SLICES}.map(function)
        if training:
            ds = ds.shuffle(24)
        return ds.batch(4)
    train, views = make(load, True), make(jitter, False)
    """
    assert "    if training:\n        ds = ds.cache()\n" in changed(tmp_path, body, CACHED)


@pytest.mark.parametrize(
    "between",
    [
        "val = ds.take(4)",
        "if len(rows) > 99: ds = ds.map(jitter)",
        "size = 5\ndef load(x): return x",
    ],
)
def test_nothing_moves_past_code_that_would_notice(tmp_path, between):
    body = f"size = 9\nds = {SLICES}.map(load)\n{between}\ntrain = ds.shuffle(size, seed=1)\n"
    fix = refused(tmp_path, body, Recipe(shuffles_early=True))
    assert fix.steps[0].startswith("Move `shuffle(") and "line 6" in fix.steps[0]


def test_no_cache_goes_behind_a_branch_that_did_not_run(tmp_path):
    body = f"""\
    def make(augment):
        ds = {SLICES}
        if augment:
            ds = ds.map(jitter)
        return ds.map(load).batch(4)
    train = make(False)
    """
    assert "job.py line 8 makes, which did not run" in refused(tmp_path, body, CACHED).notes[0]


def test_one_line_in_a_loop_cannot_be_changed_for_one_of_its_stages(tmp_path):
    body = f"train = {SLICES}\nfor f in (load, jitter):\n    train = train.map(f)\n"
    assert "would not make the pipeline" in refused(tmp_path, body, CACHED).notes[0]


def test_threads_get_their_options_and_tensorflow_its_import(tmp_path):
    head = "from tensorflow import data\n"
    body = "options = 1\ntrain = data.Dataset.range(24).map(lambda x: x * 2, 1).batch(4)\n"
    assert changed(tmp_path, body, Recipe(calls=999), head=head) == textwrap.dedent(f"""\
    import tensorflow as tf
    {head}\
    options = 1
    options_2 = tf.data.Options()
    options_2.threading.private_threadpool_size = 999
    train = (
        data.Dataset.range(24)
        .map(lambda x: x * 2, 999)
        .batch(4)
        .prefetch(tf.data.AUTOTUNE)
        .with_options(options_2)
    )
    """)


def test_files_are_listed_in_order_and_shuffled_behind_the_cache(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    body = f"""\
    files = tf.data.Dataset.list_files("{tmp_path}/*.txt")
    train = files.map(lambda path: tf.strings.length(tf.io.read_file(path))).batch(2)
    """
    text = "".join(changed(tmp_path, body, CACHED).split())
    assert 'txt",shuffle=False)' in text and ".cache().shuffle(3).batch(2)" in text


def test_readers_and_both_branches_of_a_zip_are_changed(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("1\n2\n")
    body = f"""\
    lines = tf.data.TextLineDataset(["{tmp_path}/a", "{tmp_path}/b"])
    train = lines.shuffle(4).batch(2)
    """
    assert "num_parallel_reads=tf.data.AUTOTUNE" in changed(tmp_path, body, PARALLEL)
    body = f"train = tf.data.Dataset.zip(({SLICES}.map(load), {SLICES}.map(load)))\n"
    assert changed(tmp_path, body, PARALLEL).count("num_parallel_calls") == 2


def test_a_stage_inside_a_loader_of_keras_is_named_with_that_loader(tmp_path):
    body = """\
    import keras
    train = keras.utils.timeseries_dataset_from_array(rows, None, 3, batch_size=4)
    """
    fix = refused(tmp_path, body, Recipe(calls=8))
    assert "inside `timeseries_dataset_from_array` (job.py line 6)" in " ".join(fix.steps)
    assert "batch_size=4)\n    .prefetch(" in changed(tmp_path, body, Recipe())


def test_a_function_that_was_edited_since_it_ran_gets_no_diff(tmp_path):
    text = f"{HEAD}def make():\n    return {SLICES}.map(load)\ntrain = make()\n"
    names = run(tmp_path / "job.py", text)
    (tmp_path / "job.py").write_text(text.replace("x * 2", "jitter(x)"))
    fix, _ = fix_for(names, CACHED)
    assert fix.diff is None and "edited since" in fix.notes[0] and "line 6" in fix.steps[0]


@with_and_without_hooks
def test_a_pipeline_over_several_cells_changes_each_of_them(shell, is_watched):
    cells = [
        HEAD,
        f"%pwd\nds = {SLICES}\nds = ds.shuffle(24, seed=3)  # mix",
        "%%time\nds = ds.map(load)",
        "train = ds.batch(4)\ntrain",
    ]
    with process.hooks() if is_watched else nullcontext():
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()
    fix, tuned = fix_for(shell.user_ns, CACHED)
    assert [(source.cell, source.after) for source in fix.sources] == [
        (2, f"%pwd\nds = {SLICES}"),
        (3, "%%time\nds = ds.map(load)\nds = ds.cache()\nds = ds.shuffle(24, seed=3)  # mix"),
        (4, "train = ds.batch(4).prefetch(tf.data.AUTOTUNE)\ntrain"),
    ], fix
    for source in fix.sources:
        shell.run_cell(source.after).raise_error()
    assert is_same_pipeline(read(tuned), read(shell.user_ns["train"]))


STAGES = [
    *("map(load)", "map(lambda x: x + 1)", "map(map_func=load, num_parallel_calls=1)"),
    *("shuffle(7, seed=1)", "repeat(2)", "skip(1)", "cache()", "prefetch(1)"),
]


@st.composite
def programs(draw):
    """A helper for two datasets, in a mixture of all the ways to write one."""
    lines = [f"ds = {SLICES}"]
    stages = [*draw(st.lists(st.sampled_from(STAGES), max_size=3)), "map(load)"]
    stages = [*draw(st.permutations(stages)), "batch(size)"]
    while stages:
        count = draw(st.integers(1, 3))
        some, stages = stages[:count], stages[count:]
        note = draw(st.sampled_from(["", f"  # note {len(stages)}"]))
        forms = [
            [f"ds = ds.{'.'.join(some)}{note}"],
            ["ds = (", "\tds", *(f"\t.{stage}{note}" for stage in some), ")"],
            ["ds = ds \\", *(f"\t.{s} \\" for s in some[:-1]), f"\t.{some[-1]}{note}"],
            [f"ds = (ds.{some[0]}{note}", *(f"      .{s}" for s in some[1:]), ")"],
            ["# about these", *(f"ds = ds.{stage}{note}" for stage in some)],
            ["if training:", *(f"\tds = ds.{stage}{note}" for stage in some)],
            [f"if training: ds = ds.{'.'.join(some)}"],
        ]
        lines += draw(st.sampled_from(forms))
    body = ["def make(size, training):", *(f"\t{line}" for line in [*lines, "return ds"])]
    text = HEAD + "\n".join([*body, "train = make(4, True)", "val = make(4, False)", ""])
    text = text.replace("\t", draw(st.sampled_from(["\t", "  ", "    "])))
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


RECIPES = st.builds(
    Recipe,
    st.sampled_from([None, AUTOTUNE, 99]),
    st.booleans(),
    st.booleans(),
    caches=st.booleans(),
)


def check_program(folder, text, recipe):
    gc.freeze()  # an earlier program's dataset could pass for one of this program's
    names = run(folder / "job.py", text)
    fix, tuned = fix_for(names, recipe)
    assert "failed" not in " ".join(fix.notes), text
    if fix.diff is None:
        assert all("job.py line" in step or "the new" in step for step in fix.steps)
        assert "training:" in text or tuned is names["train"] or not fix.steps, fix
        return
    after = fix.sources[0].after
    again = run(folder / "changed.py", after, is_watched=False)
    assert is_same_pipeline(read(tuned), read(again["train"])), fix.diff
    for _ in range(2):
        expect_same(list(again["val"]), list(names["val"]))
    assert "ds = ds" not in map(str.strip, after.splitlines())
    assert after.count("#") == text.count("#")
    assert after.count("\r\n") == after.count("\n") * ("\r" in text)


@settings(max_examples=6, phases=[Phase.generate])  # shrinking would take minutes
@given(programs(), RECIPES)
def test_any_program_builds_the_tuned_pipeline_once_changed(tmp_path_factory, text, recipe):
    check_program(tmp_path_factory.mktemp("program"), text, recipe)


@pytest.mark.slow
@settings(max_examples=60, phases=[Phase.generate])
@given(programs(), RECIPES)
def test_many_more_programs(tmp_path_factory, text, recipe):
    check_program(tmp_path_factory.mktemp("program"), text, recipe)
