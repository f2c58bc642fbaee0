"""Keras fits on a Grain dataset, whose one thread waits in a map."""

import time

import _parts as parts
import grain

CAUSE = "input"
STAGE = None
FUNCTION = "look_up"
LINE = "time.sleep"


def look_up(batch):
    time.sleep(0.04)  # a feature store
    return batch


def build(workdir, fixed=False):
    options = grain.ReadOptions(num_threads=16 if fixed else 1, prefetch_buffer_size=16)
    data = grain.MapDataset.source([parts.table(64)] * 80).map(look_up).to_iter_dataset(options)
    return parts.fitter(parts.regressor(0.015), data)
