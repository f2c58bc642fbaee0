"""The workers that a Prometheus server has scraped."""

from collections.abc import Mapping
from math import inf, nan

from uplift_nb._core.workers import Scraped
from uplift_nb._monitoring import exposed_names as names
from uplift_nb._monitoring.prometheus import Prometheus, Sample

# A worker that has gone is still listed for this long.
MEMORY_MINUTES = 10
_IDENTITY = ("host", "worker", "workers")


def read_workers(server: Prometheus, matchers: str) -> list[Scraped]:
    info = f"{names.INFO}{{{matchers}}}"
    figures = (names.STEPS, names.STEP, names.PARTS, names.STAGE, names.AGE)
    found = server.ask(
        {
            "seen": f"last_over_time({info}[{MEMORY_MINUTES}m])",
            "age": f"time() - timestamp({info})",
            **{name: f"{name} and on(job, instance) {info}" for name in figures},
        }
    )
    ages = {frozenset(sample.labels.items()): sample.value for sample in found["age"]}
    by_target: dict[tuple[str, str], list[tuple[str, Sample]]] = {}
    for name in figures:
        for sample in found[name]:
            by_target.setdefault(_target(sample.labels), []).append((name, sample))

    workers = []
    for labels, _ in found["seen"]:
        age_s = ages.get(frozenset(labels.items()))
        values = {
            sample.labels.get("part", "") if name == names.PARTS else name: sample.value
            for name, sample in by_target.get(_target(labels), ())
            if age_s is not None
            and 0 <= sample.value < inf
            and all(labels.get(k) == v for k, v in sample.labels.items() if k != "part")
        }
        # Prometheus renames a label of ours that the target has too.
        host, name, size = (labels.get(f"exported_{k}", labels.get(k, "")) for k in _IDENTITY)
        workers.append(
            Scraped(
                labels,
                host,
                name if size else "",
                int(size) if size.isdecimal() and len(size) < 7 else 0,
                is_up=age_s is not None,
                scrape_age_s=nan if age_s is None else age_s,
                step_age_s=values.pop(names.AGE, nan),
                steps=values.pop(names.STEPS, nan),
                step_s=values.pop(names.STEP, nan),
                slowest_stage_s=values.pop(names.STAGE, nan),
                parts=values,
            )
        )
    return _without_replaced(workers)


def _target(labels: Mapping[str, str]) -> tuple[str, str]:
    return labels.get("job", ""), labels.get("instance", "")


def _without_replaced(workers: list[Scraped]) -> list[Scraped]:
    """One that has gone is of no interest once another has its address, or its place in the job."""

    def places(worker: Scraped) -> set[tuple[str, ...]]:
        job, instance = _target(worker.labels)
        return {("at", job, instance), ("as", job, worker.name or instance)}

    taken = {place for worker in workers if worker.is_up for place in places(worker)}
    return [worker for worker in workers if worker.is_up or not places(worker) & taken]
