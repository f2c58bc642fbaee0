"""The saved format, which docs/files.md describes."""
