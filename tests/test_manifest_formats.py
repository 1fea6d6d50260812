"""Common Voice, Kaldi, NeMo, LibriSpeech and fairseq's labels, as their makers lay them out and people save them."""

import glob
import gzip
import io
import json
import multiprocessing
import os

import pytest

from tests.corpora import RATE, assert_clips, clips_of, json_lines, sound, write
from tests.helpers import command, micro
from w2v_xla import W2vError
from w2v_xla.cli import manifest
from w2v_xla.data.manifests.base import NoClip, Reading
from w2v_xla.data.manifests.commands import plain_call
from w2v_xla.data.manifests.nemo import read_nemo
from w2v_xla.data.sources import open_corpus, open_training, open_validation

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines and no last newline": lambda text: ("\n" + text.replace("\n", " \n\n")).rstrip().encode(),
}
saved_as = pytest.mark.parametrize("saving", SAVED_AS)


def save_again(saving, *paths):
    for path in paths:
        path.write_bytes(SAVED_AS[saving](path.read_text()))


def write_manifests(capsys, out, *arguments):
    status, printed = command(capsys, manifest, *arguments, "--out", out)
    assert status == 0, printed
    return printed


def refusal(capsys, tmp_path, source):
    """Both commands must give it."""
    status, printed = command(capsys, manifest, source, "--out", tmp_path / "out")
    with pytest.raises(W2vError) as error:
        clips_of(source)
    assert status == 2 and str(error.value) in printed and not (tmp_path / "out").exists()
    return printed


SENTENCES = ['"Hyvää päivää", hän sanoi.', '"A quote that is never closed', '"All of it."', "dev", "test"]


def common_voice(folder, locale="fi"):
    header = "client_id\tpath\tsentence_id\tsentence\tsentence_domain\tup_votes\tage\tlocale\tsegment"
    rows = [f"c{n}\t{locale}_{n}.mp3\ts{n}\t{sentence}\t\t2\t\t{locale}\t" for n, sentence in enumerate(SENTENCES)]
    for name, own in {"train": rows[:3], "dev": rows[3:4], "test": rows[4:], "validated": rows, "other": []}.items():
        write(folder / f"{name}.tsv", header, *own)
    sound(folder / "clips/invalidated.mp3")
    return [(sound(folder / f"clips/{locale}_{n}.mp3", seed=n), text, locale) for n, text in enumerate(SENTENCES)]


def assert_near(source, expected, split="train"):
    """An MP3's samples depend on where its decoder began."""
    for found, right in zip(clips_of(source, split), expected, strict=True):
        assert found[0] == pytest.approx(right[0], abs=1e-5) and found[1 : len(right)] == right[1:]


@saved_as
def test_common_voice_keeps_its_splits_and_its_quotes(tmp_path, capsys, saving):
    clips = common_voice(tmp_path / "fi")
    save_again(saving, *(tmp_path / "fi").glob("*.tsv"))
    assert_near(tmp_path / "fi", clips[:3])
    assert_near(tmp_path / "fi/validated.tsv", clips)
    config = micro(f"data.train={tmp_path / 'fi'}")
    assert open_validation(open_training(config), config).tables[0].name(0) == "fi_3.mp3"
    write_manifests(capsys, out := tmp_path / "out", tmp_path / "fi")
    for split, part in {"train": slice(3), "valid": slice(3, 4), "test": slice(4, 5)}.items():
        assert (out / f"{split}.wrd").read_text().splitlines() == SENTENCES[part]
        assert_near(out / f"{split}.tsv", [clip[:2] for clip in clips[part]])


def test_common_voice_of_the_first_release_from_a_spreadsheet_and_of_a_small_language(tmp_path):
    samples = sound(tmp_path / "clips/abc.mp3")
    write(tmp_path / "validated.tsv", "sentence\tpath\tage", '"He said ""no""."\tabc')
    write(tmp_path / "train.tsv", "client_id\tpath\tsentence")
    assert_near(tmp_path, [(samples, 'He said "no".')])


