"""Reads a source into a table of clips, without opening audio. Each format has a file, and select.py chooses."""

SPLITS = ("train", "valid", "test")
