"""The part of JAX's adapter that experiments ask. Importing it imports no framework."""

from uplift_nb._frameworks.base import Framework


class JaxExperiments(Framework):
    pass
