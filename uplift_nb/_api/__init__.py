"""The public functions, and the wiring between the layers below them."""
