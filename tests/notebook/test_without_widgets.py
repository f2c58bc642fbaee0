"""Front ends that cannot draw a widget still get progress, and the whole verdict."""

import os
import subprocess
import sys

import nbclient
import pytest
from cells import BUILD, LOAD, TRAIN
from lab import PATIENCE_S, notebook
from test_kernel import WIDGET, Kernel

LONGER = "history = model.fit(train_ds, epochs=5, shuffle=False, verbose=0)"


@pytest.mark.slow
def test_without_bqplot_the_panel_is_plain_html():
    kernel = Kernel()
    try:
        kernel.run(f"import sys\nsys.modules['bqplot'] = None\n{LOAD}\n{BUILD}")
        result = kernel.run(LONGER)
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)
    assert "bqplot" not in str(result.messages)
    assert "uplift-nb | Waiting for input" in str(result.of_kind("update_display_data"))
    assert "Fix:" in result.verdict


@pytest.mark.slow
def test_under_nbconvert_or_papermill_the_wizard_runs_by_itself():
    """Both are built on nbclient."""
    book, updates = notebook(LOAD, BUILD, LONGER, "%uplift wizard"), []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *arguments):
            updates.append(str(message["content"]))
            return super().process_message(message, *arguments)

    Client(book, timeout=3 * PATIENCE_S).execute()
    assert "live, provisional" in str(updates) and "s left" in str(updates)
    assert WIDGET not in str(book)
    shown = book.cells[3].outputs[-1].data
    assert all(
        words in shown["text/html"] for words in ("Waiting for input", "With the fix, ", "<img")
    )
    assert "+++ cell 2" in shown["text/plain"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_terminal_ipython_gets_a_status_line_and_the_wizards_verdict(tmp_path):
    script = tmp_path / "session.ipy"
    # As if typed: a script's own lines are in no cell, and so would get no diff.
    cells = LOAD, BUILD, TRAIN, "%uplift wizard"
    script.write_text("".join(f"get_ipython().run_cell({cell!r}, True)\n" for cell in cells))
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "IPython", "--ipython-dir", tmp_path, script]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        chunks = []
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:  # at its end
            while chunk := terminal.read(4096):
                chunks.append(chunk)
    shown = b"".join(chunks).decode()
    for words in ("uplift-nb | Waiting for input", "s left", "With the fix, ", "+++ cell "):
        assert words in shown, shown[-3000:]