def test_common_voice_with_every_cell_quoted_and_a_language_spelt_two_ways(tmp_path, caplog):
    samples = sound(tmp_path / "clips/a.flac")
    rows = ['"a.flac"\t"Hej, du"\t"sv-SE"', '"a.flac"\t"""Nej"""\t"sv_se"']
    write(tmp_path / "train.tsv", '"path"\t"sentence"\t"locale"', *rows)
    assert_clips(tmp_path, [(samples, "Hej, du", "sv-SE"), (samples, '"Nej"', "sv_se")])
    assert "'sv-SE'" in caplog.text and "spell them alike" in caplog.text


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["id\tpath\tsentence\tup\tdown", "1\ta.mp3\tA line", "break\t2\t0"], "line 3: its path, '2', is no clip's"),
        (["path;sentence", "a.mp3;Hej"], "with tabs between them"),
        (["Exported today", "path\tsentence", "a.mp3\tHej"], "on its first line"),
    ],
)
def test_common_voice_that_was_saved_out_of_shape(tmp_path, capsys, lines, message):
    assert message in refusal(capsys, tmp_path, write(tmp_path / "cv.tsv", *lines))


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    sound(tmp_path / "речь/a.wav")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert manifest.main([str(tmp_path / "речь"), "--out", str(tmp_path / "out")]) == 0
    assert rb"\u0440\u0435\u0447\u044c" in terminal.buffer.getvalue()


def test_a_release_of_several_languages_is_a_corpus_for_each(tmp_path, capsys):
    estonian, finnish = (common_voice(tmp_path / "cv" / locale, locale) for locale in ("et", "fi"))
    assert_near(tmp_path / "cv", estonian[:3] + finnish[:3])
    write_manifests(capsys, out := tmp_path / "out", tmp_path / "cv/et", tmp_path / "cv/fi")
    assert sorted(glob.glob("*", root_dir=out)) == ["test.jsonl", "train.jsonl", "valid.jsonl"]
    assert_near(out, [estonian[3], finnish[3]], "valid")
    assert open_training(micro(f"data.train={out}")).names == [f"{out}:et", f"{out}:fi"]


def test_a_corpus_is_not_written_over_by_its_own_manifests(tmp_path, capsys):
    common_voice(tmp_path)
    before = (tmp_path / "train.tsv").read_bytes()
    status, printed = command(capsys, manifest, tmp_path, "--out", tmp_path, "--force")
    assert status == 2 and "is a source" in printed and (tmp_path / "train.tsv").read_bytes() == before


@pytest.fixture
def kaldi(tmp_path):
    """Its paths start from the recipe's folder, and its call has a speaker on each channel."""
    talk, call = sound(tmp_path / "audio/a talk.flac", 3), sound(tmp_path / "audio/call.sph", 2, 1, 2, format="NIST")
    folder = tmp_path / "data/train"
    write(
        folder / "wav.scp",
        "talk  audio/a talk.flac",
        f"call-A /opt/kaldi/tools/sph2pipe -f wav -p -c 1 {tmp_path}/audio/call.sph |",
        "call-B\tsox audio/call.sph -t wav -r 16000 - remix 2|",
    )
    write(folder / "segments", "u1 talk 0.5 1.25", "u2\ttalk\t2.00\t-1", "u3 call-A 0 1", "u4   call-B 0.0 1.0")
    write(folder / "text", "u2 toinen  lause", "u1 ensimmäinen", "u3", "u4 neljäs")
    write(folder / "utt2lang", "u1 fi", "u2 fi", "u3 et", "u4 et")
    return folder, [
        (talk[8_000:20_000], "ensimmäinen", "fi"),
        (talk[32_000:], "toinen  lause", "fi"),
        (call[:RATE, 0], None, "et"),
        (call[:RATE, 1], "neljäs", "et"),
    ]


@saved_as
def test_kaldi_with_segments_channels_and_languages(kaldi, tmp_path, capsys, saving):
    folder, clips = kaldi
    save_again(saving, *folder.iterdir())
    assert_clips(folder, clips)
    write_manifests(capsys, tmp_path / "out", folder / "wav.scp", "--valid-fraction", 0)
    assert_clips(tmp_path / "out", clips)
    assert json_lines(tmp_path / "out/train.jsonl")[3] == {
        "audio_filepath": f"{tmp_path}/audio/call.sph",
        "offset": 0,
        "duration": 1,
        "text": "neljäs",
        "lang": "et",
        "channel_selector": 1,
    }


