"""The click-through wizard: its work, its words and its screens. `guide.py` decides."""
