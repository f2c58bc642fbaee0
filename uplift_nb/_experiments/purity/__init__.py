"""Reads the user's Python code, without running it, for what it can do beside giving a result.

Whatever cannot be followed counts as unsafe. Nothing here imports a framework.
"""
