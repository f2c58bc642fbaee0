"""Reads compilations and placement from JAX. It needs neither Keras nor TensorFlow."""
