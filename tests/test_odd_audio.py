"""Audio whose header, name or channels mislead."""

import itertools

import numpy as np
import pytest
import soundfile

from tests.helpers import command, relative_error, run_config, write_corpus
from tests.odd_audio import ODD_FILES, by_ffmpeg, by_libsndfile, sound, wav_with_sizes, with_chunk, write_odd_file
from w2v_xla import load_model, train
from w2v_xla.cli import features as features_command
from w2v_xla.cli import manifest as manifest_command
from w2v_xla.data import audio, scan, sources
from w2v_xla.data.decoders import select
from w2v_xla.data.decoders.base import BadAudio
from w2v_xla.data.decoders.source import Source
from w2v_xla.data.manifests.fairseq import read_manifest
from w2v_xla.data.upgrade.release_2 import was_listed_as_one_stream
from w2v_xla.inference import windows
from w2v_xla.training.run_folder import read_metrics


def read(path, start=0, count=10**7):
    with audio.open_recording(str(path), 16_000) as recording:
        return recording.read(start, count)


@pytest.mark.parametrize("name", ODD_FILES)
def test_a_file_has_its_true_length_and_each_crop_is_that_part_of_the_whole(name, tmp_path, capfd):
    path = write_odd_file(tmp_path, name)
    samples, whole = audio.inspect(str(path), 16_000, whole=True).samples, read(path)
    assert samples / 16_000 == pytest.approx(ODD_FILES[name][1], abs=0.11) and abs(len(whole) - samples) <= 1
    assert min(second.std() for second in np.array_split(whole, 8)) > 0.02
    for start in [*np.random.default_rng(0).integers(samples - 4000, size=12).tolist(), samples - 4000]:
        # AAC and Opus fill some bands with noise, which a seek draws anew. A shift of one sample would be over 0.3.
        assert relative_error(read(path, start, 4000), whole[start : start + 4000]) < 0.1, start
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ODD_FILES)
def test_without_pyav_a_file_has_its_true_length_or_is_named_with_the_fix(name, tmp_path, monkeypatch):
    path, (_, seconds, needs_pyav) = write_odd_file(tmp_path, name), ODD_FILES[name]
    monkeypatch.setattr(select, "has_pyav", lambda: False)
    if needs_pyav:
        with pytest.raises(BadAudio, match=r"pip install '\.\[media\]'"):
            audio.inspect(str(path), 16_000)
    else:
        assert audio.inspect(str(path), 16_000).samples / 16_000 == pytest.approx(seconds, abs=0.11)


@pytest.mark.parametrize("name", ["unfinished.wav", "half_finished.wav", "inverted.wav", "memo_misnamed.mp3"])
def test_lossless_files_give_the_samples_that_went_in(name, tmp_path):
    np.testing.assert_allclose(read(write_odd_file(tmp_path, name)), sound(4), atol=1e-4)


def test_m4a_with_non_utf8_tag_is_decoded(tmp_path):
    content = by_ffmpeg(sound(3), "ipod", "aac")
    assert b"Lavf" in content  # The value of the encoder tag.
    (tmp_path / "tagged.m4a").write_bytes(content.replace(b"Lavf", b"\xe9\xff\xfe\xe8"))
    assert len(read(tmp_path / "tagged.m4a")) / 16_000 == pytest.approx(3, abs=0.11)


LOSSLESS = ("FLAC", "WAV", "AIFF", "W64", "RF64", "CAF", "AU", "NIST")
JOINS = [
    *[[(container, 1), (container, 1)] for container in (*LOSSLESS, "OGG")],
    *[[(container, 3), (container, 0.2)] for container in ("FLAC", "WAV", "OGG", "MP3")],
    *[[(first, 1), (second, 2)] for first, second in itertools.permutations(("FLAC", "WAV", "AIFF", "OGG", "MP3"), 2)],
    [("FLAC", 7), ("FLAC", 1), ("WAV", 7), ("FLAC", 7)],
    [("FLAC", 2)] * 17,
]


@pytest.mark.parametrize("files", JOINS, ids=lambda files: "+".join(f"{name}{seconds}" for name, seconds in files[:4]))
def test_joined_files_are_read_whole_or_refused_as_such(files, tmp_path, monkeypatch):
    sounds = [sound(seconds, seed) for seed, (_, seconds) in enumerate(files)]
    # A header's bytes would shift samples of 24 bits out of step.
    kinds = [(container, "PCM_24" if container in LOSSLESS else None) for container, _ in files]
    (path := tmp_path / "joined.wav").write_bytes(b"".join(by_libsndfile(x, *kind) for x, kind in zip(sounds, kinds)))
    expected, whole = np.concatenate(sounds), read(path)
    if all(container in LOSSLESS for container, _ in files):
        np.testing.assert_allclose(whole, expected, atol=1e-5)
        for start in range(0, len(expected), 31_000):
            np.testing.assert_array_equal(read(path, start, 20_000), whole[start : start + 20_000])
    assert 0 <= len(whole) - len(expected) < 3_000  # A lossy encoder pads its ends.
    monkeypatch.setattr(select, "has_pyav", lambda: False)
    with pytest.raises(BadAudio, match=r"joined.*pip install"):
        read(path)


