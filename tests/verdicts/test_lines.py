"""Which lines a finding names, from made-up samples."""

import pytest

from uplift_nb._core.observations import CodeProfile, HotLine
from uplift_nb._core.source import Source
from uplift_nb._diagnosis.advice.neutral import Advice
from uplift_nb._diagnosis.kinds import make_finding
from uplift_nb._diagnosis.lines import point_at_line

LOAD = Source("load", "train.py", 3)


@pytest.mark.parametrize(("samples", "is_named"), [(45, True), (15, False)])
def test_a_second_slow_line_gets_its_own_fix(samples, is_named):
    lines = (
        HotLine(Source("load", "train.py", 5), (LOAD,), "", "", 55),
        HotLine(Source("load", "train.py", 4), (LOAD,), "pandas", "__getitem__", samples),
    )
    finding = make_finding("slow-stage", severity="problem", summary="", fix="Add workers.")
    finding = point_at_line(finding, CodeProfile(lines), LOAD, Advice())
    assert finding.line == 5 and finding.fix.startswith("Add workers.")
    assert ("45% goes to train.py line 4." in finding.fix) == is_named
    assert ("to_numpy" in finding.fix) == is_named
