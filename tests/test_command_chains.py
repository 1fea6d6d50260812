"""Random chains of commands over one corpus never train on a test clip, nor score a model against a model's text."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.corpora import RATE, json_lines, write
from tests.helpers import command, waveform
from tests.spoken import HOP, SYMBOLS, fine_tuning_config, frames_of
from w2v_xla import W2vError, train
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.cli import align, evaluate, lm, manifest, transcribe
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.inference.model import PretrainedModel

# Only test clips have TEST_LETTER. The model writes MODEL_LETTER for each k, which every sentence has.
TEST_LETTER, MODEL_LETTER = "q", "x"
STEP_COUNT = 9


def decode_samples(_, layers, waveforms, lengths):
    labels = (waveforms[:, ::HOP] * 128 + 0.5).long().clamp(0, len(SYMBOLS))
    labels[labels == 1 + SYMBOLS.index("k")] = 1 + SYMBOLS.index(MODEL_LETTER)
    return (14 * torch.eye(1 + len(SYMBOLS))[labels]).log_softmax(2)


class Chain:
    """Holds a corpus, the outputs so far, and which samples of which file are a test clip's."""

    def __init__(self, seed, model, capsys):
        self.rng, self.model, self.capsys = np.random.default_rng(seed), model, capsys
        self.test_spans, self.listings, self.checked_counts, self.file_count = {}, [], Counter(), 0
        for split, count in {"train": 4, "dev": 1, "test": 2}.items():
            for _ in range(count):
                self.write_clip(f"corpus/{split}", is_test=split == "test")
        self.tests = sorted(Path("corpus/test").glob("*.wav"))
        self.write_clip("raw")

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def make_path(self, directory, suffix=""):
        self.file_count += 1
        Path(directory).mkdir(parents=True, exist_ok=True)
        return Path(directory, f"n{self.file_count}{suffix}")

    def make_speech(self, is_test=False):
        """Return speech-like audio whose every HOP-th sample spells a sentence, and that sentence."""
        words = ["".join(self.rng.choice(list("abcdefghij"), 6)) + TEST_LETTER * is_test for _ in range(4)]
        frames = [0] * 15 + frames_of(text := " ".join(words) + "k", 0.8)
        samples = waveform(len(frames) * HOP, self.rng.integers(2**31))
        samples[::HOP] = np.array(frames) / 128
        return samples, text

    def write_clip(self, directory, is_test=False):
        samples, text = self.make_speech(is_test)
        soundfile.write(path := self.make_path(directory, ".wav"), samples, RATE)
        write(path.with_suffix(".txt"), text)
        if is_test:
            self.test_spans[path.resolve()] = (0, len(samples))

    def run(self, module, *arguments):
        """Return whether the command succeeded. A refusal is allowed, and an exception is not."""
        return command(self.capsys, module, *arguments)[0] == 0

    def make_output_directory(self):
        return self.choose("corpus", "corpus/train", self.make_path("corpus/train"), self.make_path("outputs"))

    def copy_test_audio(self):
        original, directory = self.choose(*self.tests), self.choose("corpus/train", "raw")
        samples, text = soundfile.read(original)[0], original.with_suffix(".txt").read_text().strip()
        kind, start = self.choose("bytes", "lossy", "cut", "embedded"), 0
        path = self.make_path(directory, {"bytes": ".wav", "lossy": ".ogg"}.get(kind, ".flac"))
        if kind == "bytes":
            shutil.copy(original, path)
        else:
            other, other_text = self.make_speech()
            if kind == "embedded":
                start, text = len(other), f"{other_text}\n{text}"
            content = {"lossy": 0.5 * samples, "cut": samples[10 * HOP :], "embedded": np.concatenate([other, samples])}
            soundfile.write(path, content[kind], RATE)
        write(path.with_suffix(".txt"), text)
        self.test_spans[path.resolve()] = (start, soundfile.info(path).frames)

    def check_training_rows(self, table, rows):
        for row in rows:
            columns = table.sourced_columns(row, RATE)
            start, length = round(columns["source_offset"] * RATE), table.lengths[row]
            first, stop = self.test_spans.get(Path(columns["source_filepath"]).resolve(), (0, 0))
            assert min(stop, start + length if length > 0 else stop) - max(first, start) <= 0, table.describe(row)
            assert TEST_LETTER not in (table.text(row) or "")
            self.checked_counts["rows"] += 1

    def check_manifest(self, path):
        table = list_clips(str(path), "train", Reading(RATE, columns=True))
        self.check_training_rows(table, range(len(table)))

    def write_manifests(self):
        output, packing = self.make_output_directory(), self.choose([], ["--pack"])
        if self.run(manifest, "corpus", *self.choose([], ["raw"], self.listings[-1:]), *packing, "--out", output):
            for path in Path(output).glob("train.*"):
                if path.suffix in (".tsv", ".jsonl"):
                    self.check_manifest(path)

    def write_listing(self):
        module, output = self.choose(transcribe, align), self.make_output_directory()
        # Only a run of ours knows the test clips when the input is outside the corpus.
        source = self.choose("corpus", "corpus/train", *["raw"] * (Path(self.model).parent.name == "runs"))
        if self.run(module, self.model, source, "--format=listing", "--out", output):
            self.listings.append(f"{output}/train.jsonl")
            self.check_manifest(self.listings[-1])

    def write_drafts(self):
        source, form = self.choose("corpus", "corpus/test", "corpus/dev"), self.choose("txt", "eaf", "srt")
        self.run(transcribe, self.model, source, "--format", form, "--out", self.choose(source, "corpus"))

    def train_model(self):
        sources = ["corpus", *self.choose([], ["raw"], self.listings[-1:])]
        try:
            run_dir = train(fine_tuning_config(json.dumps(sources), self.make_path("runs"), self.model)).run_dir
        except W2vError:
            return
        self.model, unused, start = run_dir, set(newest_checkpoint(run_dir).progress.unused), 0
        for table in (list_clips(source, "train", Reading(RATE, columns=True)) for source in sources):
            self.check_training_rows(table, [row for row in range(len(table)) if start + row not in unused])
            start += len(table)
        self.checked_counts["runs"] += 1

    def build_language_model(self):
        output = self.make_output_directory()
        book = write(self.make_path("texts", ".txt"), *(path.with_suffix(".txt").read_text() for path in self.tests))
        if self.run(lm, self.model, "corpus", book, "--out", output):
            assert TEST_LETTER not in Path(output, "lm.arpa").read_text()
            self.checked_counts["language models"] += 1

    def score_model(self):
        output, split = self.make_output_directory(), self.choose("valid", "test")
        data = self.choose(["corpus", "--split", split], ["corpus/test"], self.listings[-1:] or ["corpus/dev"])
        if self.run(evaluate, self.model, "--data", *data, "--out", output):
            references = [row["text"] for row in json_lines(Path(output, "clips.jsonl"))]
            assert references and not any(MODEL_LETTER in reference for reference in references)
            self.checked_counts["scores"] += 1


@pytest.mark.parametrize("seed", range(4))
def test_no_chain_leaks_a_test_clip_or_scores_against_a_hypothesis(seed, lettered_run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PretrainedModel, "_forward", decode_samples)
    chain = Chain(seed, lettered_run, capsys)
    steps = [chain.write_manifests, chain.write_listing, chain.write_drafts, chain.train_model]
    steps += [chain.build_language_model, chain.score_model]
    for index in (*chain.rng.permutation(len(steps)), *chain.rng.integers(len(steps), size=STEP_COUNT - len(steps))):
        chain.copy_test_audio()
        steps[index]()
    assert chain.checked_counts["rows"] and len(chain.checked_counts) > 2, chain.checked_counts