def test_kaldis_splits_as_one_folder_or_as_several(tmp_path, capsys):
    clips = {}
    for seed, name in enumerate(["train", "train_sp", "dev93", "eval92"]):
        clips[name] = [(sound(tmp_path / f"audio/{name}.wav", seed=seed), name)]
        write(tmp_path / f"data/{name}/wav.scp", f"u {tmp_path}/audio/{name}.wav")
        write(tmp_path / f"data/{name}/text", f"u {name}")
    assert "train_sp/wav.scp will not be used" in write_manifests(capsys, tmp_path / "one", tmp_path / "data")
    write_manifests(capsys, tmp_path / "several", *(tmp_path / "data" / name for name in ("dev93", "train", "eval92")))
    for out in (tmp_path / "one", tmp_path / "several"):
        assert (out / "train.tsv").read_text() == f"{tmp_path}/audio\ntrain.wav\t16000\n"
        for split, name in {"train": "train", "valid": "dev93", "test": "eval92"}.items():
            assert_clips(out / f"{split}.tsv", clips[name])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("flac -c -d -s /a/b.flac", ("/a/b.flac", None)),
        ("flac -cds 'two words.flac' ", ("two words.flac", None)),
        ("$KALDI_ROOT/tools/sph2pipe -f wav -p -c 2 b.sph", ("b.sph", 1)),
        ("sph2pipe -f wav a#1.sph", ("a#1.sph", None)),
        ("/usr/bin/sox -R -t mp3 b.mp3 -r 16k -b 16 -c 1 -t wav -", ("b.mp3", None)),
        ("sox b.wav --rate=8000 -twav - remix 1 rate -v 16000", ("b.wav", 0)),
    ],
)
def test_a_plain_call_is_read_as_its_file(call, expected):
    assert plain_call(call) == expected


@pytest.mark.parametrize(
    "call",
    [
        *("sox a.wav -t wav - speed 0.9", "sox a.wav -t wav - trim 1 2", "sox -m a.wav b.wav -t wav -"),
        *("sox a.wav b.wav -t wav -", "sox -r 8000 a.wav -t wav -", "sox -v 0 a.wav -t wav -", "sox a.wav b.wav"),
        *("sox a.wav -t wav - remix 1,2", "sox '|touch x' -t wav -", "sox -n -t wav -", "sox *.wav -t wav -"),
        *("flac -cd a.flac | sox - -t wav - vol 2", "flac -cd a.flac; touch x", "flac -cd $(touch x)", "flac -cd `x`"),
        *("flac -cd --skip=100 a.flac", "flac -cd 'a.flac", "sph2pipe -t 1:2 a.sph", "sph2pipe -c 3 a.sph"),
        *("ffmpeg -i a.m4a -f wav -", "cat a.wav", "$(x)/flac -cd a.flac", ""),
    ],
)
def test_no_other_call_is(call):
    with pytest.raises(NoClip, match="no command is run"):
        plain_call(call)


def test_other_commands_are_left_out_by_name_and_never_run(tmp_path, capsys, caplog):
    samples, mark = sound(tmp_path / "a.flac"), tmp_path / "ran"
    commands = [f"bad{n} touch {mark}; cat a.flac |" for n in range(11)]
    write(tmp_path / "kaldi/wav.scp", "good flac -cds a.flac |", commands[0], "ark feats.ark:12", "again a.flac")
    assert_clips(tmp_path / "kaldi", [(samples, None)] * 2)
    for printed in (caplog.text, write_manifests(capsys, tmp_path / "out", tmp_path / "kaldi")):
        assert "Left out bad0 (" in printed and "wav.scp, line 2): it is the command `touch" in printed
        assert "line 3): feats.ark:12 is in a Kaldi archive" in printed
    write(tmp_path / "kaldi/wav.scp", "good flac -cds a.flac |", *commands)
    with pytest.raises(W2vError, match="11 of its 12 files cannot be read"):
        clips_of(tmp_path / "kaldi")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("segments", "u5 talk 1", "segments, line 5: expected an utterance"),
        ("segments", "u5 talk 1,5 2", "segments, line 5: the start must be a number of seconds"),
        ("segments", "u5 talk 1 nan", "segments, line 5: the end must be a number of seconds"),
        ("segments", "u5 talk 2 1", "segments, line 5: it ends at 1 s, before its start"),
        ("segments", "u5 lost 1 2", "segments, line 5: wav.scp has no recording lost"),
        ("wav.scp", "talk other.wav", "wav.scp, line 4: talk is on line 1 already"),
        ("text", "u1 other words", "text, line 5: u1 is on line 2 already"),
    ],
)
def test_a_bad_line_of_kaldis_is_named(kaldi, tmp_path, capsys, name, line, message):
    write(kaldi[0] / name, *(kaldi[0] / name).read_text().splitlines(), line)
    assert message in refusal(capsys, tmp_path, kaldi[0])


