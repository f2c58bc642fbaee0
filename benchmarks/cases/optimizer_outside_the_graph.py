"""Only the gradients are compiled. Adam then updates each variable op by op."""

import _parts
import keras
import tensorflow as tf

CAUSE = "eager"
STAGE = None
FUNCTION = None


def build(workdir, fixed=False):
    model = _parts.regressor(0, *[keras.layers.Dense(16) for _ in range(6)])
    optimizer, data = keras.optimizers.Adam(), _parts.batches(80)
    optimizer.build(model.trainable_weights)

    @tf.function
    def differentiate(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        return tape.gradient(loss, model.trainable_weights)

    def learn(x, y):
        optimizer.apply(differentiate(x, y), model.trainable_weights)

    step = tf.function(learn) if fixed else learn

    def train():
        for x, y in data:
            step(x, y)

    return train
