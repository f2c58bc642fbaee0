"""The live panel, and the wizard's controls."""
