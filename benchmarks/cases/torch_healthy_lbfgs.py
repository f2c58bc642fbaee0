"""L-BFGS calls a closure several times in each step."""

import _torch_parts
import torch

CAUSE = "compute"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model, loader = _torch_parts.network(0.008), _torch_parts.table(50)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=4, history_size=4)

    def train():
        for x, y in loader:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                loss = (model(x) - y).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)

    return train
