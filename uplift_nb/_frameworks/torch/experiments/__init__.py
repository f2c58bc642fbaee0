"""Experiments on a PyTorch step, and on a DataLoader."""
