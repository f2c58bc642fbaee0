"""Runs of any length in no time: made-up timestamps go into the real log."""

import zlib
from math import nan

import numpy as np

import uplift_nb
from uplift_nb._core.source import Source
from uplift_nb._recorder.ageing import age
from uplift_nb._recorder.assemble import assemble
from uplift_nb._recorder.log import RunLog


class Clockwork:
    def __init__(self, name="train", time=1000.0):
        self.log = RunLog("fit", Source(name, "train.py", 7))
        self.log.age, self.epoch = age, 0
        self.origin = self.time = time

    def train(self, wait_s, compute_s, host_s=0.0, *, callback=None, batches=1, examples=32):
        """One call for each entry of the arguments, which are broadcast."""
        owner = callback and self.log.owner("callback", Source(callback, "train.py", 3))
        for wait, compute, host in np.transpose(
            np.broadcast_arrays(wait_s, compute_s, host_s)
        ).tolist():
            start, fetched = self.time, self.time + wait
            done, self.time = fetched + compute, fetched + compute + host
            if callback and host:
                self.log.host_times.fromlist([done, owner, host])
            times = [start, self.time, wait, fetched, fetched, done, compute]
            self.log.append([*times, examples * batches, batches, self.epoch, *[nan] * 8])
        return self

    def run(self):
        return assemble(self.log, self.origin)

    def recording(self):
        return uplift_nb.Recording([self.run()])


def steady(count, seconds, spread=0.03, seed=0):
    return seconds * np.random.default_rng(seed).lognormal(0, spread, count)


def recording(count=60, compute_s=0.01, wait_s=0.0, seed=0, **options):
    return Clockwork().train(wait_s, steady(count, compute_s, seed=seed), **options).recording()


def lines_of(data):
    lines = []
    while data:
        unpacker = zlib.decompressobj(31)
        lines.append(unpacker.decompress(data))
        data = unpacker.unused_data
    return lines
