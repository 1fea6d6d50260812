"""The record of which output files the commands wrote, and the rule for which files they may replace."""

from w2v_xla.outputs.info import OutputInfo, Provenance
from w2v_xla.outputs.lookup import find_output
from w2v_xla.outputs.writer import OutputWriter, Overwrite, move_to_backup

__all__ = ["OutputInfo", "OutputWriter", "Overwrite", "Provenance", "find_output", "move_to_backup"]
