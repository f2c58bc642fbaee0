"""A fix as a change to the user's own source. Nothing here writes to a file."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

CONTEXT_LINES = 2


@dataclass(frozen=True)
class CallSite:
    """A call that the user's code was making. It keeps none of that code's variables alive."""

    code: CodeType
    offset: int  # of the instruction
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "CallSite":
        return cls(frame.f_code, frame.f_lasti, frame.f_lineno)


@dataclass(frozen=True)
class ChangedSource:
    """The whole text of a cell or a file, with its magics and its line endings."""

    name: str  # "cell 4", or a path
    before: str
    after: str
    cell: int | None = None  # its execution count

    @property
    def diff(self) -> str:
        return "".join(self._diff_lines())

    def _diff_lines(self) -> Iterator[str]:
        is_file = self.cell is None
        names = [f"{side}/{self.name}" if is_file else self.name for side in "ab"]
        # A cell's last line has no line break, which is no part of the change.
        old, new = (split_lines(text + "\n" * (not is_file)) for text in (self.before, self.after))
        for line in difflib.unified_diff(old, new, names[0], names[1], n=CONTEXT_LINES):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


@dataclass(frozen=True)
class Fix:
    """What the user is shown: changed sources, or else the changes in words. It may be empty."""

    sources: tuple[ChangedSource, ...] = ()
    steps: tuple[str, ...] = ()  # where there is no diff: what to change at which line
    code: str = ""  # where there is no diff: code to paste, which reads no private attribute
    notes: tuple[str, ...] = ()  # why there is no diff, or what else the diff touches

    @property
    def diff(self) -> str | None:
        return "".join(source.diff for source in self.sources) or None


def split_lines(text: str) -> list[str]:
    """With their endings. Unlike `str.splitlines`, it does not split at a form feed."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)
