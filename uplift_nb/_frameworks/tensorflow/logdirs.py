"""Folders that TensorBoard reads. TensorFlow's own file layer lets them be in a bucket too."""

import itertools
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.core.util.event_pb2 import Event

from uplift_nb._core.errors import UpliftError


def checked(logdir: Any) -> str:
    path = os.fspath(logdir) if isinstance(logdir, os.PathLike) else logdir
    if not isinstance(path, str) or not path or "\0" in path:
        raise UpliftError(f"logdir must be the path of a folder, not {logdir!r}.")
    path = os.path.expanduser(path)
    with writing_to(path):
        if tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path):
            raise UpliftError(f"logdir must be a folder, and {path!r} is a file.")
    return path


@contextmanager
def writing_to(folder: str) -> Iterator[None]:
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        why = getattr(error, "message", None) or error
        raise UpliftError(f"Cannot write to {folder!r}: {why}") from error


def unused(path: str) -> str:
    paths = (f"{path}_{number}" if number else path for number in itertools.count())
    return next(path for path in paths if not tf.io.gfile.exists(path))


@contextmanager
def event_file(folder: str) -> Iterator[Any]:
    """A new one, to write serialized events to."""
    tf.io.gfile.makedirs(folder)
    name = f"events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{os.getpid()}.uplift-nb"
    with tf.io.TFRecordWriter(unused(os.path.join(folder, name))) as writer:
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        yield writer
