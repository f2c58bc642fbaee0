"""A Lightning module works on each batch on the CPU, in the hook that follows its transfer."""

import time

import _torch_parts
import lightning

CAUSE = "host"
STAGE = None
FUNCTION = "on_after_batch_transfer"
LINE = "time.sleep"


def build(workdir, fixed=False):
    class Augmenting(type(_torch_parts.lightning_module(0.006))):
        def on_after_batch_transfer(self, batch, index):
            time.sleep(0 if fixed else 0.012)
            return batch

    trainer = lightning.Trainer(max_epochs=1, default_root_dir=workdir, enable_checkpointing=False)
    return lambda: trainer.fit(Augmenting(), _torch_parts.table(120))
