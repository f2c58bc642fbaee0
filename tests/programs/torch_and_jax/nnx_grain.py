"""Flax NNX updates a model and its metrics in place, on batches that Grain shuffles and jitters."""

import grain
import jax
import optax
from _common import make_table, save, set_up
from flax import nnx


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(20, 128, rngs=rngs), nnx.Linear(128, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(128, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.dropout(self.norm(self.first(x)))))


def loss_fn(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]).mean()


@nnx.jit
def train_step(model, optimizer, metrics, batch):
    loss, gradients = nnx.value_and_grad(loss_fn)(model, batch)
    metrics.update(loss=loss)
    optimizer.update(model, gradients)


@nnx.jit
def eval_step(model, metrics, batch):
    metrics.update(loss=loss_fn(model, batch))


def jitter(row, random):
    return row | {"x": row["x"] + random.normal(0, 0.1, 20).astype("float32")}


def source(count):
    return grain.MapDataset.source(
        [{"x": x, "y": y} for x, y in zip(*make_table(count), strict=True)]
    )


if __name__ == "__main__":
    set_up(10)
    train_rows, test_rows = source(16 * 60), source(80).batch(16)
    model = Network(nnx.Rngs(10))
    optimizer = nnx.Optimizer(model, optax.adam(0.005), wrt=nnx.Param)
    metrics, history = nnx.MultiMetric(loss=nnx.metrics.Average("loss")), []
    for epoch in range(2):
        model.train()
        for batch in train_rows.seed(epoch).shuffle().random_map(jitter).batch(16):
            train_step(model, optimizer, metrics, batch)
        history.append(metrics.compute())
        metrics.reset()
        model.eval()
        for batch in test_rows:
            eval_step(model, metrics, batch)
        history.append(metrics.compute())
        metrics.reset()
    weights = jax.tree.leaves(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))
    save(weights=weights, optimizer=jax.tree.leaves(nnx.state(optimizer)), losses=history)
