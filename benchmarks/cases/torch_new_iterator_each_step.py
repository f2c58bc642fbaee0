"""The loop takes each batch with next(iter(loader)), which starts its workers again."""

import _torch_parts

CAUSE = "input"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    loader = _torch_parts.table(50, shuffle=True, num_workers=2)
    step = _torch_parts.stepper(_torch_parts.network(0.008))

    def train():
        batches = iter(loader)
        for _ in range(40):
            step(*next(batches if fixed else iter(loader)))

    return train
