"""Sets up traceml, the nearest peer for PyTorch. It is no dependency of the project:

pip install --target FOLDER --no-deps traceml-ai==0.5.0 msgspec
"""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, Popen


@contextmanager
def serve(installed_in: Path, logs: Path) -> Iterator[tuple[str, int]]:
    """Runs its aggregator on loopback. Gives the code that points a process to it, and its id.

    This stands in for `traceml run`, which would also start torchrun and its open port.
    Afterwards the summary is in `logs / "run"`.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    folder = str(installed_in.resolve())
    command = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve"]
    command += ["--mode=summary", f"--logs-dir={logs}", "--run-name=run"]
    command += ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}"]
    settings = {
        "TRACEML_AGGREGATOR_HOST": "127.0.0.1",
        "TRACEML_AGGREGATOR_PORT": str(port),
        "TRACEML_LOGS_DIR": str(logs),
        "TRACEML_SESSION_ID": "run",
        "TRACEML_ON_MISSING_AGGREGATOR": "raise",
    }
    environment = os.environ | {"PYTHONPATH": folder}
    with Popen(command, env=environment, stdout=DEVNULL, stderr=DEVNULL) as aggregator:
        try:
            yield (
                f"import os, sys; sys.path.append({folder!r}); os.environ.update({settings})\n"
                "import traceml_ai as traceml\n",
                aggregator.pid,
            )
        finally:
            aggregator.terminate()
