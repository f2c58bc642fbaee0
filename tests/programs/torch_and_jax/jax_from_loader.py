"""JAX by hand, with `vmap` and `grad`, on NumPy batches from a PyTorch DataLoader's workers."""

import jax
import jax.numpy as jnp
import numpy as np
from _common import make_table, save, set_up
from torch.utils.data import DataLoader, Dataset


class NoisyRows(Dataset):
    def __init__(self, count):
        self.x, self.y = make_table(count)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + np.random.normal(0, 0.1, 20).astype("float32"), self.y[index]


def stack(examples):
    return [np.stack(column) for column in zip(*examples, strict=True)]


def predict(params, row):
    return jax.nn.log_softmax(jnp.tanh(row @ params[0]) @ params[1])


def loss(params, x, targets):
    return -jnp.mean(jax.vmap(predict, (None, 0))(params, x) * targets)


@jax.jit
def update(params, x, targets):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x, targets))


if __name__ == "__main__":
    set_up(11)
    rows = NoisyRows(32 * 80)
    loader = DataLoader(
        rows, 32, shuffle=True, collate_fn=stack, num_workers=2, persistent_workers=True
    )
    params = [jnp.asarray(np.random.randn(*shape) / 10) for shape in ((20, 256), (256, 4))]
    history = []
    for _ in range(2):
        for x, y in loader:
            params = update(params, x, jax.nn.one_hot(y, 4))
        history.append(loss(params, rows.x, jax.nn.one_hot(rows.y, 4)))
    save(weights=params, losses=history)
