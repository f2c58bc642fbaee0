"""The loop calls a plain function for each batch, which waits for a server."""

import time

import _jax_parts as parts

CAUSE = "input"
STAGE = None
FUNCTION = "download"
LINE = "time.sleep"


def download(seconds):
    time.sleep(seconds)  # the server
    return parts.table(64)


def build(workdir, fixed=False):
    step = parts.jitted(0.008)

    def train():
        state, losses = parts.start(), []
        for _ in range(70):
            state, loss = step(state, *download(0.0 if fixed else 0.02))
            losses.append(float(loss))

    return train
