"""The loop writes a checkpoint to a slow drive after every step."""

import pickle
import time

import _jax_parts as parts
import jax

CAUSE = "host"
STAGE = None
FUNCTION = "save"
LINE = "time.sleep"


def save(path, state):
    path.write_bytes(pickle.dumps(jax.device_get(state)))
    time.sleep(0.02)  # the drive


def build(workdir, fixed=False):
    step, batches = parts.jitted(0.01), [parts.table(64)] * 70

    def train():
        state = parts.start()
        for number, (x, y) in enumerate(batches, 1):
            state, _ = step(state, x, y)
            if number == len(batches) or not fixed:
                save(workdir / "state.pickle", state)

    return train