def test_a_transcript_in_another_encoding_is_named(kaldi, tmp_path, capsys):
    (kaldi[0] / "text").write_bytes((kaldi[0] / "text").read_text().encode("cp1252"))
    assert "text, line 2: the transcript is not UTF-8" in refusal(capsys, tmp_path, kaldi[0])


def test_a_lost_recording_is_named_once_for_all_its_segments(kaldi, tmp_path, caplog):
    (tmp_path / "audio/a talk.flac").unlink()
    open_corpus(str(kaldi[0]), "train", micro().data)
    assert caplog.text.count("a talk.flac") == 1 and "segments, line 1) and 1 more of its rows" in caplog.text


@pytest.fixture
def nemo(tmp_path):
    long, short = sound(tmp_path / "corpus/wavs/long.wav", 3), sound(tmp_path / "elsewhere/é.wav", seed=1)
    rows = [
        {"audio_filepath": "wavs/long.wav", "duration": 1, "text": "first", "lang": "en", "speaker": 4},
        {"audio_filepath": "wavs\\long.wav", "offset": "1.5", "duration": "0.5", "text": "", "lang": "en"},
        {"audio_filepath": f"{tmp_path}/elsewhere/é.wav", "offset": None, "text": "语\u2028言", "lang": "zh"},
    ]
    clips = [(long[:RATE], "first", "en"), (long[24_000:32_000], None, "en"), (short, "语\u2028言", "zh")]
    return tmp_path / "corpus", rows, clips


@saved_as
def test_nemo(nemo, saving):
    folder, rows, clips = nemo
    save_again(saving, write(folder / "manifest.json", *(json.dumps(row, ensure_ascii=False) for row in rows)))
    assert_clips(folder / "manifest.json", clips)
    assert_clips(folder, clips)


