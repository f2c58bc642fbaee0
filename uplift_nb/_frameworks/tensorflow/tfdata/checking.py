"""Refuses a pipeline that could not be copied without touching the user's own."""

import tensorflow as tf

from uplift_nb._core.errors import UpliftError
from uplift_nb._experiments.borrowing.reachable import Reachable
from uplift_nb._frameworks.tensorflow.tfdata.building import INSTEAD, needs_building
from uplift_nb._frameworks.tensorflow.tfdata.reading import class_name, read
from uplift_nb._frameworks.tensorflow.tfdata.tree import Node


def require_rebuildable(tree: Node, found: Reachable) -> None:
    """`found` is what its functions can reach."""
    inner = [(name, value) for name, value in found if issubclass(type(value), tf.data.Dataset)]
    for name, dataset in inner:
        if needs_building(read(dataset)):
            raise UpliftError(
                f"The pipeline cannot be rebuilt: a function in it reads the dataset `{name}`, "
                f"whose shuffle order or cache that would change. {INSTEAD}"
            )
    for node in tree.walk():
        is_shared = class_name(node.original) in ("Snapshot", "DataService")
        specs = tf.nest.flatten(node.original.element_spec) if node.method == "source" else ()
        holds_datasets = any(isinstance(spec, tf.data.DatasetSpec) for spec in specs)
        if is_shared or holds_datasets or node.effects.lasting or node.effects.caches:
            raise UpliftError(
                f"The pipeline cannot be rebuilt: reading `{node.label}` may change files, caches "
                f"or a service of yours. {INSTEAD}"
            )
