"""Hooks TensorFlow's graph calls, tapes and iterators."""
