"""Holds a finding against the qualified name of a function."""

import sys


def is_named(finding, function):
    """`function` is a function, a class or a qualified name. Python 3.10 has none for its code."""
    name = getattr(function, "__qualname__", function)
    return finding.function in (name, *([name.rpartition(".")[2]] * (sys.version_info < (3, 11))))
