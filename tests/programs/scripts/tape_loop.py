"""A training loop from scratch, with metrics, validation, summaries and checkpoints."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(19)

x, y = np.random.random((2800, 784)).astype("float32"), np.random.randint(0, 10, 2800)
train_ds = tf.data.Dataset.from_tensor_slices((x[:2500], y[:2500])).shuffle(1024).batch(128)
val_ds = tf.data.Dataset.from_tensor_slices((x[2500:], y[2500:])).batch(128)

hidden = [keras.layers.Dense(768, activation="relu") for _ in range(2)]
model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])
optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.01, 100), momentum=0.9)
loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
accuracy, val_accuracy = (keras.metrics.SparseCategoricalAccuracy() for _ in range(2))
manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), "checkpoints", max_to_keep=1)


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        logits = model(images, training=True)
        loss = loss_fn(labels, logits)
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    accuracy.update_state(labels, logits)
    return loss


@tf.function
def test_step(images, labels):
    val_accuracy.update_state(labels, model(images, training=False))


for epoch in range(2):
    accuracy.reset_state()
    for step, (images, labels) in enumerate(train_ds):
        loss = train_step(images, labels)
        if step % 10 == 0:
            print(f"step {step}: loss {float(loss):.4f}")
    for images, labels in val_ds:
        test_step(images, labels)
    print(f"epoch {epoch}: {float(accuracy.result()):.4f}, {float(val_accuracy.result()):.4f}")
    manager.save()
