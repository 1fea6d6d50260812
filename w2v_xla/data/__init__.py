"""Turns audio files into batches of fixed shape, on the host."""
