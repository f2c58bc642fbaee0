"""What a run was made with, for comparing it with another."""

import functools
import platform
import socket
import sys
from contextlib import suppress
from pathlib import Path

from uplift_nb._core.measurements import Setting
from uplift_nb._core.source import framework_modules


def setting(unix_s: float) -> Setting:
    versions = {"python": platform.python_version()}
    for name in (*framework_modules, "numpy"):
        if version := vars(sys.modules.get(name) or object).get("__version__"):
            versions[name] = str(version)
    return Setting(unix_s, socket.gethostname(), _processor(), versions)


@functools.cache
def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
