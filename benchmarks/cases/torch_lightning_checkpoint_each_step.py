"""Lightning's ModelCheckpoint is told to save after every step."""

import _torch_parts
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

CAUSE = "host"
STAGE = None
FUNCTION = "ModelCheckpoint"


def build(workdir, fixed=False):
    module = _torch_parts.lightning_module(0.006)
    module.register_buffer("embeddings", torch.rand(2_000_000))
    saving = ModelCheckpoint(every_n_train_steps=None if fixed else 1)
    trainer = lightning.Trainer(max_epochs=1, default_root_dir=workdir, callbacks=[saving])
    return lambda: trainer.fit(module, _torch_parts.table(100))
