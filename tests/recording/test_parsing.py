"""Reading the user's source again goes unnoticed, and survives other threads."""

import ast
import gc
import linecache
import warnings

import pytest

from uplift_nb._core import parsing
from uplift_nb._experiments.editing import bytecode
from uplift_nb._experiments.purity import syntax
from uplift_nb._recorder.loop_flow import read_flow

DOUBTFUL = r"""
def train(texts):
    for text in texts:
        batch = text.split("\d") if len(text) is 1 else []
        step(batch)
"""


@pytest.mark.parametrize("action", ["always", "error"])
def test_warnings_about_the_users_source_are_not_given_again(tmp_path, action):
    path, names = tmp_path / "cell.py", {}
    path.write_text(DOUBTFUL)
    linecache.checkcache()
    with pytest.warns((SyntaxWarning, DeprecationWarning)):
        exec(compile(DOUBTFUL, str(path), "exec"), names)
    code = names["train"].__code__
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        before = list(warnings.filters)
        assert read_flow(str(path), code, 5)
        assert syntax.definition_of(names["train"]).name == "train"
        assert bytecode.holds(DOUBTFUL, code)
        assert warnings.filters == before
    assert not caught


def test_a_warning_that_is_shown_once_stays_so():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            warnings.warn("the user's own", stacklevel=1)
            parsing.compile_quietly(parsing.parse(DOUBTFUL))
    assert len(caught) == 1


def test_source_is_parsed_although_another_parse_interrupts_it():
    def interrupt(phase, details):
        if not interruptions:
            interruptions.append(ast.parse("1"))

    source, interruptions = "x = f(y)\n" * 2000, []
    gc.collect()
    gc.callbacks.append(interrupt)
    try:
        tree = parsing.parse(source)
    finally:
        gc.callbacks.remove(interrupt)
    assert len(tree.body) == 2000 and interruptions
