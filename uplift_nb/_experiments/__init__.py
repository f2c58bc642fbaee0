"""Runs arms against each other. It knows nothing of TensorFlow: an arm is a callable."""
