"""Every experiment, by name."""

from collections.abc import Callable
from typing import Any

from uplift_nb._experiments.arms import Plan
from uplift_nb._frameworks.lab import batch_plan, input_plans, model_plans
from uplift_nb._frameworks.lab.backends import is_keras
from uplift_nb._frameworks.lab.bench import Bench

_ON_ANY_DATA: dict[str, Callable[[Bench, Any], Plan]] = {
    "synthetic-input": input_plans.synthetic_input,
    "batch-size": batch_plan.batch_size,
    "graph": model_plans.graph,
    "callbacks": model_plans.callbacks,
    "xla": model_plans.xla,
    "steps-per-execution": model_plans.steps_per_execution,
    "mixed-precision": model_plans.mixed_precision,
    "variants": input_plans.variants,
}


def plan(name: str, bench: Bench, values: Any) -> Plan:
    if name in _ON_ANY_DATA:
        return _ON_ANY_DATA[name](bench, values)
    if name == "parallelism" and is_keras(bench.choice.data, "utils.PyDataset"):
        return input_plans.workers(bench, values)
    bench.require_pipeline(f"`{name}`")
    from uplift_nb._frameworks.lab import (
        cache_plan,
        pipeline_plans,
        stages_plan,  # these need TensorFlow
    )

    on_pipelines = {
        "prefetch": pipeline_plans.prefetch,
        "parallelism": pipeline_plans.parallelism,
        "cache": cache_plan.cache,
        "read-vs-decode": stages_plan.read_vs_decode,
    }
    return on_pipelines[name](bench, values)
