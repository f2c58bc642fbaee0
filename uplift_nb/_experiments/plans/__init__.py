"""The experiments that work with any framework."""
