"""A report that also holds what the profiler saw."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from math import isnan, nan
from typing import TYPE_CHECKING, Any

import numpy as np

from uplift_nb._core import units
from uplift_nb._core.capture import (
    ALL_PHASES,
    COPIES,
    CPU_OPS,
    FUSED,
    GAPS,
    PHASES,
    WAIT,
    Capture,
    Op,
)
from uplift_nb._core.findings import Diagnosis, Finding
from uplift_nb._core.summary import Summary, ratio, summarise
from uplift_nb._views.finding import card_of, title_of
from uplift_nb._views.inside import Inside, Row, Strip
from uplift_nb._views.report import Report
from uplift_nb._views.view import Card, Measurements, Page, Table

if TYPE_CHECKING:
    import pandas as pd

MOST_LAYERS, MOST_OPS, MOST_CPU_OPS = 10, 8, 5
SHOWN_CALLS, BINS = 3, 330
SLOWED, MOSTLY_HIDDEN = 1.3, 0.5
_LONGEST_NAME = 58

_LAYER_COLUMNS = ("layer", "type", *(f"{p}_s" for p in PHASES), "total_s", "share", "ops")
_OP_COLUMNS = ("op", "type", "layer", "phase", "device", "total_s", "share", "runs")


class Profile(Report):
    """What `profile` returns. Times and counts in its tables are for one step."""

    def __init__(
        self,
        _verdict: Diagnosis,
        _advice: Sequence[Finding],
        _capture: Capture,
        _path: str | None = None,
    ) -> None:
        problems = [finding for finding in _verdict.findings if finding.severity == "problem"]
        findings = [*problems, *_advice, *_verdict.findings[len(problems) :]]
        super().__init__(replace(_verdict, findings=findings))
        self._advice = tuple(_advice)
        self._capture = _capture
        self._path = _path

    @property
    def layers(self) -> "pd.DataFrame":
        """One row for each layer, slowest first. A layer's time is without that of inner ones."""
        import pandas as pd  # slow to import

        return pd.DataFrame(_layer_rows(self._capture), columns=_LAYER_COLUMNS)

    @property
    def ops(self) -> "pd.DataFrame":
        """One row for each op, slowest first."""
        import pandas as pd

        return pd.DataFrame(_op_rows(self._capture), columns=_OP_COLUMNS)

    def to_dict(self) -> dict[str, Any]:
        capture, split = self._capture, self._capture.split()
        copies = [asdict(copy) for copy in capture.copies]
        return super().to_dict() | {
            "layers": _plain(_layer_rows(capture)),
            "ops": _plain(_op_rows(capture)),
            "capture": {
                "steps": capture.steps,
                "step_s": capture.step_s,
                "device": capture.accelerator or "CPU",
                "op_fraction": split["ops"],
                "cpu_op_fraction": split[CPU_OPS] if capture.accelerator else None,
                "copy_fraction": split[COPIES] if capture.accelerator == "GPU" else None,
                "input_wait_fraction": split[WAIT],
                "host_gap_fraction": split[GAPS],
                "copies": _plain(copies) if capture.accelerator == "GPU" else None,
                "file": self._path,
                "notes": list(self._notes_on_capture()),
            },
        }

    def _page(self) -> Page:
        """The verdict, the advice on layers, and the capture. `diagnose` shows the rest."""
        page = super()._page()
        advice = [finding.summary for finding in self._advice]
        others = tuple(card for card in page.others if card.summary not in advice)
        inside = replace(self._inside(), advice=self._cards())
        return Page(page.tone, page.headline, others, Measurements(), (inside,), is_folded=True)

    def _cards(self) -> tuple[Card, ...]:
        return tuple(replace(card_of(f), title=title_of(f), badge="") for f in self._advice)

    def _answer(self, title: str) -> Page:
        """For the wizard, which has given the verdict already, and runs experiments by itself."""
        cards = [replace(card, action="") for card in self._cards()]
        sections = (replace(self._inside(), advice=tuple(cards[1:])),)
        if cards:
            return Page("unknown", replace(cards[0], title=title), (), Measurements(), sections)
        capture = self._capture
        largest = next((row for row in _layer_rows(capture) if row["type"]), None)
        if largest is None or _hidden(capture) > MOSTLY_HIDDEN:
            why = "XLA has fused most of the ops" if _hidden(capture) > 0 else "No layer was seen"
            return Page(
                "unknown", Card(title, f"Cannot tell. {why}."), (), Measurements(), sections
            )
        summary = (
            f"None is out of the ordinary. The largest, `{largest['layer']}`, takes "
            f"{units.percent(largest['share'])} of the ops' time."
        )
        return Page("healthy", Card(title, summary), (), Measurements(), sections)

    def _inside(self) -> Inside:
        capture = self._capture
        rows = _layer_rows(capture)
        if len(rows) > MOST_LAYERS:
            rest = rows[MOST_LAYERS - 1 :]
            sums = {key: np.nansum([row[key] for row in rest]) for key in _LAYER_COLUMNS[2:]}
            rows[MOST_LAYERS - 1 :] = [{"layer": f"({len(rest)} more)", "type": None, **sums}]
        beside = [op for op in capture.ops if op.device != (capture.accelerator or op.device)]
        tables = {"Top ops": _op_table(capture, capture.ops, MOST_OPS)} if capture.ops else {}
        if beside:
            title = f"On the CPU, beside the {capture.accelerator}"
            tables[title] = _op_table(capture, beside, MOST_CPU_OPS)
        if capture.copies:
            tables["Copies"] = _copy_table(capture)
        return Inside(
            caption=f"{units.count(capture.steps, 'step')} of {units.seconds(capture.step_s)} "
            f"under the profiler, on the {capture.accelerator or 'CPU'}",
            split={name: share for name, share in capture.split().items() if share > 0},
            layers=tuple(
                Row(
                    row["layer"],
                    row["type"] or "",
                    {phase: row[f"{phase}_s"] for phase in PHASES},
                    row["total_s"],
                    row["share"],
                    row["ops"],
                )
                for row in rows
            ),
            strip=_strip(capture),
            tables=tables,
            notes=tuple(self._notes_on_capture()),
        )

    def _notes_on_capture(self) -> Iterator[str]:
        capture = self._capture
        if not capture.ops:
            yield "The step ran none of TensorFlow's ops."
        elif not capture.layers:
            yield "The step calls no Keras layer, so only its ops can be told apart."
        if any(op.is_xla for op in capture.ops):
            yield (
                f"XLA's fusion hides the layer behind {units.percent(_hidden(capture))} of the "
                "ops' time. What it fused with a matrix product counts for that product's layer. "
                "With `jit_compile=False`, every layer shows."
            )
        usual = summarise(self._shown.steps) if self._shown else Summary()
        if capture.step_s > SLOWED * usual.median_s:
            yield (
                f"Without the profiler, a step takes {units.seconds(usual.median_s)}. It adds a "
                "little to every op, and to the gaps between them."
            )
        if capture.op_s > 1.1 * capture.step_s:
            yield "Ops ran side by side, so their times add up to more than a step."
        if capture.accelerator == "GPU" and not capture.copies:
            yield "Nothing was copied between the host and the GPU."
        yield from capture.notes
        if self._path:
            yield f"The capture is kept for XProf and TensorBoard: `{self._path}`"


