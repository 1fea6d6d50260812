"""Decodes a file's bytes to frames at its own rate: by libsndfile, and by PyAV where that falls short."""
