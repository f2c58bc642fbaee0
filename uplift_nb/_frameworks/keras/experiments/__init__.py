"""Trains a borrowed Keras model under its own `fit`, on either backend."""