@pytest.mark.parametrize(
    "content",
    [
        lambda: by_libsndfile(sound(20), "OGG"),  # Its copy has the same serial number.
        lambda: by_ffmpeg(sound(20), "ipod", "alac"),
        lambda: b"ID3\3\0\0\0\0\1\0" + bytes(128) + by_libsndfile(sound(20), "FLAC"),
        lambda: with_chunk(by_libsndfile(sound(20), "WAV"), b"LGWV", 6_001) + b"TAG" + bytes(125),
    ],
    ids=["Ogg", "M4A", "tagged FLAC", "edited WAV"],
)
def test_a_file_joined_to_its_own_copy_is_twice_as_long(content, tmp_path):
    (tmp_path / "twice").write_bytes(content() * 2)
    assert audio.inspect(str(tmp_path / "twice"), 16_000).samples == pytest.approx(2 * 320_000, abs=300)


@pytest.mark.parametrize("container", [*LOSSLESS, "OGG", "MP3"])
def test_a_file_that_is_cut_within_its_header_is_refused(container, tmp_path):
    for size in (4, 9, 21):
        (tmp_path / "cut").write_bytes(by_libsndfile(sound(0.1), container)[:size])
        with pytest.raises(BadAudio):
            read(tmp_path / "cut")


def test_joined_files_of_two_rates_are_refused_as_such(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"".join(by_libsndfile(sound(1), "WAV", rate=rate) for rate in (16_000, 8_000)))
    with pytest.raises(BadAudio, match=r"joined end to end, and its rate .* changes"):
        read(tmp_path / "a.wav")


