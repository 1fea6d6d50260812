"""Keeps validation and test data out of everything that can be trained on. docs/held-out.md describes the rules."""
