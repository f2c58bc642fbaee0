"""The `read-vs-decode` experiment: reading alone, and then each later stage added."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import tensorflow as tf

from uplift_nb._core import units
from uplift_nb._core.outcome import Outcome
from uplift_nb._experiments import values as checked
from uplift_nb._experiments.arms import Arm, Plan, StopRule, Timing
from uplift_nb._experiments.batches import Batches
from uplift_nb._experiments.harness import Harness
from uplift_nb._frameworks.tensorflow.experiments.pipeline_data import PipelineData, pipeline_of
from uplift_nb._frameworks.tensorflow.tfdata.building import build
from uplift_nb._frameworks.tensorflow.tfdata.elements import ElementSample, sample, source
from uplift_nb._frameworks.tensorflow.tfdata.tree import BATCHES, PASSING, READERS, WORKING, Node

# Python takes elements in groups, so that its own cost for each fetch does not set the pace.
GROUP_S, LARGEST_GROUP, GROUP_BYTES = 0.01, 1024, 32e6
# A stage that does not take this part of the time so far is not singled out.
CLEAR_SHARE = 0.4


@dataclass(frozen=True)
class _Prefix:
    name: str
    tree: Node
    per_record: float  # how many elements it gives for each record that is read


def read_vs_decode(harness: Harness, values: Any) -> Plan:
    checked.none(values, "read-vs-decode")
    data = pipeline_of(harness)
    prefixes = list(_prefixes(data))
    records = sample(build(data.readable(prefixes[0].tree)), 32, 0.3)
    examples_per_record = prefixes[-1].per_record * data.batches().examples
    options = [node for node in data.tree.walk() if node.method == "with_options"]
    arms = [
        _arm(harness, prefix, options, examples_per_record, records.mean_bytes)
        for prefix in prefixes
    ]

    def conclude(outcomes: Sequence[Outcome]) -> str | None:
        steps = [outcome for outcome in outcomes[1:] if outcome.rounds >= 3]
        if len(steps) < len(prefixes):
            return None
        read = steps[0]
        speed = (
            f"reading alone gives {units.number(read.extras['records_per_s'])} records a second "
            f"({units.rate(read.extras['bytes_per_s'])})"
        )
        if steps[-1].low > 1.5 and not harness.job.obstacle:
            return (
                f"Neither is the limit: {speed}, and the whole pipeline is faster than the model."
            )
        costs = [0.0, *(1 / step.examples_per_s for step in steps)]
        added = [after - before for before, after in pairwise(costs)]
        worst = steps[added.index(max(added))]
        if max(added) < CLEAR_SHARE * max(costs):
            return f"No one stage is the limit: {speed}, and the rest each add a little."
        if worst is read and len(prefixes[0].tree.inputs) > 1 and prefixes[0].tree.has(*WORKING):
            return (
                "The slow part is inside the datasets that are joined: together they give "
                f"{units.number(read.extras['records_per_s'])} records a second. To tell reading "
                "from decoding, pass each of them by itself, in batches."
            )
        if worst is read:
            return f"Reading is the slow part: {speed}."
        return (
            f"`{worst.name.removeprefix('+ ')}` is the slow part: {speed}, but only "
            f"{units.number(worst.extras['records_per_s'])} a second get through that stage."
        )

    notes = [
        "Apart from the baseline, these ran with no model and no cache. Each shows how fast "
        "training could be if the pipeline ended there."
    ]
    if harness.job.obstacle:
        notes = [f"The pipeline was measured alone, in the baseline too. {harness.job.obstacle}"]
    return Plan([harness.baseline(), *arms], conclude, notes, not_gains=[arm.name for arm in arms])


def _prefixes(data: PipelineData) -> Iterator[_Prefix]:
    chain = _slowest_chain(data.tree, data)
    readers = [i for i, node in enumerate(chain) if _is_reader(node)]
    start = readers[-1] if readers else 0
    first = next((i for i, node in enumerate(chain) if node.effects.reads_files), None)
    files = None
    if not readers and first and chain[first].method == "map":
        files = _files_alone(chain[first], data.head(chain[first - 1], 1))
    if files and first:
        start = first - 1
    yield _Prefix("read", files or chain[start], 1.0)
    per_record, names = 1.0, set[str]()
    for node in chain[start + 1 :]:
        if node.method not in PASSING or node.method == "shard":
            per_record *= _elements_for_each(node, data)
            name = f"+ {node.label}"
            name += f" #{len(names) + 2}" if name in names else ""
            names.add(name)
            yield _Prefix(name, node, per_record)


def _slowest_chain(tree: Node, data: PipelineData) -> list[Node]:
    """It goes on through a `zip`, which takes as much from each input. Other joins begin it."""
    chain = tree.chain()
    if chain[0].method != "zip":
        return chain
    slowest = max(chain[0].inputs, key=lambda branch: data.head(branch, 32).each_s)
    return [*_slowest_chain(slowest, data), *chain]


def _is_reader(node: Node) -> bool:
    return node.method in ("interleave", "flat_map", *READERS) and (
        node.method in READERS or node.effects.reads_files or node.effects.python
    )


def _files_alone(mapping: Node, inputs: ElementSample) -> Node | None:
    """For a function that both reads and decodes: the reading, if its input names the files."""
    parts = tf.nest.flatten(inputs.elements[0])
    for index, part in enumerate(parts):
        is_text = isinstance(part, tf.Tensor) and part.dtype == tf.string and not part.shape.rank
        if is_text and _is_file(part.numpy()):

            @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
            def read(*element: Any, index: int = index) -> Any:
                return tf.io.read_file(tf.nest.flatten(element)[index])

            return mapping.inputs[0].then("map", **{**mapping.args, "map_func": read})
    return None


def _is_file(name: bytes) -> bool:
    try:
        return bool(tf.io.gfile.exists(name)) and not tf.io.gfile.isdir(name)
    except (tf.errors.OpError, ValueError):
        return False


def _elements_for_each(node: Node, data: PipelineData) -> float:
    if node.method in BATCHES:
        return 1 / int(node.args["batch_size"])
    if node.method in ("map", "zip"):
        return 1.0
    inputs = data.head(node.inputs[0], 512)
    outputs = sample(build(node.on(inputs.in_memory())), 100_000, 1.0)
    return max(len(outputs.elements), 0.5) / len(inputs.elements)


def _arm(
    harness: Harness, prefix: _Prefix, options: list[Node], examples: float, record_bytes: float
) -> Arm:
    data, tree = pipeline_of(harness), prefix.tree.without("cache")
    for setting in options:
        tree = setting.on(tree)
    totals = [0.0, 0.0]

    @functools.cache
    def group() -> int:
        first = sample(build(data.readable(tree)), 16, 0.1)
        # What it takes beyond a fetch from Python is the pipeline's own.
        fetch_s = sample(build(source(tf.data.Dataset.range(16))), 16, 0.1).each_s
        size = GROUP_S / max(first.each_s - fetch_s, GROUP_S / LARGEST_GROUP)
        return max(1, int(min(size, GROUP_BYTES / max(first.mean_bytes, 1))))

    def make() -> Any:
        return build(data.readable(tree)).repeat().window(group())

    def run(rule: StopRule) -> Timing:
        records = group() / prefix.per_record
        batches = records * examples / data.batches().examples
        groups = Batches(make, records * examples, used=lambda n: data.skip_on(int(n * batches)))
        turn = harness.reader().run(groups, rule)
        if rule.seconds and turn.steps_s:
            totals[0] += records * len(turn.steps_s)
            totals[1] += sum(turn.steps_s)
            arm.extras["records_per_s"] = totals[0] / totals[1]
            arm.extras["bytes_per_s"] = totals[0] / totals[1] * record_bytes
        return Timing(turn.steps_s, turn.examples, batches)

    arm = Arm(prefix.name, run)
    return arm
