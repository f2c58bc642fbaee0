"""Finds what an experiment may change of the user's, and puts it back."""
