"""Lightning trains and validates on Grain's datasets, and the held-out one waits in a map."""

import time

import _torch_parts
import grain
import lightning
import torch

CAUSE = "validation"
STAGE = None
FUNCTION = "look_up"
LINE = "time.sleep"


def look_up(batch):
    time.sleep(0.04)  # a feature store
    return batch


def build(workdir, fixed=False):
    rows = torch.rand(32, _torch_parts.WIDTH)
    batches = grain.MapDataset.source([(rows, rows[:, :1])] * 50)
    options = grain.ReadOptions(num_threads=16 if fixed else 1, prefetch_buffer_size=16)
    data = batches.to_iter_dataset(options), batches.map(look_up).to_iter_dataset(options)
    module = _torch_parts.lightning_module(0.01)
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=workdir, num_sanity_val_steps=0)
    return lambda: trainer.fit(module, *data)
