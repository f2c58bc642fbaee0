"""A file is a series of records: each a line of JSON, in a gzip member of its own."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from uplift_nb._core.cluster import Cluster, Worker
from uplift_nb._core.errors import UpliftError
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Run, Steps
from uplift_nb._core.targets import Aim
from uplift_nb._files import writing
from uplift_nb._files.codec import encode

FORMAT, VERSION = "uplift-nb", 2
MOST_BYTES, MOST_RECORDS = 256 * 2**20, 200_000
GZIP = 16 + zlib.MAX_WBITS
# Records of steps grow from the first length to the second, so that little is lost to a cut.
FIRST_STEPS, MOST_STEPS = 8, 4096

Record = dict[str, Any]
END: Record = {"record": "end"}


@dataclass(frozen=True)
class Header:
    aim: Aim = field(default_factory=Aim)
    worker: Worker | None = None  # in the file of one worker
    cluster: Cluster | None = None  # in a file of all of them


@dataclass(frozen=True)
class Contents:
    header: Header
    runs: tuple[Run, ...]
    is_cut_short: bool = False


def line(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def packed(data: bytes) -> bytes:
    packer = zlib.compressobj(3, wbits=GZIP)
    return packer.compress(data) + packer.flush()


def of_header(header: Header) -> Record:
    return {"format": FORMAT, "format_version": VERSION, **encode(Header, header)}


def of_run(number: int, run: Run, *, grows: bool = True) -> Iterator[Record]:
    """For a run that has been written before, `run` needs only the new steps and samples."""
    facts = encode(Run, replace(run, steps=Steps.join([]), devices=()))
    del facts["steps"], facts["devices"]
    yield {"record": "run", "run": number, "value": facts}
    start, length = 0, FIRST_STEPS if grows else MOST_STEPS
    while start < len(run.steps):
        part = encode(Steps, run.steps.where(slice(start, start + length)))
        yield {"record": "steps", "run": number, "first": run.first_step + start, "value": part}
        start, length = start + length, min(2 * length, MOST_STEPS)
    if run.devices:
        yield {"record": "samples", "run": number, "value": encode(tuple[Device, ...], run.devices)}


def of_all(header: Header, runs: Sequence[Run]) -> Iterator[Record]:
    """Without the end. Runs are numbered as they were before any were pooled."""
    yield of_header(header)
    number = 0
    for run in runs:
        yield from of_run(number, run)
        number += run.pooled


def save(path: Path, contents: Contents, how_to_replace: str | None) -> None:
    writing.check_writable(path, how_to_replace)

    def parts() -> Iterator[bytes]:
        size = 0
        for data in map(line, of_all(contents.header, contents.runs)):
            size += len(data)
            if size > MOST_BYTES:
                raise UpliftError(f"Cannot write {path}: the recording is too large for one file.")
            yield packed(data)
        yield packed(line(END))

    try:
        writing.write(path, parts(), overwrite=how_to_replace is None)
    except OSError as error:
        raise UpliftError(writing.failure(path, error)) from None