def test_nemo_gzipped_as_a_list_and_in_splits(nemo, tmp_path, capsys):
    folder, rows, clips = nemo
    (folder / "train_manifest.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows[:2])).encode()))
    (folder / "dev_manifest.json").write_text(json.dumps(rows[2:], indent=2))
    (folder / "config.json").write_text('{"lr": 1}')
    assert_clips(folder, clips[:2])
    write_manifests(capsys, tmp_path / "out", folder)
    assert_clips(tmp_path / "out", clips[2:], "valid")


@pytest.mark.parametrize("cores", [1, 3])
def test_a_manifest_read_in_parts_gives_the_same_table_and_the_first_bad_line(tmp_path, monkeypatch, cores):
    def row(n):
        optional = {"text": f"ord {n} å"} if n > 40 and n % 3 else {"lang": f"l{n % 5}"} if n > 70 else {}
        return {"audio_filepath": f"{n % 7}.wav", "offset": n / 4, "duration": 1e-9 if n == 50 else 1 + n, **optional}

    lines = [*map(row, range(100)), *[" " * 99] * 9, row(100)]
    path, reading = str(write(tmp_path / "long.jsonl", *lines)), Reading(RATE)
    whole = read_nemo(path, reading)
    monkeypatch.setattr("w2v_xla.data.manifests.json_rows._PART_CHARACTERS", 200)
    monkeypatch.setattr("w2v_xla.data.manifests.nemo.own_cores", lambda: cores)
    parts = read_nemo(path, reading)
    assert [parts[clip] for clip in range(len(parts))] == [whole[clip] for clip in range(100)]
    assert parts[99] == ("2.wav", 101 * RATE, 110, 25 * RATE, "ord 100 å", None, path, None, {}, "person")
    assert parts[98] == ("1.wav", 100 * RATE, 100, 99 * RATE // 4, None, "l4", path, None, {}, "person")
    assert parts.fingerprint() == whole.fingerprint() and (parts.path_hashes == whole.path_hashes).all()
    assert parts.skipped == (f"Left out 1.wav ({path}, line 51): it has no length.",)
    write(tmp_path / "long.jsonl", *lines[:80], "[1]", *lines[:5], "{", *lines)
    with pytest.raises(W2vError, match="line 81: expected one JSON object"):
        read_nemo(path, reading)
    assert not multiprocessing.active_children()


def test_whole_files_of_one_language_are_written_in_fairseqs_form(tmp_path, capsys):
    sound(tmp_path / "a.wav", 1.004)
    manifest = write(tmp_path / "all.json", {"audio_filepath": "a.wav", "duration": 1.0, "text": "a\nb", "lang": "en"})
    write_manifests(capsys, out := tmp_path / "out", manifest)
    assert [(out / name).read_text() for name in sorted(glob.glob("*", root_dir=out))] == [
        f"{tmp_path}\na.wav\t16064\n",
        "a b\n",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"audio_filepath": "wavs/long.wav", "dura', "it is not a whole JSON object"),
        ("{'audio_filepath': 'wavs/long.wav'}", "it is not a whole JSON object"),
        ('{"audio_filepath": "a.wav"}{"audio_filepath": "b.wav"}', "expected one JSON object"),
        ("[1]", "expected one JSON object"),
        ({"path": "wavs/long.wav"}, "audio_filepath must be the path of one file"),
        ({"audio_filepath": "a.wav", "duration": -2}, "duration must be a number of seconds"),
        ({"audio_filepath": "a.wav", "offset": "1:30"}, "offset must be a number of seconds"),
        ({"audio_filepath": "a.wav", "duration": float("inf")}, "duration must be a number of seconds"),
        ({"audio_filepath": "a.wav", "text": ["a"]}, "the transcript must be text"),
    ],
)
def test_a_bad_line_of_json_is_named(nemo, tmp_path, capsys, line, message):
    folder, rows, _ = nemo
    write(folder / "train.jsonl", rows[0], "", line)
    assert f"train.jsonl, line 3: {message}" in refusal(capsys, tmp_path, folder)


def test_faults_of_whole_files_are_named(nemo, tmp_path, capsys):
    folder, rows, _ = nemo
    (folder / "cut.json.gz").write_bytes(gzip.compress(write(folder / "train.jsonl", *rows).read_bytes())[:-20])
    assert "cut.json.gz is not a whole gzip file" in refusal(capsys, tmp_path, folder / "cut.json.gz")
    (folder / "list.json").write_text(json.dumps([rows[2], {"duration": 1}], indent=1))
    assert "list.json, line 8: audio_filepath must be" in refusal(capsys, tmp_path, folder / "list.json")
    write(folder / "train.tsv", ".", "wavs/long.wav\t48000")
    assert "both train.tsv and train.jsonl" in refusal(capsys, tmp_path, folder)
    write(folder / "cv.tsv", "client_id\tpath\tsentence", "c\ta.mp3\tA sentence", "that goes on")
    assert "cv.tsv, line 3: expected the header's 3 cells" in refusal(capsys, tmp_path, folder / "cv.tsv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("speechbrain.csv", "ID,duration,wav,wrd\nu1,1.0,a.wav,some words\n"),
        ("speechbrain.json", '{\n  "u1": {\n    "wav": "a.wav"\n  }\n}\n'),
        ("metadata.csv", "a|Some words.|some words\nb|More.|more\n"),
        ("metadata.jsonl", '{"wav": "a.wav", "transcription": "words"}\n'),
        ("speech_to_text.tsv", "id\taudio\tn_frames\ttgt_text\nu1\ta.wav\t16000\twords\n"),
        ("times.tsv", "a.wav\t0.0\t0.5\na.wav\t0.5\t1.0\n"),
        ("texts.tsv", "file\ttranscript\na.wav\tsome words\n"),
        ("table.xlsx", "PK\3\4\0\0"),
    ],
)
def test_a_manifest_that_we_do_not_know_is_named_as_such(tmp_path, capsys, name, content):
    sound(tmp_path / "a.wav")
    (tmp_path / name).write_text(content)
    printed = refusal(capsys, tmp_path, tmp_path / name)
    assert name in printed and "manifest that we know" in printed
    assert name in write_manifests(capsys, tmp_path / "out", tmp_path)


