"""A run and its parts, findings, errors and statistics. It imports nothing else of ours."""
