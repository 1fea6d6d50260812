"""Collects what a config asks for and would not get."""

import logging

log = logging.getLogger(__name__)


class Refusals:
    """Collects reasons to stop a new run. Each is a warning too, as a stored run goes on and a plan is still made."""

    def __init__(self) -> None:
        self.found: tuple[tuple[str, int], ...] = ()  # as in RecipeNotes

    def add(self, cause: str, fix: str, devices: int = 1) -> None:
        """A run on fewer than `devices` is not affected."""
        log.warning(cause)
        self.found += ((f"{cause} {fix}", devices),)