@pytest.mark.parametrize("container", ["FLAC", "WAV", "OGG"])
def test_an_ordinary_file_is_not_searched_for_joins(container, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(by_libsndfile(sound(100), container))
    counts, peek = [], Source.peek
    monkeypatch.setattr(Source, "peek", lambda source, at, count: [counts.append(count), peek(source, at, count)][1])
    assert audio.inspect(str(tmp_path / "a"), 16_000).samples == 1_600_000 and sum(counts) < 350_000


@pytest.mark.parametrize("has_pyav", [True, False])
@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF"])
def test_chunks_after_the_samples_are_not_sound(container, has_pyav, tmp_path, monkeypatch):
    monkeypatch.setattr(select, "has_pyav", lambda: has_pyav)
    content = by_libsndfile(sound(1), container, "PCM_24")
    for name, size in ((b"LGWV", 6_001), (b"LIST", 200_000), (b"PEAK", 10), (b"id3 ", 5_000)):
        content = with_chunk(content, name, size)
        (tmp_path / "edited").write_bytes(content)
        np.testing.assert_allclose(read(tmp_path / "edited"), sound(1), atol=1e-5)


def test_a_chunk_is_not_sound_in_a_wav_that_only_ffmpeg_decodes(tmp_path):
    content = by_ffmpeg(sound(1), "wav", "adpcm_yamaha")
    for name, each in (("plain.wav", content), ("edited.wav", with_chunk(content, b"LGWV", 6_000))):
        (tmp_path / name).write_bytes(each)
    np.testing.assert_array_equal(read(tmp_path / "edited.wav"), read(tmp_path / "plain.wav"))


def test_samples_that_look_like_a_chunk_do_not_close_an_unfinished_wav(tmp_path):
    content = bytearray(wav_with_sizes(sound(4), 16_000))
    content[32_044:32_052] = b"loud\x10\0\0\0"
    (tmp_path / "a.wav").write_bytes(content)
    assert len(read(tmp_path / "a.wav")) == 64_000


def test_the_lengths_that_stored_runs_hold_of_such_files_are_known(tmp_path):
    """The figures are those that the last release listed."""
    edited = with_chunk(by_libsndfile(sound(3), "WAV", "PCM_24"), b"LGWV", 6_000)
    files = {50_002: edited, 96_022: by_libsndfile(sound(3), "WAV") * 2, 48_000: by_libsndfile(sound(3), "AIFF") * 2}
    for listed, content in files.items():
        (path := tmp_path / str(listed)).write_bytes(content)
        assert len(read(path)) != listed and was_listed_as_one_stream(str(path), listed, 16_000)
        assert not was_listed_as_one_stream(str(path), listed + 1, 16_000)


def test_a_list_that_repeats_a_headers_guess_gives_no_empty_crop(tmp_path, monkeypatch):
    path = write_odd_file(write_corpus(tmp_path, 1), "quiet_start.mp3")
    assert soundfile.info(path).frames > 30 * 16_000
    rows = [f"{file.name}\t{soundfile.info(file).frames}" for file in (tmp_path / "00.wav", path)]
    (tmp_path / "train.tsv").write_text("\n".join([".", *rows]))
    monkeypatch.setattr(scan, "SPOT_CHECKS", 1)
    train(run_config(tmp_path, tmp_path / "run", "data.num_buckets=1"))
    assert [line["padding_fraction"] for line in read_metrics(str(tmp_path / "run"))] == [0, 0, 0]


@pytest.mark.parametrize("name", ["from_video.opus", "ordinary.mp3", "call.wav"])
def test_features_over_several_windows_are_those_of_the_same_audio_as_wav(name, trained_run, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_SECONDS", 3)
    monkeypatch.setattr(windows, "CONTEXT_SECONDS", 1)
    path, model = write_odd_file(tmp_path, name), load_model(trained_run)
    soundfile.write(tmp_path / "same.wav", *soundfile.read(path), subtype="FLOAT")
    assert relative_error(model.features_of_file(path), model.features_of_file(tmp_path / "same.wav")) < 1e-4


def test_only_channels_that_cancel_are_not_averaged(trained_run):
    speech, other = sound(1), sound(1, 1)
    for channels in ([speech, other], [speech, 0 * other], [speech, -0.2 * speech]):
        np.testing.assert_array_equal(audio.mix_down(np.stack(channels, 1)), np.mean(channels, 0))
    np.testing.assert_array_equal(audio.mix_down(np.stack([speech, 0.01 * other - 0.9 * speech], 1)), speech)
    model = load_model(trained_run)
    np.testing.assert_array_equal(model.features(np.outer(speech, [1, -1])), model.features(speech))


def test_every_file_of_a_folder_is_used_or_named_with_its_cause(tmp_path, capsys, monkeypatch):
    folder = write_corpus(tmp_path / "audio", 2)
    write_odd_file(folder, "inverted.wav")
    write_odd_file(folder, "ordinary.mp3")
    soundfile.write(folder / "scaled.wav", 1e30 * sound(1), 16_000, subtype="FLOAT")
    soundfile.write(folder / "as_integers.wav", 2**31 * sound(1), 16_000, subtype="FLOAT")
    for name in ("headerless.pcm", "mystery.xyz", "00.npy"):
        (folder / name).write_bytes(sound(1).tobytes())
    (folder / "list.mp4").write_text("ffconcat version 1.0\nfile 00.wav\n")
    (folder / "speaker").symlink_to("/not/mounted")
    monkeypatch.setattr(sources, "_SLOW_TO_SEEK_SECONDS", 8)
    status, printed = command(capsys, manifest_command, folder, "--out", tmp_path, "--valid-fraction", 0)
    assert status == 0 and "5 files" in printed and "5 left out" in printed and "00.npy" not in printed
    causes = {
        "headerless.pcm": "raw samples have no header",
        "mystery.xyz": "if it is audio, rename it",
        "speaker": "a link to something that is not there",
        "scaled.wav": "samples reach 3e+29",
        "list.mp4": "not audio that FFmpeg reads",
        "inverted.wav": "opposite phase",
        "ordinary.mp3": "Convert such files to FLAC",
    }
    for name, cause in causes.items():
        assert [cause in line for line in printed.splitlines() if f"/{name}" in line] == [True], name
    assert len(read_manifest(str(tmp_path / "train.tsv"))) == 5


def test_features_are_never_written_as_nan(trained_run, tmp_path, capsys):
    soundfile.write(tmp_path / "scaled.wav", 1e30 * sound(1), 16_000, subtype="FLOAT")
    status, printed = command(capsys, features_command, trained_run, tmp_path / "scaled.wav", "--out", tmp_path / "out")
    assert status == 1 and "scale it down" in printed and not list(tmp_path.glob("out/*"))


def test_a_file_whose_rate_changes_or_that_is_cut_says_so(tmp_path):
    parts = [by_ffmpeg(sound(2), "adts", "aac", rate) for rate in (16_000, 8_000)]
    cases = {
        "two.aac": (b"".join(parts), "changes part way"),
        "cut.m4a": (ODD_FILES["memo.m4a"][0]()[:9000], "damaged"),
    }
    for name, (content, cause) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(BadAudio, match=cause):
            audio.inspect(str(tmp_path / name), 16_000)


def test_a_file_that_is_known_only_by_its_suffix_still_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(select, "has_pyav", lambda: False)
    (tmp_path / "stream.mp3").write_bytes(b"\1\2\3" * 50 + by_libsndfile(sound(4), "MP3"))
    assert len(read(tmp_path / "stream.mp3")) == 64_000


def test_the_end_of_a_long_mp3_that_overstates_its_length_is_found_without_decoding_it_all(tmp_path, monkeypatch):
    content = ODD_FILES["quiet_start.mp3"][0]()
    (tmp_path / "long.mp3").write_bytes(content * 40)
    true_length, decoded, read_frames = len(soundfile.read(tmp_path / "long.mp3")[0]), [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda f, n, **k: [decoded.append(n), read_frames(f, n, **k)][1])
    assert audio.inspect(str(tmp_path / "long.mp3"), 16_000).samples == true_length and sum(decoded) < true_length / 8


def test_a_file_that_libsndfile_refuses_is_read_under_either_composition_of_its_name(tmp_path):
    write_odd_file(tmp_path, "memo.m4a").rename(tmp_path / "caf\u00e9.m4a")
    assert len(read(tmp_path / "cafe\u0301.m4a")) / 16_000 == pytest.approx(10, abs=0.11)
