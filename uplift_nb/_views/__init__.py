"""The public result types, and their text, HTML and SVG."""

# Tells an earlier report of ours from another file.
DOCUMENT_OPENING = (
    '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    '<meta name="generator" content="uplift_nb">'
)
