"""What the kit reads while a user waits does not grow with their code or their data."""

import queue

import pytest

from uplift_nb._core.risks import CHANGING, UNKNOWN
from uplift_nb._experiments.borrowing import reachable
from uplift_nb._experiments.purity import constants, index, syntax
from uplift_nb._experiments.purity.analysis import analyse
from uplift_nb._experiments.purity.workers import risks_in_workers


class Scaling:
    def __init__(self):
        self.factor_of_scaling = 2

    def __call__(self, x):
        return x * self.factor_of_scaling


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    """The texts that get parsed, in a program of 40 large files. One of them changes the factor."""
    files = [tmp_path / f"part{number}.py" for number in range(40)]
    for number, file in enumerate(files):
        use = "it.factor_of_scaling += 1" if number == 7 else "print(it.factor_of_scaling)"
        filling = f"# {tmp_path} {number}".ljust(index.MOST_WHILE_TRAINING // 10)
        file.write_text(f"def use(it):\n    {use}\n{filling}\n")
    monkeypatch.setattr(constants, "_users_files", lambda count: [*map(str, files)])
    texts, parse = set(), syntax.parse
    monkeypatch.setattr(syntax, "parse", lambda text: texts.add(text) or parse(text))
    return texts


@pytest.mark.parametrize(
    "find_risks",
    [lambda each: analyse(each).risks, lambda each: risks_in_workers(each, lambda _: False)],
)
def test_a_limited_analysis_gives_up_and_vouches_for_nothing(parsed, find_risks):
    with index.limited():
        [risk] = find_risks(Scaling())
    assert risk.kind == UNKNOWN and "more code than was followed" in risk.reason
    assert len(parsed) <= 11
    assert [risk.kind for risk in find_risks(Scaling())] == [CHANGING]


def test_a_glance_sees_a_near_obstacle_and_little_of_large_data():
    rows, pending = [{"row": [number]} for number in range(20_000)], queue.Queue()

    def read():
        return rows, pending.get()

    with reachable.glancing():
        found = reachable.find_reachable([read])
    assert [name for name, _ in found.obstacles] == ["pending"]
    assert len(found.objects) + len(found.plain) < 4 * reachable.GLANCED_ITEMS
    assert len(reachable.find_reachable([read]).plain) == 2 * len(rows)
