"""A run that release 0.3 began, by its own code from git, keeps the clips and texts that its readers gave."""

import json
import subprocess
import sys

import pytest

from tests.corpora import sound, write
from tests.helpers import MICRO, ROOT
from tests.test_text_matching import write_cues, write_textgrid
from w2v_xla import load_config, storage
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.reopen import Earlier, reopen_mixture
from w2v_xla.data.sources import open_validation
from w2v_xla.objectives.ctc.transcripts import unscorable_clips
from w2v_xla.outputs import OutputWriter, Provenance

COMMIT = "2fddca8"
CORPORA = ("annotated", "subtitled", "sidecars", "drafts", "rows.jsonl")
SETTINGS = ("objective=ctc", f"data.train=[{','.join(CORPORA)}]", "data.valid=scored")
# Stores what a run of that release stores of its clips, and prints the fingerprints that its checkpoint would have.
BEGIN_RUN = """
import json, sys
from w2v_xla import load_config
from w2v_xla.data.clip_list import clip_list_name, write_clip_list
from w2v_xla.data.sources import open_data
train, valid = open_data(load_config(sys.argv[1], sys.argv[2:]))
for index, table in enumerate(train.tables):
    write_clip_list(f"run/{clip_list_name(index)}", table)
print(json.dumps([[mixture.fingerprint(), mixture.text_fingerprint()] for mixture in (train, valid)]))
"""


def write_corpora(directory):
    """Write corpora of which each file is read differently today."""
    for seed, name in enumerate(("annotated/late", "annotated/marked", "subtitled/rolling")):
        sound(directory / f"{name}.wav", 2, seed)
    write_textgrid(directory / "annotated/late.TextGrid", [(1, 1.5, "a"), (1.9, 2.4, "b")], 1, 3, "French")
    write_textgrid(directory / "annotated/marked.TextGrid", [(0, 0.5, "xxx")], 0, 2, "French")
    write_cues(directory / "subtitled/rolling.vtt", "a", "a\nb", "b\nc")
    for corpus, first_seed in (("sidecars", 10), ("scored", 20)):
        for index, text in enumerate(("[00:01] a", "0.", "a [b c]", "", "")):
            sound(directory / f"{corpus}/{index}.wav", 0.4, first_seed + index)
            if text:
                write(directory / f"{corpus}/{index}.txt", text)
        write(directory / f"{corpus}/transcripts.txt", "3\tb")
        write_textgrid(directory / f"{corpus}/4.TextGrid", [(0, 0.2, "c")], xmax=0.4)
    sound(directory / "drafts/a.wav", 0.4, 30)
    checksum = storage.checksum(str(write(directory / "drafts/a.txt", "a b")))
    result = {"key": "k", "result": [0.4, [["a b", 0, 0.4, [["a", 0, 0.1, 1], ["b", 0.2, 0.3, 1]]]], []]}
    write(directory / "drafts/.journal", result, {"draft": "a.txt", "checksum": checksum, "recipe": "r"})
    sound(directory / "long.wav", 1, 40)
    write(directory / "long.txt", "b a")
    write(directory / "rows.jsonl", {"audio_filepath": "long.wav", "offset": 0, "duration": 0.4})


def test_run_reopens_the_clips_and_texts_of_that_release(tmp_path, monkeypatch):
    archive = subprocess.run(["git", "archive", COMMIT, "w2v_xla", "configs"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history, with {COMMIT}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    write_corpora(tmp_path)
    monkeypatch.chdir(tmp_path)
    reference = json.loads(subprocess.check_output([sys.executable, "-c", BEGIN_RUN, MICRO, *SETTINGS]))
    # Outputs of this release were not there when the run began.
    row = json.dumps({"audio_filepath": "0.wav", "text": "c"}).encode()
    OutputWriter("w2v-eval").write_bytes("sidecars/clips.jsonl", row)
    OutputWriter("w2v-transcribe").write_bytes("scored/3.txt", b"c", Provenance("model", texts=["c"]))

    config = load_config(MICRO, SETTINGS)
    train = reopen_mixture(config, Earlier("run", reference[0][0], None, [], [], release=3))
    valid = open_validation(train, config)
    assert [[mixture.fingerprint(), mixture.text_fingerprint()] for mixture in (train, valid)] == reference
    assert not train.unreadable() and sorted(unscorable_clips(valid, config.ctc)) == [3, 4]
    for corpus, stored in zip(CORPORA[1:], train.tables[1:]):
        assert list_clips(corpus, "train", Reading.of(config)).texts != stored.texts
