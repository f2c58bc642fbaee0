"""Writes a tuned pipeline as a change to the code that built the user's."""
