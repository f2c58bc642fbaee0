"""The experiments, as plans whose arms train the user's model."""
