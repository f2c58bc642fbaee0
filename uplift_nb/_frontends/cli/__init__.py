"""The parts of the `uplift-nb` command."""
