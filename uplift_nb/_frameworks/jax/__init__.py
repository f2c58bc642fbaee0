"""Records plain JAX, and what Keras runs on it. It needs neither Keras nor TensorFlow."""
