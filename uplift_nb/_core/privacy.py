"""Keeps the user's home folder and login out of what is recorded, since recordings are shared."""

import functools
import getpass
import os
import re
from contextlib import suppress


def anonymise(text: str) -> str:
    """In any path in `text`, the home folder becomes `~`, and the login becomes `USER`."""
    for pattern, stand_in in _patterns(os.path.expanduser("~")):
        text = pattern.sub(stand_in, text)
    return text


@functools.cache
def _patterns(home: str) -> list[tuple[re.Pattern[str], str]]:
    homes = {folder.rstrip(os.sep) for folder in (home, os.path.realpath(home))} - {""}
    patterns = [(rf"(?<![\w.]){re.escape(folder)}(?![\w.-])", "~") for folder in homes]
    logins = {os.path.basename(folder) for folder in homes if "home" in folder.lower()}
    with suppress(KeyError, OSError):  # a container may run under a number that has no name
        logins.add(getpass.getuser())
    for login in map(re.escape, logins - {"root", "home"}):
        # As a word in a folder's name, as in /scratch/LOGIN/train.py or /tmp/runs-LOGIN/.
        patterns.append((rf"(?<![^\W_]){login}(?![^\W_])(?=[^\s/\\]*[/\\])", "USER"))
        patterns.append((rf"(?<=[/\\]){login}(?![\w.])", "USER"))
    return [(re.compile(pattern), stand_in) for pattern, stand_in in patterns]
