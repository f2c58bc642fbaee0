"""Writes a fix as a change to the user's own source. It knows no framework, and writes no file."""
