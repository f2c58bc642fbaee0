"""Writes a file whole or not at all, and over another only when asked to."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from uplift_nb._core.errors import UpliftError


def path_of(path: Any) -> Path:
    """Absolute, since the program may change its directory."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise UpliftError(f"A file's name is needed, not {path!r}.")
    return Path(os.path.expanduser(name)).absolute()


def check_writable(path: Path, how_to_replace: str | None) -> None:
    """With `how_to_replace`, a file that exists is refused."""
    try:
        if path.is_dir():
            raise UpliftError(f"Cannot write {path}: it is a folder.")
        if how_to_replace and os.path.lexists(path):
            raise UpliftError(f"{path} exists, and is left as it is. {how_to_replace}")
        if not path.parent.is_dir():
            raise UpliftError(f"Cannot write {path}: there is no folder {path.parent}.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UpliftError(f"Cannot write {path}: permission denied.")
    except OSError as error:
        raise UpliftError(failure(path, error)) from None


def failure(path: Path, error: OSError) -> str:
    return f"Cannot write {path}: {error.strerror or error}."


def write(path: Path, parts: Iterable[bytes], *, overwrite: bool) -> None:
    """Raises OSError, and then leaves things as they were."""
    if overwrite and path.exists() and not path.is_file():  # a pipe, or /dev/stdout
        with path.open("wb") as stream:
            stream.writelines(parts)
        return
    path = path.resolve()
    draft = path.with_name(f".uplift-{uuid.uuid4().hex[:12]}")
    try:
        with draft.open("xb") as stream:
            stream.writelines(parts)
            stream.flush()
            os.fsync(stream.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # claims the name; not every file system has hard links
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
