"""No Keras at all: a module, a hand-written update, and images that SciPy turns in the pipeline."""

import numpy as np
import tensorflow as tf
from scipy import ndimage

tf.random.set_seed(20)
random = np.random.default_rng(20)


class Linear(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.random.normal((80 * 80, 1), stddev=0.01))
        self.b = tf.Variable(0.0)

    def __call__(self, images):
        return tf.reshape(images, (-1, 80 * 80)) @ self.w + self.b


@tf.py_function(Tout=tf.float32)
def rotate(image, angle):
    return ndimage.rotate(image.numpy(), float(angle), reshape=False)


def example(image, angle):
    return {"image": tf.ensure_shape(rotate(image, angle), image.shape), "angle": angle[None] / 90}


images, angles = random.random((256, 80, 80), "float32"), random.random(256, "float32") * 90
dataset = tf.data.Dataset.from_tensor_slices((images, angles)).map(example).batch(16)
model = Linear()


@tf.function
def learn(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(batch["image"]) - batch["angle"]))
    for variable, gradient in zip(
        model.variables, tape.gradient(loss, model.variables), strict=True
    ):
        variable.assign_sub(1e-4 * gradient)
    return loss


losses = [float(learn(batch)) for _ in range(2) for batch in dataset]
tf.saved_model.save(model, "linear")
