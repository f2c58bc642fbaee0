"""Programs that pip cannot install."""

import os
import shutil

import pytest


def program(*names, package):
    """Its path. Without it the test skips, except in CI, where that would hide a gap."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        reason = f"needs {names[0]} on PATH; on Debian or Ubuntu: apt install {package}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return path
