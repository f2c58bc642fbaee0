"""Finds a Python loop over a batch's examples, by its copies in the autograd graph."""

from collections import defaultdict
from typing import Any

FEWEST_EXAMPLES = 8

Output = tuple[Any, int]  # a node, and the number of one of its results


def count_ops_per_example(nodes: list[Any], examples: float) -> int:
    """Forward and backward. It is 0 where the graph shows no turn for each of the `examples`."""
    if not examples >= FEWEST_EXAMPLES:
        return 0
    users = defaultdict[Any, list[tuple[Any, int]]](list)
    for node in nodes:
        for source, number in node.next_functions:
            users[source].append((node, number))
    if not (rows := _find_rows(nodes, examples)):
        # A batch has no node, so a model that is called on each row shows only by its weights.
        is_reused = any(hasattr(n, "variable") and len(users[n]) == examples for n in nodes)
        is_loop = is_reused and sum(has_batch(node, examples) for node in nodes) < examples
        return 2 * len(nodes) // int(examples) if is_loop else 0

    def find_dependents(row: Output) -> set[Any]:
        found, pending = set(), [node for node, number in users[row[0]] if number == row[1]]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [user for user, _ in users[node]]
        return found

    # What its neighbour also reaches comes after the loop.
    return 2 * len(find_dependents(rows[1]) - find_dependents(rows[2]))


def has_batch(node: Any, examples: float) -> bool:
    shapes = (each.shape for each in node._input_metadata if not each.is_nested_tensor)
    is_weight = node.name() == "TBackward0" or hasattr(node, "variable")
    return not is_weight and any(examples in shape[:-1] for shape in shapes)


def _find_rows(nodes: list[Any], examples: float) -> dict[int, Output] | None:
    """By their index. If the next dimension is as long as the batch, the first may be time."""
    selected = defaultdict[Output, dict[int, Output]](dict)
    for node in nodes:
        is_split = node.name() in ("UnbindBackward0", "SelectBackward0") and node._saved_dim == 0
        if not is_split or examples in node._input_metadata[0].shape[:1]:
            continue
        rows = selected[node.next_functions[0]]
        if node.name() == "SelectBackward0":
            rows[node._saved_index] = node, 0
        else:
            rows |= {number: (node, number) for number in range(len(node._input_metadata))}
    return next(
        (rows for rows in selected.values() if set(rows) == set(range(int(examples)))), None
    )
