"""Acoustic fingerprints match copies of a clip, and nothing else."""

import io

import numpy as np
import pytest
import soundfile
import soxr

from tests.helpers import waveform
from w2v_xla.data.held_out.fingerprints import FingerprintBlock, fingerprint_samples
from w2v_xla.data.held_out.hashes import INDEX_HOP, QUERY_HOP
from w2v_xla.data.held_out.index import FingerprintIndex

RATE = 16_000


def fingerprint_all(waveforms, hop):
    return FingerprintBlock.from_clips([fingerprint_samples([np.float32(each)], RATE, hop) for each in waveforms])


def find_matches(indexed, queries):
    return FingerprintIndex(fingerprint_all(indexed, INDEX_HOP)).find_matches(fingerprint_all(queries, QUERY_HOP))


def transcode(samples, sample_rate, **options):
    file = io.BytesIO()
    soundfile.write(file, 0.2 * soxr.resample(samples, RATE, sample_rate), sample_rate, **options)
    file.seek(0)
    return soxr.resample(soundfile.read(file, dtype="float32")[0], sample_rate, RATE)


@pytest.mark.parametrize(
    ("sample_rate", "options"),
    [(44_100, {"format": "MP3"}), (48_000, {"format": "OGG", "subtype": "OPUS"}), (8_000, {"format": "WAV"})],
)
def test_a_clip_is_located_in_a_transcoded_recording(sample_rate, options):
    clips = [waveform(2 * RATE, seed) for seed in range(4)]
    recording = np.concatenate([waveform(RATE + 77, 10), clips[2], waveform(RATE, 11)])
    [match] = find_matches(clips, [waveform(3 * RATE, 12), transcode(recording, sample_rate, **options)])
    assert (match.query_clip, match.indexed_clip) == (1, 2)
    assert (match.start, match.stop) == pytest.approx((1, 3), abs=0.15)


def test_a_cut_of_an_indexed_clip_matches():
    clip = waveform(6 * RATE)
    assert [match[:2] for match in find_matches([clip], [clip[30_011:50_000]])] == [(0, 0)]


def test_the_same_words_spoken_again_do_not_match():
    # The synthetic language has 16 words, so these clips have all of theirs in common.
    clips = [waveform(4 * RATE, seed) for seed in range(30)]
    assert not find_matches(clips[:15], clips[15:])


@pytest.mark.parametrize("name", ["silence", "tone", "hum", "beeps"])
def test_a_steady_or_periodic_sound_matches_only_its_exact_copy(name):
    time = np.arange(4 * RATE) / RATE
    tone = 0.3 * np.sin(2 * np.pi * 1000 * time)
    hum = 0.1 * np.sign(np.sin(2 * np.pi * 50 * time + 0.1))
    steady = {"silence": 0 * time, "tone": tone, "hum": hum, "beeps": tone * (time % 0.5 < 0.25)}[name]
    first, second = (np.concatenate([waveform(RATE, seed), steady, waveform(RATE, seed + 2)]) for seed in (0, 1))
    assert [match[:2] for match in find_matches([first, steady], [second, steady[:-800], steady])] == [(2, 1)]


def test_hashes_do_not_depend_on_the_block_size():
    samples = waveform(6 * RATE)
    whole, pieces = (fingerprint_samples(x, RATE, INDEX_HOP) for x in ([samples], np.array_split(samples, 7)))
    assert whole.digest == pieces.digest and np.count_nonzero(whole.hashes) > 600
    np.testing.assert_array_equal(whole.hashes, pieces.hashes)


def test_hashes_are_those_that_runs_have_stored():
    hashes = fingerprint_samples([waveform(RATE)], RATE, QUERY_HOP).hashes[::8][:4]
    stored = np.array([0xA26E8C93, 0x1D1B7B90, 0x99569686, 0xB066A26A], np.uint32)
    assert np.bitwise_count(hashes ^ stored).sum() <= 2  # Another processor may round a near tie the other way.
