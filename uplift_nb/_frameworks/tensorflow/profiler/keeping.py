"""Writes a capture where XProf and TensorBoard look for one."""

import os
import socket
import time
from typing import Any

import tensorflow as tf

from uplift_nb._frameworks.tensorflow import logdirs
from uplift_nb._frameworks.tensorflow.profiler import names


def prepare(logdir: Any) -> str:
    """Fails now, and not after the capture."""
    path = logdirs.checked(logdir)
    with logdirs.writing_to(path):
        tf.io.gfile.makedirs(path)
    return path


def keep(space: Any, logdir: str) -> str:
    """Ops get their usual names back. Returns the file's path."""
    for plane in space.planes:
        for metadata in (*plane.event_metadata.values(), *plane.stat_metadata.values()):
            metadata.name = names.unmarked(metadata.name)
        _forget_turns(plane)
    with logdirs.writing_to(logdir):
        stamp = time.strftime("%Y_%m_%d_%H_%M_%S")
        folder = logdirs.unused(os.path.join(logdir, "plugins", "profile", stamp))
        tf.io.gfile.makedirs(folder)
        path = os.path.join(folder, f"{socket.gethostname().replace(':', '_')}.xplane.pb")
        with tf.io.gfile.GFile(f"{path}.part", "wb") as file:
            file.write(space.SerializeToString())
        tf.io.gfile.rename(f"{path}.part", path)
        if not any("tfevents" in name for name in tf.io.gfile.listdir(logdir)):
            with logdirs.event_file(logdir):
                pass  # TensorBoard lists only the folders that have one
    return path


def _forget_turns(plane: Any) -> None:
    """XProf takes the turns of any loop, such as an RNN's, for the steps, and then finds none."""
    turns = {key for key, metadata in plane.stat_metadata.items() if metadata.name == "iter_num"}
    for line in plane.lines if turns else ():
        for event in line.events:
            for stat in event.stats:
                if stat.metadata_id in turns:
                    stat.int64_value = 0
