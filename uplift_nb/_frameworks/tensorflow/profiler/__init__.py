"""Captures steps with TensorFlow's profiler, and reads the capture."""
