"""Where in the user's code each DataLoader was made, so that a fix can be a change to that call."""

import sys
from typing import Any

from uplift_nb._core.edits import CallSite
from uplift_nb._core.source import frames_from, is_user_file
from uplift_nb._frameworks.data_loaders import SITES


def note_site(loader: Any) -> None:
    """Call while the loader is being made."""
    for frame in frames_from(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            SITES[loader] = CallSite.of(frame)
            return
