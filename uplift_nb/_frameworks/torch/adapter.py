"""PyTorch's adapter."""

from uplift_nb._frameworks.base import Framework


class Torch(Framework):
    name = "PyTorch"
    modules = ("torch",)
