"""Lists a corpus as the third release did: it took drafts for transcripts, and compared no text with its audio.

`Reading.is_legacy` turns off the later rules in the readers. The rules that they no longer have are here.
"""

import posixpath

from w2v_xla import storage
from w2v_xla.data.manifests.annotations.document import Annotation
from w2v_xla.data.manifests.base import Reading
from w2v_xla.outputs import OutputInfo, find_output
from w2v_xla.outputs.lookup import get_legacy_records


def use_release_3_rules(reading: Reading) -> Reading:
    return reading._replace(is_legacy=True, find_output=_find_later_output, unroll_cues=_unroll_cues)


def _find_later_output(path: str) -> OutputInfo | None:
    """Return only the outputs of later releases, which were not in the corpus when the run began."""
    path = storage.absolute(path)
    return None if get_legacy_records(posixpath.dirname(path)).find_output(path) else find_output(path)


def _unroll_cues(cues: list[Annotation]) -> list[Annotation]:
    """Remove repeated lines only from captions that show each line again for 10 ms."""
    if sum(cue.end - cue.start < 0.011 for cue in cues) * 4 < len(cues):
        return cues
    shown = ["", *(cue.text.rpartition("\n")[2] for cue in cues)]
    parts = (cue.text.partition("\n") for cue in cues)
    return [cue._replace(text=new) if top == old else cue for cue, old, (top, _, new) in zip(cues, shown, parts)]
