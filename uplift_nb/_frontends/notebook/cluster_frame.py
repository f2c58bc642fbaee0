"""One moment of a cluster: who is there, who is slow, and what their machines are doing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import nan

from uplift_nb._core import units
from uplift_nb._core.workers import Scraped, WorkerRow
from uplift_nb._diagnosis.live_cluster import judge_live
from uplift_nb._monitoring.prometheus_nodes import Machine
from uplift_nb._monitoring.prometheus_workers import MEMORY_MINUTES
from uplift_nb._views import html, text
from uplift_nb._views.view import GREEN, GREY, VERMILLION, Card
from uplift_nb._views.workers import WorkerTable

_COLOURS = {"straggler": VERMILLION, "absent": VERMILLION, "unknown": GREY, "none": GREEN}
_NEXT = "Record the workers with `uplift-nb run --save DIR/`: the report on `DIR` gives the cause."


@dataclass(frozen=True)
class Frame:
    headline: Card
    colour: str
    workers: WorkerTable
    trouble: str = ""  # why it is not the present moment

    @property
    def gist(self) -> object:
        return self.headline.title, self.trouble, len(self.workers.rows)

    def html(self, badge: str) -> str:
        return html.render(
            "workers", "frame", self.headline, self.colour, badge, self.trouble, self.workers
        )

    def text(self, badge: str) -> str:
        parts = [
            text.printable(self.trouble or f"({badge})"),
            text.card(self.headline),
            self.workers.text() if self.workers.rows else "",
        ]
        return "\n".join(filter(None, parts))


def frame(
    workers: Sequence[Scraped],
    nodes: Sequence[Machine] | None,
    address: str,
    matchers: str,
    notes: Sequence[str] = (),
) -> Frame:
    if not workers:
        which = "no worker with these labels" if matchers else "no worker"
        summary = (
            f"Prometheus at {address} has seen {which} in the last {MEMORY_MINUTES} minutes. "
            "Start each with `uplift-nb run --expose HOST:PORT`, and add it to the scrape targets."
        )
        return Frame(Card("No workers yet", summary), GREY, WorkerTable(()))
    machines = nodes or [Machine()] * len(workers)
    verdict = judge_live(workers)
    rows = [
        replace(row, gpus=machine.gpu_use, extras=_extras(machine))
        for row, machine in zip(verdict.rows, machines, strict=True)
    ]
    headline = Card(verdict.title, verdict.summary)
    if verdict.trouble == "straggler":
        headline = replace(headline, action=_NEXT)
    notes = (*notes, *(_node_notes(rows, nodes) if nodes else ()))
    return Frame(headline, _COLOURS[verdict.trouble], WorkerTable(tuple(rows), notes))


def _extras(node: Machine) -> dict[str, str]:
    def most(values: Sequence[float]) -> float:
        return max((value for value in values if value >= 0), default=nan)

    cells = {}
    if node.gpu_use:
        peaks = (
            f"{units.number(most(node.gpu_temperature_c))} °C",
            f"{units.number(most(node.gpu_power_w))} W",
        )
        known = [peak for peak in peaks if units.MISSING not in peak]
        cells["GPU peak"] = " ".join(known) or units.MISSING
    if node.has_node_exporter:
        cells["CPU"], cells["RAM"] = units.percent(node.cpu), units.percent(node.memory)
        cells["Disk in"] = units.rate(node.disk_bytes_per_s)
        cells["Net in"] = units.rate(node.network_bytes_per_s)
    return cells


def _node_notes(rows: Sequence[WorkerRow], nodes: Sequence[Machine]) -> Iterator[str]:
    for exporter, has in (
        ("dcgm-exporter", [bool(node.gpu_use) for node in nodes]),
        ("node_exporter", [node.has_node_exporter for node in nodes]),
    ):
        hosts = sorted({row.host or row.name for row, ok in zip(rows, has, strict=True) if not ok})
        if hosts:
            yield f"No {exporter} series could be matched to {units.listed(hosts)}."
