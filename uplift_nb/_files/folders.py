"""A folder with one file for each worker."""

from dataclasses import replace
from pathlib import Path

from uplift_nb._core import units
from uplift_nb._core.cluster import Cluster, Worker
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.privacy import anonymise
from uplift_nb._core.slimming import fit_into
from uplift_nb._files import SUFFIX
from uplift_nb._files.destination import stem_of
from uplift_nb._files.reading import read
from uplift_nb._files.records import Contents, Header

# What all the workers may take together, once they are loaded. It also fits into one file.
ROOM_BYTES = 120 * 2**20


def read_folder(folder: Path) -> Contents:
    try:
        paths = sorted(p for p in folder.iterdir() if p.suffix == SUFFIX and p.name[0] != ".")
    except OSError as error:
        raise UpliftError(f"Cannot read {folder}: {error.strerror or error}.") from None
    found: dict[str, Contents] = {}
    refusals: dict[str, str] = {}
    for path in paths:
        try:
            contents = read(path)
            runs = fit_into(contents.runs, ROOM_BYTES // len(paths))
            found[path.name] = replace(contents, runs=tuple(runs))
        except UpliftError as error:
            refusals[path.name] = anonymise(str(error))
    if not found:
        reason = next(iter(refusals.values()), f"No name in it ends in {SUFFIX}.")
        raise UpliftError(f"The folder {folder} holds no recording. {reason}")
    workers = {name: c.header.worker for name, c in found.items() if c.header.worker}
    if workers:
        return _of_workers(folder, found, workers, refusals)
    if len(paths) > 1:
        raise UpliftError(
            f"The files in {folder} are not of one cluster's workers. Name one of them: "
            f"{units.listed(path.name for path in paths)}."
        )
    return found[paths[0].name]


def _of_workers(
    folder: Path, found: dict[str, Contents], workers: dict[str, Worker], refusals: dict[str, str]
) -> Contents:
    first_name, first = next(iter(workers.items()))
    files: dict[Worker, str] = {}
    for name, worker in workers.items():
        if worker in files or (worker.count, worker.has_chief) != (first.count, first.has_chief):
            raise UpliftError(
                f"{files.get(worker, first_name)} and {name} in {folder} are of different runs. "
                "Give each run a folder of its own."
            )
        files[worker] = name
    everyone = [replace(first, task="chief", index=0)] * first.has_chief
    everyone += [replace(first, task="worker", index=i) for i in range(first.count - len(everyone))]

    runs, absent = [], {}
    for worker in everyone:
        if worker not in files:
            no_file = "it left no file, as one does that fails before its first step"
            refusal = refusals.pop(f"{stem_of(worker)}{SUFFIX}", no_file)
            absent[worker.name] = refusal.rstrip(".")
        elif (contents := found[files[worker]]).runs:
            runs += [replace(run, worker=worker) for run in contents.runs]
        else:
            absent[worker.name] = "it ended before its first step"
    notes = [f"{name} is no worker's, and is left out." for name in found if name not in workers]
    cluster = Cluster(first.count, absent, (*refusals.values(), *notes))
    return Contents(Header(found[first_name].header.aim, None, cluster), tuple(runs))
