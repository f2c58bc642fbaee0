"""The live verdict on a cluster, and which machine's series stand beside which worker."""

from dataclasses import replace
from html.parser import HTMLParser
from math import nan

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uplift_nb._core.workers import Scraped
from uplift_nb._frontends.notebook.cluster_frame import frame
from uplift_nb._monitoring.prometheus import Sample
from uplift_nb._monitoring.prometheus_nodes import Machine, _matched
from uplift_nb._monitoring.prometheus_workers import _without_replaced


def worker(number, wait=0.01, compute=0.04, step_s=0.2, has_sync=True, **facts):
    parts = {"input_wait": wait, "compute": step_s - wait, "host": 0.0}
    if has_sync:
        parts |= {"compute": compute, "sync": step_s - wait - compute}
    labels = {"job": "training", "instance": f"10.0.0.{number}:9464"}
    found = Scraped(labels, f"node-{number}", f"worker {number}", 3, True, 1, 0.1, 500, step_s)
    return replace(found, **{"parts": parts, **facts})


def shown(*workers, nodes=None):
    return frame(workers, nodes, "http://prometheus", "")


def words(*workers):
    return " ".join(shown(*workers).text("").split())


@pytest.mark.parametrize(
    ("slow", "says"),
    [
        ({"wait": 0.15}, "150 ms of each 200 ms step waiting for input, where a usual worker"),
        (
            {"compute": 0.18},
            "180 ms of each 200 ms step on compute, where a usual worker spends 40",
        ),
    ],
)
def test_a_straggler_is_named_and_comes_first(slow, says):
    text = words(worker(0), worker(1), worker(2, **slow))
    assert f"Worker 2 holds the others back Worker 2 on node-2 spends {says}" in text
    assert text.index("worker 2 node-2") < text.index("worker 0 node-0")


@pytest.mark.parametrize(("first_s", "is_blamed"), [(0.2, False), (0.3, True), (nan, True)])
def test_of_equally_slow_pipelines_the_one_that_waits_most_is_no_straggler(first_s, is_blamed):
    others = (worker(number, wait=0.02, slowest_stage_s=0.19) for number in (1, 2))
    text = words(worker(0, wait=0.08, slowest_stage_s=first_s), *others)
    assert ("Worker 0 holds the others back" in text) == is_blamed


@pytest.mark.parametrize(
    ("workers", "title", "says"),
    [
        ([worker(0), worker(1), worker(2)], "No straggler", "about equal"),
        ([worker(n, wait=0.15) for n in range(3)], "No straggler", "input 75%"),
        ([worker(0), worker(1)], "No straggler in what can be seen", "1 of the job's 3"),
        (
            [worker(0, has_sync=False), worker(1, compute=0.18), worker(2, compute=0.18)],
            "No straggler in what can be seen",
            "Only waiting for input and host work",
        ),
        ([worker(0), worker(0, wait=0.15)], "2 of 2 workers are training", "several jobs"),
        ([worker(0), worker(1, 0.9, step_s=1)], "2 of 2 workers are training", "not train in step"),
        ([worker(0), worker(1, 0.15, steps=4)], "2 of 2 workers are training", "too early"),
        ([worker(n, parts={}) for n in range(3)], "3 of 3 workers are training", "not be measured"),
        (
            [worker(n, wait=0.15 * n, name="", cluster_size=0) for n in range(2)],
            "2 of 2 workers are training",
            "TF_CONFIG",
        ),
        (
            [worker(0), worker(1), worker(2, wait=0.15, scrape_age_s=200)],
            "1 of 3 workers is not reporting",
            "stale: scraped 3 min ago",
        ),
        (
            [worker(0, step_age_s=70), worker(1, step_age_s=70), worker(2, is_up=False)],
            "1 of 3 workers is not reporting",
            "no step for 70 s",
        ),
        ([worker(0, step_age_s=70)], "1 of 1 worker is taking no steps", "validating"),
        ([worker(0, step_age_s=70, step_s=60)], "1 of 1 worker is training", "takes 60.0 s"),
        ([Scraped({}, "a", steps=0)], "1 of 1 worker is starting", "no step yet"),
    ],
)
def test_nobody_is_blamed_without_evidence(workers, title, says):
    assert shown(*workers).headline.title == title
    assert says in words(*workers)
    assert not any(row.is_straggler for row in shown(*workers).workers.rows)


def test_a_worker_that_moved_is_not_listed_twice():
    gone, moved = worker(1, is_up=False), worker(7, name="worker 1")
    other = worker(2, is_up=False)
    assert _without_replaced([gone, moved, other]) == [moved, other]


def tags(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, [n for n, _ in attributes]))
    parser.feed(page)
    return found


@given(
    st.lists(st.sampled_from([*"<>\"'&`\n\x1b", "<img src=x>", "    "]) | st.text()).map("".join)
)
def test_labels_stay_text(label):
    def view(label):
        slow = worker(2, wait=0.15, host=label, name=label)
        found = shown(worker(0), worker(1), slow, nodes=[Machine()] * 3)
        return replace(found, trouble=label)

    assert tags(view(f"a{label}").html("")) == tags(view("a").html(""))
    assert "\x1b" not in view(label).text("")


@pytest.mark.parametrize(
    ("mine", "theirs", "is_match"),
    [
        ({"host": "gpu-1"}, {"nodename": "gpu-1"}, True),
        ({"host": "gpu-1.example"}, {"Hostname": "GPU-1"}, True),
        ({"host": "gpu-1"}, {"hostname": "gpu-1.example"}, True),
        ({"host": "gpu-1"}, {"instance": "gpu-1:9400"}, True),
        ({"host": "pod", "node": "gpu-1"}, {"Hostname": "gpu-1"}, True),
        ({"host": "container"}, {"instance": "10.0.0.1:9100"}, True),
        ({"host": "gpu-1"}, {"nodename": "gpu-10"}, False),
        ({"host": "10.0.0.5"}, {"instance": "10.0.0.6:9100"}, False),
        ({"host": ""}, {}, False),
    ],
)
def test_a_worker_finds_its_machine(mine, theirs, is_match):
    one = Scraped({"instance": "10.0.0.1:9464", **mine}, mine["host"])
    (found,) = _matched([one], [Sample({"instance": "10.9.9.9:1", **theirs}, 1)])
    assert bool(found) == is_match


def test_an_address_that_machines_share_names_none():
    tunnelled = [Scraped({"instance": f"localhost:{n}"}, f"gpu-{n}") for n in (1, 2)]
    exporter = Sample({"instance": "localhost:9100", "nodename": "laptop"}, 1)
    assert _matched(tunnelled, [exporter]) == [None, None]
