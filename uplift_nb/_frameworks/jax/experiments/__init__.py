"""Experiments on a step of plain JAX."""
