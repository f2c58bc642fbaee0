"""Every experiment, by name."""

from collections.abc import Callable
from typing import Any

from uplift_nb._experiments.arms import Plan
from uplift_nb._tf.lab import batch_plan, cache_plan, input_plans, model_plans, stages_plan
from uplift_nb._tf.lab.bench import Bench

PLANS: dict[str, Callable[[Bench, Any], Plan]] = {
    "synthetic-input": input_plans.synthetic_input,
    "prefetch": input_plans.prefetch,
    "batch-size": batch_plan.batch_size,
    "parallelism": input_plans.parallelism,
    "cache": cache_plan.cache,
    "read-vs-decode": stages_plan.read_vs_decode,
    "graph": model_plans.graph,
    "callbacks": model_plans.callbacks,
    "xla": model_plans.xla,
    "steps-per-execution": model_plans.steps_per_execution,
    "mixed-precision": model_plans.mixed_precision,
    "variants": input_plans.variants,
}