@saved_as
def test_librispeech_keeps_its_subsets(tmp_path, capsys, caplog, saving):
    clips = {}
    for seed, subset in enumerate(["dev-clean", "test-other", "train-clean-100", "train-other-500"]):
        chapter = tmp_path / f"LibriSpeech/{subset}/{seed}/7"
        clips[subset] = (sound(chapter / f"{seed}-7-0000.flac", seed=seed), f"IT'S {subset.upper()}")
        lines = [f"{seed}-7-0000 IT'S {subset.upper()}", *["3-7-0001 LOST"] * (seed == 3)]
        save_again(saving, write(chapter / f"{seed}-7.trans.txt", *lines))
    write(tmp_path / "LibriSpeech/SPEAKERS.TXT", "; a list")
    assert_clips(tmp_path / "LibriSpeech", [clips["train-clean-100"], clips["train-other-500"]])
    assert "No audio file has the name of these transcripts: 3-7-0001 (" in caplog.text
    assert_clips(tmp_path / "LibriSpeech/test-other", [clips["test-other"]])
    write_manifests(capsys, tmp_path / "out", tmp_path / "LibriSpeech")
    assert_clips(tmp_path / "out", [clips["dev-clean"]], "valid")
    assert_clips(tmp_path / "out/test.tsv", [clips["test-other"]])


def test_real_librispeech_has_a_transcript_for_each_clip(speech, tmp_path, capsys):
    if not (speech / "transcribed").is_dir():
        pytest.skip("needs transcribed/ in W2V_SPEECH_DIR")
    write_manifests(capsys, tmp_path, next((speech / "transcribed").iterdir()), "--valid-fraction", 0)
    lines = (line for path in speech.rglob("*.trans.txt") for line in path.read_text().splitlines())
    words = dict(line.split(" ", 1) for line in lines)
    stems = [os.path.basename(row).partition(".")[0] for row in (tmp_path / "train.tsv").read_text().splitlines()[1:]]
    assert (tmp_path / "train.wrd").read_text().splitlines() == [words[stem] for stem in stems] != []


@pytest.mark.parametrize(("suffix", "lines"), [("wrd", ["A B'C", "", "D"]), ("ltr", ["A | B ' C |", "", "D |"])])
def test_fairseqs_labels_stay_with_their_rows(tmp_path, capsys, suffix, lines):
    clips = [(sound(tmp_path / f"audio/{n}.wav", seed=n), text) for n, text in enumerate(["A B'C", None, "D"])]
    manifest = write(tmp_path / "lists/train.tsv", "../audio", *(f"{n}.wav\t16000" for n in range(3)))
    labels = write(manifest.with_suffix(f".{suffix}"), *lines, "")
    assert_clips(manifest.parent, clips)
    (tmp_path / "audio/0.wav").write_bytes(b"")
    write_manifests(capsys, tmp_path / "new", manifest.parent, "--valid-fraction", 0)
    write_manifests(capsys, tmp_path / "checked", "--check", manifest)
    for out in ("new", "checked"):
        assert_clips(tmp_path / out, clips[1:])
    write(labels, *lines[:2])
    assert f"train.{suffix} has 2 lines, and" in refusal(capsys, tmp_path, manifest)
    assert len(open_training(micro(f"data.train={manifest}"))) == 3  # Pretraining does not need them.


def test_labels_of_an_earlier_manifest_are_set_aside(tmp_path, capsys):
    sound(tmp_path / "audio/b.wav")
    write_manifests(capsys, out := tmp_path / "out", tmp_path / "audio")
    write(out / "train.ltr", "B |")
    write_manifests(capsys, out, tmp_path / "audio", "--force")
    assert (out / "train.ltr").exists()
    sound(tmp_path / "audio/a.wav")
    assert "train.ltr.old" in write_manifests(capsys, out, tmp_path / "audio", "--force", "--valid-fraction", 0)
    assert (out / "train.ltr.old").read_text() == "B |\n" and not (out / "train.ltr").exists()


def test_manifests_in_the_audios_own_folder_can_be_written_again(tmp_path, capsys):
    for name in ("a", "b"):
        sound(tmp_path / f"{name}.wav")
        write_manifests(capsys, tmp_path, tmp_path, "--force", "--valid-fraction", 0)
    assert len(clips_of(tmp_path)) == 2
