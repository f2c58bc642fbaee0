"""Measurements as pandas frames. The columns are public."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from uplift_nb._core.hardware import METRICS
from uplift_nb._core.measurements import Run, Steps
from uplift_nb._core.past import whole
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
    parts = [whole(run) for run in runs]
    joined = Steps.join([part.means for part in parts])

    def column(values: Iterable[Any], kind: Any) -> Any:
        return np.concatenate([np.empty(0, kind), *values])

    count = column((part.count for part in parts), np.int64)
    owners = (np.array([*p.host_functions, None], dtype=object)[p.means.host_cost] for p in parts)
    longest_s = column((part.longest_s for part in parts), float)
    frame = pd.DataFrame(
        {
            "run": np.repeat(np.arange(len(runs)), [len(part.count) for part in parts]),
            **{name: getattr(joined, name) for name in _STEP_COLUMNS},
            "duration_s": joined.duration_s + joined.closing_s,
            "host_s": joined.host_s + joined.closing_s,
            "host_function": column(owners, object),
            "step": column((part.first for part in parts), np.int64),
            "count": count,
            "longest_s": longest_s + joined.closing_s,
        }
    )
    return _with_workers(frame.assign(sync_s=joined.sync_s), runs)


def _with_workers(frame: pd.DataFrame, runs: Sequence[Run]) -> pd.DataFrame:
    """Each worker's runs are numbered by themselves."""
    seen: Counter[object] = Counter()
    numbers = []
    for run in runs:
        numbers.append(seen[run.worker])
        seen[run.worker] += 1
    position = frame["run"].to_numpy(dtype=np.int64)
    ranks = pd.array([run.worker.rank if run.worker else pd.NA for run in runs], dtype="Int64")
    return frame.assign(run=np.array(numbers, dtype=np.int64)[position], worker=ranks[position])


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
    return _with_workers(pd.DataFrame(rows, columns=_STAGE_COLUMNS).astype({"line": "Int64"}), runs)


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
    return _with_workers(joined.reindex(columns=_DEVICE_COLUMNS), runs)
