"""The click-through wizard: its work, its words and its screens. `guide.py` decides."""

import sys
from typing import Any


def wizard() -> Any:
    """The click-through wizard, as a widget to display.

    Where nobody can click, as in a terminal or under nbconvert, it runs all its tests on the
    likeliest model and data, shows the result, and returns None.
    """
    from uplift_nb._api import front_end
    from uplift_nb._frontends.wizard.start import start

    shell = front_end.shell()
    return start(shell.user_ns if shell else sys._getframe(1).f_globals)
