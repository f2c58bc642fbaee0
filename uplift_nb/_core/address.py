"""Where the step figures are served."""

import re
from numbers import Integral

from uplift_nb._core.errors import UpliftError

_ADDRESS = re.compile(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):)?([0-9]{1,5})", re.ASCII)


def parse_address(address: object) -> tuple[str, int]:
    is_plain = isinstance(address, str | Integral) and not isinstance(address, bool)
    found = _ADDRESS.fullmatch(str(address)) if is_plain else None
    if not found or not 0 < int(found[3]) < 2**16:
        given = "" if "@" in str(address) else f", not {address!r}"  # it may hold a password
        raise UpliftError(
            f"expose takes a port from 1 to 65535, or HOST:PORT such as 127.0.0.1:9464{given}."
        )
    return found[1] or found[2] or "127.0.0.1", int(found[3])
