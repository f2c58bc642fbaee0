"""Reads one file, as far as it goes."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.hardware import Device
from uplift_nb._core.measurements import Compile, Run, StageMark, Steps
from uplift_nb._files import MAGIC, checks, records, version_1
from uplift_nb._files.codec import decode, encode
from uplift_nb._files.records import Contents, Header

BLOCK_BYTES, LONGEST_HEADER = 2**14, 2**20

_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError, UpliftError)
_NO_STEPS = encode(Steps, Steps.join([]))


def read(path: Path) -> Contents:
    try:
        if not path.is_file() and path.exists():
            raise UpliftError(f"{path} is not a regular file.")
        with path.open("rb") as stream:
            members = _members(path, stream)
            first = next(members, b"")
            version, header = _header(path, first)
            # All is unpacked before any is parsed, so that too large a file is refused quickly.
            lines = [line for data in chain([first], members) for line in data.split(b"\n")[:-1]]
    except OSError as error:
        raise UpliftError(f"Cannot read {path}: {error.strerror or error}.") from None

    parts: dict[int, _Parts] = {}
    is_whole = False
    with suppress(*_DAMAGE):  # what follows a damaged record cannot be trusted
        for line in lines[1:]:
            record = json.loads(line)
            if is_whole := record == records.END:
                break
            _add(parts, record, version)
    runs = [parts[number].run() for number in sorted(parts)]
    if runs and not is_whole:
        runs[-1] = replace(runs[-1], is_cut_short=True)
    return Contents(header, tuple(runs), not is_whole)


def _members(path: Path, stream: BufferedReader) -> Iterator[bytes]:
    """A member that fails its checksum ends them. One that is cut off gives what it has."""
    if not MAGIC.startswith(stream.peek(2)[:2]):
        raise UpliftError(f"{path} is not a recording of uplift_nb.")
    room, count, unused = records.MOST_BYTES, 0, b""
    unpacker, pieces = zlib.decompressobj(records.GZIP), []
    while block := unused or stream.read(BLOCK_BYTES):
        try:
            pieces.append(unpacker.decompress(block))
        except zlib.error:
            return
        room, unused = room - len(pieces[-1]), unpacker.unused_data
        count += pieces[-1].count(b"\n") or unpacker.eof
        if room < 0 or count > records.MOST_RECORDS or stream.tell() > records.MOST_BYTES:
            raise UpliftError(
                f"{path} unpacks to more than the limit of {records.MOST_BYTES // 2**20} MiB or "
                f"{records.MOST_RECORDS:,} records."
            )
        if unpacker.eof:
            yield b"".join(pieces)
            unpacker, pieces = zlib.decompressobj(records.GZIP), []
    yield b"".join(pieces)


def _header(path: Path, data: bytes) -> tuple[int, Header]:
    """The format's version, and the header."""
    opening = records.line({"format": records.FORMAT})[:-2]
    line, newline, _ = data[:LONGEST_HEADER].partition(b"\n")
    if not newline and opening.startswith(line[: len(opening)]):
        raise UpliftError(f"{path} holds nothing readable: it is empty, cut short or damaged.")
    record: Any = None
    with suppress(*_DAMAGE):
        record = json.loads(line)
    if not isinstance(record, dict) or record.get("format") != records.FORMAT:
        raise UpliftError(f"{path} is not a recording of uplift_nb.")
    version: Any = record.get("format_version")
    if type(version) is int and version > records.VERSION:
        raise UpliftError(
            f"{path} was written by a newer uplift_nb, in format {version}. This one reads up to "
            f"format {records.VERSION}: upgrade it."
        )
    try:
        checks.require(type(version) is int and version >= 1, "it has no format version")
        return version, checks.header(decode(Header, record))
    except _DAMAGE as error:
        raise UpliftError(f"{path} holds nothing readable: {error}.") from None


def _add(parts: "dict[int, _Parts]", record: Any, version: int) -> None:
    kind, number, value = record["record"], decode(int, record["run"]), record["value"]
    if kind == "run":
        value = {**value, "steps": _NO_STEPS, "devices": []}
        facts = checks.facts(version_1.decode_run(value) if version == 1 else decode(Run, value))
        parts.setdefault(number, _Parts(facts)).add_facts(facts)
    elif kind == "steps":
        parts[number].add_steps(decode(int, record["first"]), checks.steps(decode(Steps, value)))
    else:
        checks.require(kind == "samples", "a record is of no known kind")
        for device in [*map(checks.device, decode(tuple[Device, ...], value))]:
            parts[number].add_samples(device)


class _Parts:
    """The records of one run."""

    def __init__(self, facts: Run) -> None:
        self._facts = facts
        self._past = facts.past
        self._compiles: dict[object, Compile] = {}
        self._marks: dict[int, StageMark] = {}
        self._steps: list[Steps] = []
        self._stop = int(facts.past.stretches.count.sum()) if facts.past else 0
        self._samples: dict[str, list[Device]] = {}

    def add_facts(self, facts: Run) -> None:
        self._facts = facts
        self._compiles |= {(event.time_s, event.kind): event for event in facts.compiles}
        self._marks |= {mark.step: mark for mark in facts.stage_marks}

    def add_steps(self, first: int, steps: Steps) -> None:
        """They may take the place of the last few, which were written before they were over."""
        surplus = self._stop - first
        checks.require(0 <= surplus <= sum(map(len, self._steps[-8:])), "steps are missing")
        while surplus:
            last = self._steps.pop()
            kept = max(len(last) - surplus, 0)
            self._steps += [last.where(slice(kept))] if kept else []
            surplus -= len(last) - kept
        self._steps.append(steps)
        self._stop = first + len(steps)

    def add_samples(self, device: Device) -> None:
        self._samples.setdefault(device.name, []).append(device)

    def run(self) -> Run:
        facts, steps = self._facts, Steps.join(self._steps)
        costs, compiles = facts.host_costs, list(self._compiles.values())
        interference_s = facts.interference_s
        if self._stop < facts.step_count:  # the totals are of more steps than were saved
            share = len(steps) / (facts.step_count - self._stop + len(steps))
            idle_s = float(np.nansum((steps.duration_s - steps.compute_s)[~steps.warmup]))
            costs = tuple(
                replace(
                    c, seconds=min(c.seconds * share, idle_s), steps=round(c.steps * share) or 1
                )
                for c in costs
            )
            end_s = (steps.start_s + steps.duration_s).max(initial=-np.inf)
            compiles = [event for event in compiles if event.time_s < end_s]
            interference_s *= share
        known = steps.host_cost < len(costs)
        return replace(
            facts,
            steps=replace(steps, host_cost=np.where(known, steps.host_cost, -1)),
            step_count=self._stop,
            past=self._past,
            host_costs=costs,
            compiles=tuple(compiles),
            interference_s=interference_s,
            stage_marks=tuple(self._marks[step] for step in sorted(self._marks)),
            devices=tuple(map(_one_series, self._samples.values())),
        )


def _one_series(parts: list[Device]) -> Device:
    return replace(
        parts[-1],
        time_s=np.concatenate([part.time_s for part in parts]),
        span_s=np.concatenate([part.span_s for part in parts]),
        metrics={m: np.concatenate([part[m] for part in parts]) for m in parts[-1].metrics},
    )
