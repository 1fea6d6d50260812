"""Finds where a long recording says each line of its text. `align.py` has the steps."""
