"""A Lightning module with a logger, a progress bar, validation and a checkpoint for each epoch."""

import _torch_parts
import lightning

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    module, loaders = _torch_parts.lightning_module(0.015), [*map(_torch_parts.table, (60, 5))]
    trainer = lightning.Trainer(max_epochs=3, default_root_dir=workdir)
    return lambda: trainer.fit(module, *loaders)
