"""Records PyTorch: plain loops, and the trainers that are built on them."""
