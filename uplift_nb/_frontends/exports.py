"""Writes a report as JSON or as a page, and a recording's tables as CSV and JSON."""

import io
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.privacy import anonymise
from uplift_nb._files import MAGIC, writing
from uplift_nb._views import DOCUMENT_OPENING

if TYPE_CHECKING:
    import pandas as pd

    from uplift_nb._api.recording import Recording
    from uplift_nb._views.comparison import Comparison
    from uplift_nb._views.report import Report
    from uplift_nb._views.view import Page

HOW_TO_REPLACE = "Choose another name, or add --overwrite."

_TABLES = ("steps", "stages", "devices", "findings")
# A spreadsheet runs a cell that begins with one of these.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")
_JSON_OPENING = '{\n  "format_version": 1,\n  "cause": '


class Exports:
    """Refuses when it is made, which is before any work and before any file is written."""

    def __init__(
        self, json_file: str | None, html_file: str | None, tables: str | None, *, overwrite: bool
    ) -> None:
        self._json, self._html, self._folder = (
            None if name is None else writing.path_of(name)
            for name in (json_file, html_file, tables)
        )
        self._overwrite = overwrite
        self._check()

    def _check(self) -> None:
        for path, opening in ((self._json, _JSON_OPENING), (self._html, DOCUMENT_OPENING)):
            if path:
                _check_report(path, opening, self._overwrite)
        if self._json and self._json == self._html:
            raise UpliftError(f"--json and --html both name {self._json}.")
        if self._folder and self._folder.exists():
            for name in (f"{table}.{kind}" for table in _TABLES for kind in ("csv", "json")):
                how_to_replace = None if self._overwrite else HOW_TO_REPLACE
                writing.check_writable(self._folder / name, how_to_replace)

    def write(self, recording: "Recording", report: "Report") -> list[str]:
        """Returns a line for each place that was written to."""
        return self._write(self._files(recording, report))

    def write_comparison(self, comparison: "Comparison") -> list[str]:
        from uplift_nb._views import html

        pages = [(self._html, html.document(comparison._result(), ()))] if self._html else []
        return self._write(pages)

    def _write(self, files: Iterable[tuple[Path, str]]) -> list[str]:
        self._check()  # a script may have put a file of its own there meanwhile
        for path, text in files:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                writing.write(path, [text.encode(errors="backslashreplace")], overwrite=True)
            except OSError as error:
                raise UpliftError(writing.failure(path, error)) from None
        places = {"the JSON report": self._json, "the page": self._html, "the tables": self._folder}
        return [f"Wrote {what} to {path}" for what, path in places.items() if path]

    def _files(self, recording: "Recording", report: "Report") -> Iterator[tuple[Path, str]]:
        if self._json:
            yield self._json, json.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"
        if self._html:
            from uplift_nb._views import html  # it loads NumPy, which `run` leaves to its script

            page = report._page()
            yield self._html, html.document(page, [_on_source(page), _about(recording)])
        if self._folder:
            frames = recording.steps, recording.stages, recording.devices, report.to_frame()
            for name, frame in zip(_TABLES, frames, strict=True):
                yield self._folder / f"{name}.csv", _csv(frame)
                yield (
                    self._folder / f"{name}.json",
                    frame.to_json(orient="records", double_precision=15),
                )


def name_both(before: str, after: str) -> tuple[str, str]:
    """Two files by their names, and with their folders only where the names are the same."""
    first, second = (os.path.basename(os.path.normpath(path)) for path in (before, after))
    return (first, second) if first != second else (anonymise(before), anonymise(after))


def _check_report(path: Path, opening: str, overwrite: bool) -> None:
    """An earlier report of the same kind is replaced, since it can be made again."""
    writing.check_writable(path, None)
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as stream:
            start = stream.read(len(opening))
    except OSError as error:
        raise UpliftError(writing.failure(path, error)) from None
    if start.startswith(MAGIC):
        raise UpliftError(f"The report would take the place of {path}, which may be a recording.")
    if not overwrite and start not in (b"", opening.encode()):
        raise UpliftError(f"{path} is no earlier report, and is left as it is. {HOW_TO_REPLACE}")


def _on_source(page: "Page") -> str:
    has_lines = any(card.line for card in (page.headline, *page.others))
    if has_lines or any(result.fix.sources or result.fix.code for result in page.results):
        return "This page holds a few lines of your source code. Read them before you share it."
    return "This page names functions and files, and holds no line of their source code."


def _about(recording: "Recording") -> str:
    if not recording._runs:
        return ""
    setting = recording._runs[0].setting
    when = ""
    if setting.unix_s >= 0:
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(setting.unix_s))
    versions = [f"{name} {version}" for name, version in setting.versions.items()]
    return " · ".join(filter(None, [when, setting.host, *versions]))


def _csv(frame: "pd.DataFrame") -> str:
    def as_text(value: Any) -> Any:
        value = " ".join(value) if isinstance(value, list) else value
        is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA)
        return f"'{value}" if is_formula else value

    texts = frame.select_dtypes(exclude=["number", "bool"])
    cells = {str(name): frame[name].astype(object).map(as_text) for name in texts}
    return frame.assign(**cells).to_csv(index=False, lineterminator="\r\n")
