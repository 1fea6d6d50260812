"""Runs the commands of docs/walkthrough.md as they stand, on the built-in language, which a tiny model soon learns."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jiwer
import numpy as np
import pympi
import pytest
import soundfile

from tests.families import CONFORMER
from tests.helpers import ROOT
from w2v_xla import load_model
from w2v_xla.data.synthetic import spoken_words

# What is installed already, and a size that suits two cores.
PRELUDE = """
pip() { :; }
w2v-train() {
  case "$*" in
    *run_dir=asr*) own="train.max_updates=400 ctc.freeze_fraction=0 optimizer.lr=5e-3 model.encoder_layerdrop=0
                        masking.mask_prob=0 masking.mask_channel_prob=0" ;;
    *) own=train.max_updates=4 ;;
  esac
  command w2v-train "$@" $own --device cpu train.batch_seconds=20 train.device_batch_seconds=20 data.num_buckets=1 \
    data.num_workers=0
}
"""


def record(path, rng, count):
    """Writes sentences with pauses between them, and returns the first and last millisecond and the text of each."""
    clips = [spoken_words(rng, 16 * rng.integers(2_500, 3_500)) for _ in range(count)]
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.concatenate([np.pad(waveform, 9_600) for waveform, _ in clips]), 16_000)
    ends = np.cumsum([len(waveform) // 16 + 1_200 for waveform, _ in clips]).tolist()
    return [(end - 600 - len(x) // 16 - 200, end - 400, text) for end, (x, text) in zip(ends, clips)]


def prose(said):
    return "".join(f"{text.capitalize()}.\n" for *_, text in said)


def annotate(path, said):
    document = pympi.Eaf()
    for tier in ("tx", "ft"):
        document.add_tier(tier, part=path.stem)
        for start, end, text in said:
            document.add_annotation(tier, start, end, f"{text.capitalize()}." if tier == "tx" else "In English.")
    document.to_file(str(path.with_suffix(".eaf")))


def rows_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.slow
def test_the_page_goes_from_recordings_to_drafts(tmp_path):
    import transformers

    rng, released = np.random.default_rng(0), tmp_path / "facebook/w2v-bert-2.0"  # A folder of that name.
    transformers.set_seed(0)
    size = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.Wav2Vec2BertModel(transformers.Wav2Vec2BertConfig(**size, **CONFORMER)).save_pretrained(released)
    transformers.SeamlessM4TFeatureExtractor(padding_value=1).save_pretrained(released)
    for name in ("a.wav", "b.flac", "c.ogg"):
        record(tmp_path / "recordings" / name, rng, 16)
    for name in (*(f"annotated/{n}.wav" for n in range(20)), "other-speakers/x.wav", "other-speakers/y.wav"):
        annotate(tmp_path / name, record(tmp_path / name, rng, 6))
    soundfile.write(tmp_path / "recordings/copy of x.mp3", *soundfile.read(tmp_path / "other-speakers/x.wav"))
    (tmp_path / "texts.txt").write_text(prose(record(tmp_path / "unused.wav", rng, 100)))
    (tmp_path / "story.txt").write_text(prose(story := record(tmp_path / "story.wav", rng, 12)))
    interview = record(tmp_path / "interviews/first.mp3", rng, 12)

    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.DOTALL))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    ran = subprocess.run(
        ["bash", "-ec", PRELUDE + commands], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert (tmp_path / "comparison.html").read_text().count("Transcripts at update") == 2

    aligned, heard = rows_of(tmp_path / "aligned/train.jsonl"), rows_of(tmp_path / "heard/train.jsonl")
    assert [row["text"] for row in aligned] == prose(story).splitlines()
    assert all(a < 1000 * row["words"][1]["start"] < b for row, (a, b, _) in zip(aligned, story))
    held_out = {row["source_filepath"] for row in rows_of(tmp_path / "speech/valid.columns")}
    assert len(held_out) == 1 and not held_out & {row["source_filepath"] for row in heard}
    assert "copy of x" not in (tmp_path / "speech/train.columns").read_text() and "Not a held-out" not in ran.stdout
    assert min(row["confidence"] for row in heard) >= 0.8
    assert {row["speaker"] for row in rows_of(tmp_path / "scores/clips.jsonl")} == {"x", "y"}

    said = " ".join(text for *_, text in interview)
    draft = pympi.Eaf(str(tmp_path / "drafts/first.eaf")).get_annotation_data_for_tier("utterances")
    assert len(draft) > len(interview) / 2 and jiwer.cer(said, " ".join(text for *_, text in draft)) < 0.1
    exported = load_model(tmp_path / "my-model").transcribe_file(tmp_path / "interviews/first.mp3")
    assert jiwer.cer(said, exported.text) < 0.1
