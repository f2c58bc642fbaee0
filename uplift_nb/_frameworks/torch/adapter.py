"""PyTorch's adapter."""

from uplift_nb._frameworks.torch.experiments.base import TorchExperiments


class Torch(TorchExperiments):
    name = "PyTorch"
    modules = ("torch",)
