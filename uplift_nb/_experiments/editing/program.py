"""The user's cells and files as they stand now, and the calls in them that have run."""

import ast
import difflib
import linecache
import os
import sys
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

from uplift_nb._core import source
from uplift_nb._core.edits import CallSite, ChangedSource, split_lines
from uplift_nb._core.parsing import parse_or_skip
from uplift_nb._core.privacy import anonymise
from uplift_nb._experiments.editing import bytecode

NOT_SEEN = "the data was set up before uplift_nb began to watch, so its lines are not known"


class NoDiff(Exception):
    """Its text is a clause that says why no diff can be made."""


def explain(error: Exception) -> str:
    """Whatever goes wrong with a diff must not cost the user what was measured."""
    why = error if isinstance(error, NoDiff) else f"writing it failed ({type(error).__name__})"
    return f"There is no diff, because {why}."


@dataclass(frozen=True, eq=False)
class Document:
    """A cell or a file."""

    name: str
    text: str
    python: str  # what is compiled: a cell's magics have become calls
    cell: int | None = None

    @cached_property
    def tree(self) -> ast.Module:
        return parse_or_skip(self.python)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {part: node for node in ast.walk(self.tree) for part in ast.iter_child_nodes(node)}

    @cached_property
    def rows(self) -> dict[int, int]:
        """For each line of `python` that the user typed as it stands: its index in `text`."""
        ours, theirs = (
            [line.rstrip("\r\n") for line in split_lines(text)] for text in (self.python, self.text)
        )
        blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        return {block.a + n: block.b + n for block in blocks for n in range(block.size)}

    def changed_to(self, python: str) -> ChangedSource:
        """Carries the changes to `python` over to the text as it was typed."""
        ending = "\r\n" if "\r\n" in self.text else "\n"
        old, new, lines = (
            split_lines(text if text.endswith("\n") else text + ending)
            for text in (self.python, python, self.text)
        )
        changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        for kind, start, end, new_start, new_end in reversed(changes):
            if kind != "equal":
                row = self._first_row(start, end)
                lines[row : row + end - start] = new[new_start:new_end]
        after = "".join(lines)
        after = after if self.text.endswith("\n") else after.rstrip("\r\n")
        return ChangedSource(self.name, self.text, after, self.cell)

    def _first_row(self, start: int, end: int) -> int:
        row = self.rows.get(start)
        if start == end and start - 1 in self.rows:
            return self.rows[start - 1] + 1
        if row is None or any(self.rows.get(n) != row + n - start for n in range(start, end)):
            raise NoDiff(f"IPython rewrites those lines of {self.name} before it runs them")
        return row


@dataclass(frozen=True)
class Place:
    """One call in a document."""

    document: Document
    call: ast.Call

    @property
    def name(self) -> str:
        """Of the function or method that is called."""
        return str(getattr(self.call.func, "attr", getattr(self.call.func, "id", "")))

    @property
    def receiver(self) -> ast.expr | None:
        return self.call.func.value if isinstance(self.call.func, ast.Attribute) else None

    @property
    def function(self) -> str | None:
        """The name of the function that it stands in."""
        return next((n.name for n in self.ancestors() if isinstance(n, ast.FunctionDef)), None)

    @property
    def statement(self) -> ast.stmt:
        return next(node for node in self.ancestors() if isinstance(node, ast.stmt))

    def ancestors(self) -> Iterator[ast.AST]:
        node: ast.AST = self.call
        while node in self.document.parents:
            node = self.document.parents[node]
            yield node

    def __str__(self) -> str:
        row = (self.call.func.end_lineno or self.call.lineno) - 1
        return f"{os.path.basename(self.document.name)} line {self.document.rows.get(row, row) + 1}"


class Program:
    """Reads each cell and file once."""

    def __init__(self) -> None:
        self._files: dict[str, Document | None] = {}
        self._places: dict[tuple[str, CallSite], Place] = {}

    @cached_property
    def cells(self) -> list[Document]:
        """In the order in which they ran."""
        ipython: Any = sys.modules.get("IPython")
        shell = ipython and ipython.get_ipython()
        typed = shell.history_manager.input_hist_raw if shell else []
        return [
            Document(f"cell {number}", text, _python_of(shell, text), number)
            for number, text in enumerate(typed)
            if text.strip()
        ]

    def file(self, filename: str) -> Document | None:
        """None for the name that IPython has made up for a cell."""
        if filename not in self._files:
            is_cell = source.cell_number and source.cell_number(filename) is not None
            self._files[filename] = None if is_cell else _read(filename)
        return self._files[filename]

    def around(self, document: Document) -> list[Document]:
        """The documents that share its global names."""
        return [document] if document.cell is None else self.cells

    def locate(self, site: CallSite) -> Place:
        key = site.code.co_filename, site  # equal code may stand in two files
        if key not in self._places:
            self._places[key] = self._locate(site)
        return self._places[key]

    def require_unedited(self, code: CodeType) -> None:
        document = self.file(code.co_filename)
        if document and not bytecode.holds(document.python, code):
            raise NoDiff(f"{os.path.basename(document.name)} has been edited since it ran")

    def _locate(self, site: CallSite) -> Place:
        self.require_unedited(site.code)
        for document in self._documents_of(site.code.co_filename):
            indices = bytecode.find_calls(document.python, site, is_cell=document.cell is not None)
            nodes = bytecode.calls_in(document.tree)
            calls = [nodes[index] for index in indices]
            # The same statement may stand there twice.
            near = [call for call in calls if call.lineno <= site.line <= (call.end_lineno or 0)]
            if len(near or calls) == 1:
                return Place(document, (near or calls)[0])
        raise NoDiff("the call was not found in any cell or file as it stands")

    def _documents_of(self, filename: str) -> list[Document]:
        if document := self.file(filename):
            return [document]
        # IPython keeps the text of a cell under its name, but not that of a `%%time` cell.
        if words := "".join(linecache.getlines(filename)).split():
            return [cell for cell in reversed(self.cells) if cell.python.split() == words]
        return [cell for cell in reversed(self.cells) if cell.text.lstrip().startswith("%%")]


def _python_of(shell: Any, text: str) -> str:
    body = text.lstrip().partition("\n")[2] if text.lstrip().startswith("%%") else text
    try:
        return str(shell.input_transformer_manager.transform_cell(body))
    except (SyntaxError, RuntimeError):  # the cell did not run either
        return ""


def _read(filename: str) -> Document | None:
    try:
        with open(filename, "rb") as file:
            encoding, _ = tokenize.detect_encoding(file.readline)
            file.seek(0)
            text = file.read().decode(encoding)
    except (OSError, SyntaxError, UnicodeError):
        return None
    path = os.path.abspath(filename)
    name = path.removeprefix(os.path.join(os.getcwd(), ""))
    name = anonymise(path).lstrip(os.sep) if name == path else name
    return Document(name.replace(os.sep, "/"), text, text)
