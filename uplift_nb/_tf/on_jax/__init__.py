"""Keras on its JAX backend. Nothing in here needs TensorFlow."""
