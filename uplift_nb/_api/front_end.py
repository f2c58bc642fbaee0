"""What kind of front end there is, if any."""

import contextvars
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any

from uplift_nb._core.errors import UpliftError
from uplift_nb._core.source import read_other_stacks
from uplift_nb._samplers.processes import read_parent_command

# A cell that has just started a thread gets this long to end.
LAST_CELL_S = 2.0


def shell() -> Any:
    ipython: Any = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def can_click() -> bool:
    """nbconvert and papermill tell the kernel that nobody is there to answer."""
    return in_notebook() and bool(getattr(shell().kernel, "_allow_stdin", True))


def on_colab() -> bool:
    return "google.colab" in sys.modules


def drops_updates() -> bool:
    """Consoles ignore updates of an output: qtconsole, Spyder's, and `jupyter console`."""
    is_console = re.search(r"qtconsole|jupyter[-_]console", read_parent_command())
    return "spyder_kernels" in sys.modules or bool(is_console)


def show(html: str, text: str) -> None:
    if in_notebook():
        from IPython.display import display

        display({"text/html": html, "text/plain": text}, raw=True)
    else:
        print(text)


def run_on_main_thread(work: Callable[[], object]) -> None:
    """Runs it between cells, where Stop reaches it. A click may arrive on a subshell's thread."""
    if threading.current_thread() is threading.main_thread() or not in_notebook():
        work()
        return
    done: Future[None] = Future()

    def run() -> None:
        # An idle kernel ignores interrupts.
        idle_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            work()
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)
        finally:
            signal.signal(signal.SIGINT, idle_handler)

    # The context says which output the work belongs to.
    shell().kernel.io_loop.add_callback(contextvars.copy_context().run, run)
    done.result()


@contextmanager
def without_other_cells() -> Iterator[None]:
    """A cell that starts on another thread meanwhile, as on a subshell, waits for the block."""
    if not shell():
        yield
        return
    ours, ended, waiting = threading.get_ident(), threading.Event(), set[int]()

    def wait() -> None:
        waiting.add(threading.get_ident())
        while threading.get_ident() != ours and not ended.is_set():
            with suppress(KeyboardInterrupt):  # IPython would go on to run the cell
                ended.wait()

    def is_any_running() -> bool:
        others = read_other_stacks(*waiting, through=lambda file: "IPython" in file)
        return any(f.f_code.co_name == "run_cell_async" for stack in others for f in stack)

    shell().events.register("pre_execute", wait)
    try:
        deadline = monotonic() + LAST_CELL_S
        while is_any_running():
            if monotonic() > deadline:
                raise UpliftError(
                    "A cell is running on another thread, and would see the borrowed model. Run "
                    "this when that cell has ended."
                )
            sleep(0.02)
        yield
    finally:
        shell().events.unregister("pre_execute", wait)
        ended.set()
