"""Experiments on tf.data pipelines and on steps of TensorFlow, and the saving of its state."""
