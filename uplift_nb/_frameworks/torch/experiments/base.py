"""The part of PyTorch's adapter that experiments ask. Importing it imports no framework."""

from uplift_nb._frameworks.base import Framework


class TorchExperiments(Framework):
    pass
