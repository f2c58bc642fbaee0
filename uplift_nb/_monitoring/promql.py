"""Puts users' and servers' text into PromQL, as text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from uplift_nb._core.errors import UpliftError

# The label by which `together` tells its queries' results apart.
TAG = "uplift_nb_query"


def quoted(value: str) -> str:
    def plain(byte: int) -> bool:
        return 32 <= byte < 127 and byte not in b'"\\'

    data = value.encode(errors="replace")
    return '"' + "".join(chr(b) if plain(b) else f"\\x{b:02x}" for b in data) + '"'


def one_of(name: str, values: Iterable[str]) -> str:
    patterns = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in sorted(values))
    return f"{name}=~{quoted('|'.join(patterns))}"


def matchers(labels: Sequence[str]) -> str:
    """From NAME=VALUE words. A name that is given twice may have either value."""
    wanted: dict[str, set[str]] = {}
    for word in labels:
        name, sign, value = word.partition("=")
        if not (sign and re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]*", name)):
            raise UpliftError(f"--label takes NAME=VALUE, such as job=training, not {word!r}.")
        wanted.setdefault(name, set()).add(value)
    return ",".join(
        f"{name}={quoted(*values)}" if len(values) == 1 else one_of(name, values)
        for name, values in wanted.items()
    )


def together(queries: Mapping[str, str]) -> str:
    """One query for several, so that they see one moment and cost one round trip."""
    return " or ".join(
        f'label_replace({query}, "{TAG}", {quoted(key)}, "", "")' for key, query in queries.items()
    )
