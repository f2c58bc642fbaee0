"""Turns the events of the hooks into runs. It knows no framework."""
