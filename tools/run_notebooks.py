"""Runs notebooks at full length, checks their conclusions, and holds them to Binder's limits.

    python tools/run_notebooks.py [--save] [NOTEBOOK...]

`--save` writes the outputs into the files, for those who read them without a kernel.
"""

import argparse
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import nbclient
import nbformat
import psutil

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
LONGEST_S = 180
# Binder's 2 GB, less what its JupyterLab takes.
MOST_BYTES = 1.8e9
_ERASED = {"text/plain": ""}


def kernel_bytes() -> int:
    """A forked worker shares most of the kernel's pages, so only its own are added."""
    with suppress(psutil.Error):
        return sum(
            kernel.memory_info().rss
            + sum(worker.memory_full_info().uss for worker in kernel.children(recursive=True))
            for kernel in psutil.Process().children()
        )
    return 0


def run(path: Path, *, save: bool) -> bool:
    book = nbformat.read(path, 4)
    peaks, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            peaks.append(kernel_bytes())

    threading.Thread(target=watch, daemon=True).start()
    began = time.monotonic()
    try:
        nbclient.NotebookClient(book, record_timing=False, store_widget_state=False).execute()
    except nbclient.exceptions.CellExecutionError as error:
        print(f"{path.name} failed:\n{error}")
        return False
    finally:
        done.set()
    seconds = time.monotonic() - began
    print(f"{path.name:34}{seconds:5.0f} s{max(peaks) / 1e9:6.2f} GB", flush=True)
    if save:
        for cell in (cell for cell in book.cells if cell.cell_type == "code"):
            cell.outputs = [output for output in cell.outputs if _is_worth_saving(output)]
        nbformat.write(book, path)
    return seconds <= LONGEST_S and max(peaks) <= MOST_BYTES


def _is_worth_saving(output: nbformat.NotebookNode) -> bool:
    """Warnings may hold this machine's paths, and progress bars are litter on a code host."""
    text = output.get("text", "")
    is_litter = "\x1b[" in text or text.startswith(("WARNING:", "Epoch "))
    return not (output.get("name") == "stderr" or is_litter or output.get("data") == _ERASED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true")
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    options = parser.parse_args()
    os.environ["NOTEBOOK_CHECK"] = "full"
    results = [run(path, save=options.save) for path in options.notebooks]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
