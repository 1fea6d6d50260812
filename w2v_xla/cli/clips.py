"""Lists the clips of w2v-features, w2v-transcribe and w2v-align, so that each one is done, or counted as missing."""

import contextlib
import logging

from w2v_xla import storage
from w2v_xla.data import audio
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.folder import lost_lines, lost_sound, passed_over_lines
from w2v_xla.data.manifests.select import all_clips
from w2v_xla.data.table import ClipTable
from w2v_xla.errors import W2vError

log = logging.getLogger(__name__)


def require_audio(source: str) -> None:
    if not storage.is_file(source) and not storage.is_folder(source):
        raise W2vError(f"There is no {source}. Give an audio file, a folder or a manifest.")


def clips_and_losses(source: str, reading: Reading) -> tuple[ClipTable, list[str]]:
    """Returns the clips, and a sentence for each other row or file that has or may have sound. It names them all."""
    table = all_clips(source, reading)
    for line in [*table.skipped, *table.notes, *passed_over_lines(table)]:
        log.warning(line)
    lost = lost_lines(table)
    for path in (storage.join(table.root, name) for name in table.passed_over):
        with contextlib.suppress(BadAudio):
            if not lost_sound(path) and audio.inspect(path, reading.sample_rate):
                lost.append(f"Left out {path}: its name does not end as an audio file's does.")
    return table, lost
