import os

# The notebooks then cut their experiments short, and check their own conclusions.
os.environ.setdefault("NOTEBOOK_CHECK", "short")
