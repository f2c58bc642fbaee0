"""A small tabular model trains under Lightning, on eight rows at a time."""

import _torch_parts as parts
import lightning

CAUSE = "small_batch"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    data = parts.table(20, 256) if fixed else parts.table(640, 8)
    return lambda: trainer.fit(parts.lightning_module(0), data)
