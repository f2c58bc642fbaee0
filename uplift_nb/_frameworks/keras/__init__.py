"""Hooks `fit` and the optimizers of Keras 3 and `tf_keras`."""
