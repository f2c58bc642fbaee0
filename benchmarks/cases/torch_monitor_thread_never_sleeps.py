"""A thread that watches for a stop signal holds the GIL all the time."""

import threading

import _torch_parts

CAUSE = "host"
STAGE = None
FUNCTION = "watch"
LINE = ""


def watch(done, pause_s):
    while not done.is_set():
        if pause_s:
            done.wait(pause_s)


def build(workdir, fixed=False):
    fit = _torch_parts.trainer(_torch_parts.table(50), 0.01)

    def train():
        done = threading.Event()
        threading.Thread(target=watch, args=(done, 0.1 * fixed)).start()
        fit()
        done.set()

    return train
