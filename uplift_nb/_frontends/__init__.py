"""The ways in: the command, the notebook extension, its widgets and the wizard."""
