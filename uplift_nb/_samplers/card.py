"""What the readers of all graphics cards share."""

import os
from collections.abc import Callable, Mapping, Sequence
from math import inf
from time import perf_counter
from typing import TypeVar

from uplift_nb._core.hardware import About
from uplift_nb._core.reasons import Reason, ReasonCode, Reasons
from uplift_nb._recorder.devices import Reading
from uplift_nb._samplers import processes

T = TypeVar("T")
Values = Mapping[str, float]
Reader = Callable[[], Values]

# The part of a core that sampling all cards together may take.
BUDGET = 0.006
# What makes the driver wait, or takes many calls, is read only this often.
SELDOM_S = 1.0
# The generation of a PCIe link that makes this many gigatransfers a second.
PCIE_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}


class Missing(Exception):
    """A value cannot be read. If it is missing for good, it is not asked for again."""

    def __init__(self, text: str, code: ReasonCode | None = None, *, for_good: bool = True) -> None:
        super().__init__(text)
        self.reason = Reason(text, code)
        self.for_good = for_good


class NoGpu(Missing):
    """There is a driver, and still nothing to sample."""


class Gpu:
    """`readers` are keyed by what each reads, in words."""

    def __init__(self, name: str, about: About, unavailable: Reasons) -> None:
        self.name = name
        self.about = about
        self.readers: dict[str, Reader] = {}
        self._unavailable = unavailable
        self._clients: list[Reading] = []
        self._known: dict[int, About] = {}

    def read(self) -> list[Reading]:
        values: dict[str, float] = {}
        self._clients = []
        for what, reader in list(self.readers.items()):
            try:
                values.update(reader())
            except Missing as missing:
                if missing.reason.code == "gpu-lost":
                    self._unavailable[self.name] = missing.reason
                    self.readers.clear()
                    break
                self.note_missing(what, missing.reason)
                if missing.for_good:
                    del self.readers[what]
        return [Reading(self.name, "gpu", values, self.about), *self._clients]

    def close(self) -> None: ...

    def note_missing(self, what: str, reason: Reason | str) -> None:
        self._unavailable[f"{self.name} {what}"] = reason

    def report_clients(self, clients: Mapping[int, Values], names: Mapping[int, str]) -> None:
        """In a container the driver may give the host's numbers, which mean nothing in here."""
        is_same_world = os.getpid() in clients
        known, self._known = self._known, {}
        for pid, values in clients.items():
            about = self._known[pid] = known.get(pid) or About(
                names.get(pid) or (processes.name_of(pid) if is_same_world else ""),
                on=self.name,
                pid=pid,
                is_ours=processes.is_ours(pid),
            )
            self._clients.append(Reading(f"pid:{pid}@{self.name}", "client", values, about))


def every(seconds: float, reader: Reader) -> Reader:
    """In between, the latest values stand."""
    values: Values = {}
    due = 0.0

    def read() -> Values:
        nonlocal values, due
        if perf_counter() >= due:
            values, due = reader(), perf_counter() + seconds
        return values

    return read


def once(reader: Reader) -> Reader:
    return every(inf, reader)


def visible(variable: str, cards: Sequence[T], find: Callable[[str], Sequence[T]]) -> list[T]:
    """Applies a list of positions or ids. As for the vendors' runtimes, a bad entry ends it."""
    setting = os.environ.get(variable)
    if setting is None:
        return list(cards)
    chosen: list[T] = []
    for entry in map(str.strip, setting.split(",")):
        matches = cards[int(entry) :][:1] if entry.isdecimal() else entry and find(entry)
        if not matches or len(matches) > 1 or matches[0] in chosen:
            break
        chosen.append(matches[0])
    if not chosen:
        raise NoGpu(f"{variable}={setting!r} hides every GPU", "gpu-hidden")
    return chosen