def _hidden(capture: Capture) -> float:
    return ratio(sum(op.seconds for op in capture.ops if op.owner == FUSED), capture.op_s)


def _layer_rows(capture: Capture) -> list[dict[str, Any]]:
    owners: dict[int | str, list[Op]] = {}
    for op in capture.ops:
        owners.setdefault(op.owner, []).append(op)
    rows, whole_s = [], capture.op_s
    for owner, ops in owners.items():
        nothing, total_s = nan if owner == FUSED else 0.0, sum(op.seconds for op in ops)
        phases = {f"{p}_s": sum((o.seconds for o in ops if o.phase == p), nothing) for p in PHASES}
        rows.append(
            {
                "layer": capture.name_of(owner),
                "type": capture.layers[owner].kind if isinstance(owner, int) else None,
                **phases,
                "total_s": total_s,
                "share": ratio(total_s, whole_s),
                "ops": sum((op.runs for op in ops), 0.0),
            }
        )
    return sorted(rows, key=lambda row: -row["total_s"])


def _op_rows(capture: Capture) -> list[dict[str, Any]]:
    whole_s, owners = capture.op_s, {op.owner for op in capture.ops}
    layers = {owner: capture.name_of(owner) for owner in owners}
    rows = (
        (op.name, op.kind, layers[op.owner], op.phase, op.device, s, ratio(s, whole_s), op.runs)
        for op in capture.ops
        for s in [op.seconds]
    )
    return [dict(zip(_OP_COLUMNS, row, strict=True)) for row in rows]


def _plain(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {key: None if isinstance(v, float) and isnan(v) else v for key, v in row.items()}
        for row in rows
    ]


def _op_table(capture: Capture, ops: Sequence[Op], most: int) -> Table:
    """A layer's ops of one kind share a row."""

    def short(name: str) -> str:
        return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]

    sums: dict[tuple[str, int | str, str], tuple[float, float]] = {}
    for op in ops:
        seconds, runs = sums.get((op.kind, op.owner, op.phase), (0.0, 0.0))
        sums[op.kind, op.owner, op.phase] = seconds + op.seconds, runs + op.runs
    largest = sorted(sums.items(), key=lambda item: item[1], reverse=True)[:most]
    rows = tuple(
        (
            short(kind),
            short(capture.name_of(owner)),
            phase,
            units.seconds(seconds),
            units.percent(ratio(seconds, capture.op_s)),
            units.number(runs),
        )
        for (kind, owner, phase), (seconds, runs) in largest
    )
    return Table(("Op", "Layer", "Phase", "Time", "Share", "Runs"), rows)


def _copy_table(capture: Capture) -> Table:
    rows = tuple(
        (
            copy.direction,
            units.seconds(copy.seconds),
            units.size(copy.size_bytes),
            units.rate(ratio(copy.size_bytes, copy.seconds)),
            units.number(copy.runs),
        )
        for copy in capture.copies
    )
    return Table(("Direction", "Time", "Size", "Rate", "Copies"), rows)


def _strip(capture: Capture) -> Strip:
    """The last calls, by when a buffer that was full at the start has run empty."""
    calls = capture.edges_s[-SHOWN_CALLS - 1 :]
    edges = np.linspace(calls[0], calls[-1], BINS + 1)
    kinds = [k for k in (WAIT, COPIES, *ALL_PHASES, CPU_OPS) if len(capture.stretches.get(k, ()))]
    lanes = {kind: capture.covered([kind], edges) / np.diff(edges) for kind in kinds}
    lanes[GAPS] = 1 - capture.covered(kinds, edges) / np.diff(edges)
    return Strip(float(calls[-1] - calls[0]), lanes)
