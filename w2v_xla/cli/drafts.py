"""What w2v-transcribe and w2v-align share: their output's flags, and the exit status of writing it."""

import argparse
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from w2v_xla import storage
from w2v_xla.drafts import FORMATS
from w2v_xla.errors import first_few

if TYPE_CHECKING:
    from w2v_xla.drafts.inputs import Input
    from w2v_xla.drafts.write import Drafts

log = logging.getLogger(__name__)

STATUSES = "Exit status: 0 done, 1 a recording was not done, 2 bad input."


def add_output_arguments(parser: argparse.ArgumentParser, default: str, required: bool = False) -> None:
    def local_folder(path: str) -> str:
        if not path or storage.is_url(path) or storage.is_file(path):
            raise argparse.ArgumentTypeError("it must be a local folder")
        return path

    where = "where to write; a second start skips what is done, and never replaces a file that was edited"
    parser.add_argument("--out", type=local_folder, required=required, metavar="DIR", help=where)
    kinds = f"a file for each recording, or for listing a manifest that trains (default: {default})"
    parser.add_argument("--format", type=str.lower, choices=FORMATS, help=kinds)


def write_drafts(drafts: "Drafts", inputs: Sequence["Input"], lost: int) -> int:
    """Returns the exit status. `lost` counts the clips that were left out already."""
    job = drafts.job
    drafts.write(inputs)
    if missing := lost + len(drafts.faults):
        log.error(f"{missing:,} of {lost + len(inputs):,} clips were not done.")
    if drafts.edited:
        log.error(f"{job.out} has its own {first_few(drafts.edited)}. For new drafts of those, choose another --out.")
    return int(bool(missing or drafts.edited))
