"""Measurements as pandas frames. The columns are public."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uplift_nb._core.hardware import METRICS
from uplift_nb._core.measurements import Run, Steps
from uplift_nb._core.summary import fused_label, stage_shares

_STEP_COLUMNS = (
    *("epoch", "warmup", "start_s", "duration_s"),
    *("input_wait_s", "compute_s", "host_s", "examples"),
)
_STAGE_COLUMNS = (
    *("run", "stage", "label", "fused", "function", "file", "line", "elements"),
    *("per_element_s", "per_batch_s", "share", "parallelism", "buffer_fill", "buffer_bytes"),
)
_DEVICE_COLUMNS = tuple(
    dict.fromkeys(
        [
            *("run", "device", "time_s", "utilization", "memory_bytes", "memory_limit_bytes"),
            *("label", "span_s", *(metric for metrics in METRICS.values() for metric in metrics)),
        ]
    )
)


def steps(runs: Sequence[Run]) -> pd.DataFrame:
    joined = Steps.join([run.steps for run in runs])
    owners = [np.empty(0, dtype=object)]
    for run in runs:
        names = [cost.source.function or cost.source.place for cost in run.host_costs]
        owners.append(np.array([*names, None], dtype=object)[run.steps.host_cost])
    return pd.DataFrame(
        {
            "run": np.repeat(np.arange(len(runs)), [len(run.steps) for run in runs]),
            **{name: getattr(joined, name) for name in _STEP_COLUMNS},
            "duration_s": joined.duration_s + joined.closing_s,
            "host_s": joined.host_s + joined.closing_s,
            "host_function": np.concatenate(owners),
        }
    )


def stages(runs: Sequence[Run]) -> pd.DataFrame:
    rows: list[dict[str, Any]] = []
    for number, run in enumerate(runs):
        shares = stage_shares(run.stages)
        for index, stage in enumerate(run.stages):
            place = stage.source if stage.source.file else stage.written_at
            rows.append(
                {
                    **vars(stage),
                    "run": number,
                    "stage": stage.method,
                    "fused": None if stage.fused_with is None else fused_label(run.stages, index),
                    "function": stage.source.function,
                    "file": place.file,
                    "line": place.line,
                    "share": shares[index],
                }
            )
    return pd.DataFrame(rows, columns=_STAGE_COLUMNS).astype({"line": "Int64"})


def devices(runs: Sequence[Run]) -> pd.DataFrame:
    parts = [
        pd.DataFrame(
            {
                "run": number,
                "device": device.name,
                "label": device.about.label or None,
                "time_s": device.time_s,
                "span_s": device.span_s,
                **device.metrics,
            }
        )
        for number, run in enumerate(runs)
        for device in run.devices
        if len(device.time_s)
    ]
    joined = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return joined.reindex(columns=_DEVICE_COLUMNS)
