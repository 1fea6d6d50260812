"""The table of clips."""

import dataclasses
import logging

import numpy as np
import pytest
import soundfile

from tests.helpers import micro, reader_of, run_config, train_until, waveform
from w2v_xla import W2vError, train
from w2v_xla.data import reopen, sources
from w2v_xla.data.clip_list import read_clip_list, write_clip_list
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.fairseq import write_manifest
from w2v_xla.data.manifests.select import list_clips
from w2v_xla.data.overlap import overlapping
from w2v_xla.data.scan import scan_files
from w2v_xla.data.schedule import MicroBatch, Step
from w2v_xla.data.table import LEFT_OUT, UNKNOWN_LENGTH, WHOLE, Clip, TableBuilder


def table_of(root, *rows):
    builder = TableBuilder("list", str(root))
    for line, row in enumerate(rows, start=1):
        builder.add(*row._replace(line=line))
    return builder.build()


@pytest.fixture
def recording(tmp_path):
    samples = waveform(16_000)
    soundfile.write(tmp_path / "long.wav", samples, 16_000, "FLOAT")
    return samples


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """Makes these rows what data.train lists, as the reader of a format with segments would."""

    def list_as(*rows):
        for module in (sources, reopen):
            monkeypatch.setattr(module, "list_clips", lambda *_: table_of(tmp_path, *rows))

    return list_as


def test_rows_come_back_as_they_went_in():
    rng, rows = np.random.default_rng(0), []
    for line in range(1, 200):
        offset, origin, text, language = (
            choices[rng.integers(3)]
            for choices in ([WHOLE, 0, 2**40], ["list", "a", "b"], [None, "a", "é\t語\n"], [None, "fi", "et"])
        )
        columns = [{}, {"speaker": "\udcff語", "snr": 0.1}, {"votes": 0, "is_read": False}][rng.integers(3)]
        rows.append(
            Clip(f"{line}-ü.wav", int(rng.integers(1, 10**10)), line, offset, text, language, origin, None, columns)
        )
    table = table_of("/corpus", *rows)
    assert [table[clip] for clip in range(len(table))] == rows


def test_a_source_and_its_byte_range():
    table = table_of("/corpus", Clip("a.zip:30:12"), Clip("12:30:05.wav"))
    assert (table.file(0), table.byte_range(0)) == ("/corpus/a.zip", range(30, 42))
    assert (table.file(1), table.byte_range(1)) == ("/corpus/12:30:05.wav", None)


def test_columns_that_no_row_uses_take_no_memory():
    table = table_of("/corpus", Clip("a.wav"), Clip("b.wav"))
    unused = [table.offsets, table.origins.ids, table.languages.ids, table.texts.ends, table.columns.ends]
    assert {column.strides for column in unused} == {(0,)}
    assert table[1] == Clip("b.wav", UNKNOWN_LENGTH, 2, WHOLE, None, None, "list")


def test_nothing_changes_a_table(corpus):
    table = list_clips(str(corpus), "train", Reading(16_000))
    measured = scan_files(table, np.arange(len(table)), 16_000).applied_to(table)
    assert (table.lengths == UNKNOWN_LENGTH).all() and (measured.lengths > 0).all() and measured.names is table.names
    for each in (table, measured, sources.open_corpus(str(corpus), "train", micro().data)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            each.root = "/"
        columns = [field for part in (each, each.names, each.texts, each.languages) for field in vars(part).values()]
        assert not [column for column in columns if isinstance(column, list | set | dict | bytearray)]
        assert not [column for column in columns if isinstance(column, np.ndarray) and column.flags.writeable]


def test_a_row_of_several_subsets_is_named_with_its_own_manifest(tmp_path):
    for subset in ("dev", "small"):
        (tmp_path / f"{subset}.tsv").write_text(f"{tmp_path}\n{subset}.wav\t9\n")
    table = list_clips(str(tmp_path / "dev,small.tsv"), "valid", Reading(16_000))
    assert table.describe(1) == f"{tmp_path}/small.wav ({tmp_path}/small.tsv, line 2)"


def test_a_segment_is_measured_within_its_recording(recording, tmp_path):
    places = [(1000, 3000), (9000, UNKNOWN_LENGTH), (12_000, 9000), (16_000, 2000)]
    table = table_of(tmp_path, *(Clip("long.wav", length, offset=offset) for offset, length in places))
    scan = scan_files(table, np.arange(4), 16_000)
    assert scan.lengths.tolist() == [3000, 7000, 4000, LEFT_OUT] and scan.stale == {2: 9000}
    assert "ends before that" in str(scan.left_out[3]) and "long.wav from sample 16,000 (" in table.describe(3)


def test_a_segment_gives_its_own_samples_and_text_to_the_collater(recording, listed):
    listed(Clip("long.wav", 2000, offset=5000, text="short"), Clip("long.wav", 6000, offset=9000, text="long"))
    reader, texts = reader_of(sources.open_corpus("list", "train", micro().data), micro()), []
    collate = reader.collater.audio
    reader.collater.audio = lambda rows, samples: texts.extend(row.text for row in rows) or collate(rows, samples)
    for seed in range(10):
        batch, problems = reader.read(Step(4000, [MicroBatch([0, 1], [(seed, 0), (seed, 1)])]))
        short, long = batch.waveforms.numpy()
        assert not problems and batch.lengths.tolist() == [2000, 4000]
        assert np.array_equal(short, np.pad(recording[5000:7000], (0, 2000)))
        assert any(np.array_equal(long, recording[start : start + 4000]) for start in range(9000, 11_001))
    assert texts == ["short", "long"] * 10


def test_segments_of_one_recording_are_different_clips(tmp_path):
    first, second = (Clip("long.wav", 100, offset=offset) for offset in (0, 100))
    table = table_of(tmp_path, first, second)
    assert (table.repeated_rows(), table_of(tmp_path, first, first).repeated_rows()) == (0, 1)
    assert overlapping(table, [table_of(tmp_path, second)]).tolist() == [1] and table.find(
        [table.label(1)]
    ).tolist() == [1]
    assert table.fingerprint() != table_of(tmp_path, second, first).fingerprint()
    write_clip_list(str(tmp_path / "clips.npz"), table)
    assert read_clip_list(str(tmp_path / "clips.npz"), table.fingerprint()).offsets.tolist() == [0, 100]
    with pytest.raises(W2vError, match="cannot hold"):
        write_manifest(str(tmp_path / "train.tsv"), table, [0, 1])


def test_a_run_on_segments_resumes_on_the_same_ones_only(recording, listed, tmp_path, caplog):
    rows = [Clip("long.wav", 3000, offset=offset) for offset in range(0, 12_000, 3000)]
    config = run_config("list", tmp_path / "run")
    listed(*rows)
    train_until(2, config)
    listed(*rows[:3], rows[3]._replace(offset=9500))
    with pytest.raises(W2vError, match=r"from sample 9,000 missing; long\.wav from sample 9,500 new"):
        train(config)
    listed(*rows, Clip("gone.wav", 3000, offset=0))
    with caplog.at_level(logging.WARNING):
        assert train(config).finished
    assert "gone.wav from sample 0 (list, line 5): there is no such file" in caplog.text
