"""The modules with which the frameworks in `registry.py` begin, for the command to wait for.

It may not ask the adapters, which load NumPy. A test holds this list against theirs.
"""

KERAS = ("keras", "tf_keras")
MODULES = ("tensorflow", "jax", "torch", *KERAS)
