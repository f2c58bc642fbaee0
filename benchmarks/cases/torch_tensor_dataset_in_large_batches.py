"""A `TensorDataset` hands out 2,048 rows one by one, for a small model."""

import _torch_parts

CAUSE = "input"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    loader = _torch_parts.table(150, 2048, shuffle=True)
    if fixed:
        x, y = loader.dataset.tensors
        loader = list(zip(x.split(2048), y.split(2048), strict=True))
    return _torch_parts.trainer(loader, 0.004)
