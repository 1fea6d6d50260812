"""Small corpora on disk, and what a manifest of them gives."""

import io
import json
import tarfile

import numpy as np
import soundfile

from tests.helpers import micro, waveform
from w2v_xla.data import audio
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.sources import open_corpus

RATE = 16_000


def sound(path, seconds=1.0, seed=0, channels=1, **options):
    """Returns what the file holds, as [samples] or [samples, channels]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = [waveform(round(seconds * RATE), 10 * seed + channel) for channel in range(channels)]
    soundfile.write(path, np.stack(columns, axis=1), RATE, **options)
    return soundfile.read(path, dtype="float32")[0]


def write(path, *lines):
    """A dictionary becomes a line of JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def write_tar(path, members, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", **options) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def clips_of(source, split="train"):
    """The samples, the text and the language of each clip, as training reads them."""
    corpus, clips = open_corpus(str(source), split, micro().data, reading=Reading(RATE)), []
    for clip in np.flatnonzero(corpus.lengths).tolist():
        with audio.open_clip(corpus, clip, RATE) as recording:
            clips.append((recording.read(0, recording.samples), corpus.text(clip), corpus.language(clip)))
    return clips


def assert_clips(source, expected, split="train"):
    """`expected` has the samples and the text of each, and perhaps the language."""
    found = clips_of(source, split)
    assert [clip[1 : len(each)] for clip, each in zip(found, expected, strict=True)] == [e[1:] for e in expected]
    for (samples, *_), (right, *_) in zip(found, expected):
        np.testing.assert_array_equal(samples, right)


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
