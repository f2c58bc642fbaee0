"""What kind of front end there is, if any."""

import sys
from typing import Any


def shell() -> Any:
    ipython: Any = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def can_click() -> bool:
    """nbconvert and papermill tell the kernel that nobody is there to answer."""
    return in_notebook() and bool(getattr(shell().kernel, "_allow_stdin", True))


def show(html: str, text: str) -> None:
    if in_notebook():
        from IPython.display import display

        display({"text/html": html, "text/plain": text}, raw=True)
    else:
        print(text)
