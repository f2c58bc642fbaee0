"""Each worker connects to a database, and there are new workers for every epoch."""

import time

import _torch_parts

CAUSE = "input"
STAGE = None
FUNCTION = "connect"
LINE = "time.sleep"


def connect(worker):
    time.sleep(0.25)


def build(workdir, fixed=False):
    loader = _torch_parts.table(12, num_workers=2, worker_init_fn=connect, persistent_workers=fixed)
    return _torch_parts.trainer(loader, 0.01, epochs=8)
