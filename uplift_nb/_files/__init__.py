"""The saved format, which docs/files.md describes."""

SUFFIX = ".uplift"
MAGIC = b"\x1f\x8b"  # gzip's
