"""ELAN, TextGrid and subtitle files, as other people's libraries write them, become segments with their speakers."""

import pympi
import pysubs2
import pytest
import webvtt
from praatio import textgrid

from tests.corpora import RATE, assert_clips, json_lines, sound, write
from tests.helpers import command
from tests.test_manifest_formats import SAVED_AS, refusal, save_again, write_manifests
from w2v_xla.cli import manifest
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.manifests.select import all_clips, list_clips
from w2v_xla.data.upgrade import list_as_release_2, use_release_3_rules

SAID = [(0.25, 1.0, 'ŋà "ɓé" R&D'), (1.5, 2.75, "1 < 2 --> ! [3]")]
OTHER = [(0.75, 1.25, "hm"), (3.0, 3.5, "yes")]
TRANSLATED = [(start, end, "in English") for start, end, _ in SAID]


def eaf(path, tiers, links=(), participants=None, change=lambda document: None):
    document = pympi.Eaf()
    for name, annotations in tiers.items():
        document.add_tier(name, part=(participants or {}).get(name))
        for start, end, text in annotations:
            document.add_annotation(name, round(start * 1000), round(end * 1000), text)
    for url, relative, origin in links:
        document.add_linked_file(url, relative, "audio/x-wav", origin)
    change(document)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    document.to_file(str(path))
    return path


def grid(path, tiers, form="long_textgrid"):
    document = textgrid.Textgrid(0, 4)
    for name, annotations in tiers.items():
        document.addTier(textgrid.IntervalTier(name, annotations, 0, 4))
    document.addTier(textgrid.PointTier("tones", [(0.5, "H*")], 0, 4))
    document.save(str(path), form, includeBlankSpaces=True)
    return path


def srt(path, annotations=SAID):
    document = pysubs2.SSAFile()
    document += [pysubs2.SSAEvent(round(s * 1000), round(e * 1000), text=text) for s, e, text in annotations]
    document.save(str(path), format_="srt")
    return path


def vtt(path):
    texts = (text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") for *_, text in SAID)
    captions = [webvtt.Caption(f"00:00:{s:06.3f}", f"00:00:{e:06.3f}", text) for (s, e, _), text in zip(SAID, texts)]
    with path.open("w", encoding="utf-8") as file:
        webvtt.WebVTT(captions=captions).write(file)
    return path


def segments(source, *tiers):
    """The start, the end and the text of each clip, and its speaker if it has one."""
    table = list_clips(str(source), "train", Reading(RATE, columns=True, tiers=tiers, annotations=True))
    rows = [table[clip] for clip in range(len(table))]
    speakers = ([row.columns["speaker"]] if "speaker" in row.columns else [] for row in rows)
    return [(r.offset / RATE, (r.offset + r.length) / RATE, r.text, *each) for r, each in zip(rows, speakers)]


def by(speaker, annotations):
    return [(*each, speaker) for each in annotations]


def failure(capsys, tmp_path, *arguments):
    status, printed = command(capsys, manifest, *arguments, "--out", tmp_path / "refused")
    assert status == 2 and not (tmp_path / "refused").exists(), printed
    return printed


@pytest.fixture
def folder(tmp_path):
    sound(tmp_path / "corpus/talk.wav", 4)
    return tmp_path / "corpus"


WRITERS = {
    "ELAN": lambda folder: eaf(folder / "talk.eaf", {"tx": [*SAID, (3, 4, " ")]}),
    "long": lambda folder: grid(folder / "talk.TextGrid", {"Mary": SAID, "John": []}),
    "short": lambda folder: grid(folder / "TALK.TEXTGRID", {"Mary": SAID}, "short_textgrid"),
    "SRT": lambda folder: srt(folder / "talk.yo-NG.srt"),
    "VTT": lambda folder: vtt(folder / "talk.wav.vtt"),
}


@pytest.mark.parametrize("saving", SAVED_AS)
@pytest.mark.parametrize("writer", WRITERS)
def test_each_annotation_is_a_clip(writer, saving, folder):
    samples = sound(folder / "talk.wav", 4)
    save_again(saving, path := WRITERS[writer](folder))
    for source in (folder, path, folder / "talk.wav"):
        assert_clips(source, [(samples[round(start * RATE) : round(end * RATE)], text) for start, end, text in SAID])


def test_a_choice_of_tier_is_the_users(folder, tmp_path, capsys):
    tiers = {"tx@A": SAID, "ft@A": TRANSLATED, "tx@B": OTHER}
    eaf(folder / "talk.eaf", tiers, participants={"tx@A": "Anna"})
    printed = refusal(capsys, tmp_path, folder)
    assert "tx (tx@A, tx@B): 4 annotations" in printed and '"in English"' in printed and "--tier" in printed
    assert "begin before an earlier one ends" in write_manifests(capsys, tmp_path / "out", folder, "--tier", "tx")
    rows = json_lines(tmp_path / "out/train.jsonl")
    found = [(row["offset"], row["offset"] + row["duration"], row["text"], row["speaker"]) for row in rows]
    assert found == sorted(by("Anna", SAID) + by("B", OTHER)) == segments(folder, "t*")
    assert segments(folder, "tx@B") == by("B", OTHER)
    assert "in English" in failure(capsys, tmp_path, folder, "--tier", "text")
    assert "--tier tx@C: no" in failure(capsys, tmp_path, folder, "--tier", "tx@A", "--tier", "tx@C")
    assert "have the same times" in failure(capsys, tmp_path, folder, "--tier", "*")
    assert "--tier tx: no" in failure(capsys, tmp_path, folder, "--tier", "tx", "--text-suffix", "")


@pytest.mark.parametrize(
    "files",
    [
        [{"Phrase Free Translation": TRANSLATED, "Transcription": []}],
        [{"tx@sw": SAID, "tx@en": TRANSLATED}],
        [{"Anna@tx": SAID, "Anna@ft": OTHER}],
        [{"tx": SAID}, {"Deutsch": TRANSLATED}],
        [{"utterances": SAID, "words": OTHER[1:]}],
    ],
)
def test_what_may_be_a_translation_is_never_taken_unasked(files, folder, tmp_path, capsys):
    for name, tiers in zip(("talk", "other"), files):
        sound(folder / f"{name}.wav", 4)
        grid(folder / f"{name}.TextGrid", tiers)
    assert "--tier NAME" in refusal(capsys, tmp_path, folder)


@pytest.mark.parametrize("language", ["en", "pt-BR", "zh-Hans"])
def test_lone_subtitles_in_a_large_language_are_read_only_when_named(language, folder, tmp_path, capsys):
    srt(folder / f"talk.{language}.srt")
    assert f"{language}: 2 annotations" in refusal(capsys, tmp_path, folder)
    assert segments(folder, language) == SAID


def test_a_tier_for_each_speaker(folder):
    grid(folder / "talk.TextGrid", {"Anna": SAID, "Ben": OTHER, "notes": [(0, 4, "windy")]})
    assert segments(folder, "Anna", "Ben") == sorted(by("Anna", SAID) + by("Ben", OTHER))


def test_the_words_of_a_draft_are_no_choice_and_its_formats_are_read_once(folder):
    words = [(0.25, 0.5, "ŋà"), (1.5, 2.0, "1")]
    grid(folder / "talk.TextGrid", {"utterances@GE": SAID, "words@GE": words})
    srt(folder / "talk.srt")
    assert segments(folder) == by("GE", SAID) and segments(folder, "words") == by("GE", words)


def test_a_drafts_second_tier_of_one_speaker_is_no_choice(folder, tmp_path, capsys):
    for kind in ("utterances", "tx"):
        tiers = {f"{kind}@A": SAID, f"{kind}@A 2": OTHER}
        eaf(folder / f"talk.{kind}.eaf", tiers, [("talk.wav", None, None)], dict.fromkeys(tiers, "A"))
    assert segments(folder / "talk.utterances.eaf") == by("A", sorted(SAID + OTHER))
    assert "--tier NAME" in refusal(capsys, tmp_path, folder / "talk.tx.eaf")


def test_files_that_differ_on_one_recording_are_chosen_by_suffix(folder, tmp_path, capsys):
    eaf(folder / "talk.eaf", {"tx": SAID})
    srt(folder / "talk.srt", TRANSLATED)
    assert "--text-suffix" in refusal(capsys, tmp_path, folder)
    write_manifests(capsys, tmp_path / "out", folder, "--text-suffix", "srt")
    assert {row["text"] for row in json_lines(tmp_path / "out/train.jsonl")} == {"in English"}


def test_reference_annotations_take_their_parents_times(folder, tmp_path, capsys):
    def add_children(document):
        document.add_linguistic_type("part", "Symbolic_Subdivision", timealignable=False)
        for name, parent in (("gloss", "word"), ("word", "ref")):  # The child is written before its parent.
            document.add_tier(name, "part", parent)
        parent = next(iter(document.tiers["ref"][0]))
        document.tiers["word"][1].update(w2=(parent, "two", "w1", None), w1=(parent, "one", None, None))
        document.tiers["gloss"][1].update(g2=("w2", "2", None, None), g1=("w1", "1", None, None))

    eaf(folder / "talk.eaf", {"ref": [(1, 2, "")]}, participants={"ref": "Anna"}, change=add_children)
    assert segments(folder, "word") == [(1, 2, "one two", "Anna")]
    assert segments(folder, "gloss") == [(1, 2, "1 2", "Anna")]


def test_no_time_is_guessed_for_an_unaligned_slot(folder, tmp_path, capsys):
    def unalign(document):
        document.timeslots.update(ts91=3000, ts92=None, ts93=3500, ts94=None, ts95=None)
        slots = {"y": ("ts92", "ts93", "two"), "x": ("ts91", "ts92", "one"), "z": ("ts94", "ts95", "lost")}
        document.tiers["tx"][0].update({name: (*each, None) for name, each in slots.items()})

    path = eaf(folder / "talk.eaf", {"tx": SAID}, change=unalign)
    assert segments(path) == [*SAID, (3, 3.5, "one two")]
    line = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if 'ANNOTATION_ID="z"' in text)
    assert f"talk.eaf, line {line}): it is not aligned" in write_manifests(capsys, tmp_path / "out", path)


def test_a_link_gives_the_recording_and_its_offset(folder, tmp_path, capsys):
    link = ("file:///C:/Users/anna/talk.wav", "../corpus/talk.wav", 500)
    later = [(start + 0.5, end + 0.5, text) for start, end, text in SAID]
    path = eaf(tmp_path / "elan/session 1.eaf", {"tx": SAID}, [link])
    assert segments(path) == segments(path.parent) == segments(tmp_path) == later
    sound(tmp_path / "elan/session 1.wav", 4)
    assert "is linked to" in refusal(capsys, tmp_path, path)
    sound(folder / "talk.mp3", 4)
    eaf(folder / "talk.eaf", {"tx": SAID}, [("file:///old/talk.mp4", None, 100), link])
    assert segments(folder) == later


def test_a_link_cannot_bring_held_out_annotations_into_training(folder, tmp_path, capsys):
    eaf(folder / "heldout/a.eaf", {"tx": SAID}, [("talk.wav", "../talk.wav", None)])
    assert "is named as held out" in refusal(capsys, tmp_path, folder)


def test_subtitles_lose_their_markup_and_keep_their_voices(folder):
    write(
        folder / "talk.vtt",
        *("WEBVTT - a title", "Kind: captions", "", "STYLE", "::cue { color: red }", "", "NOTE a remark", ""),
        *("first", "00:00.250 --> 00:01.000 align:start", "<v.loud Anna &amp; co>a<00:00.500><c.x> b</c>", "c</v>", ""),
        *("00:01.000 --> 00:01.500", "", "NOTE that was empty", ""),
        *("00:01.500 --> 00:02.000", "<v A>&lt;i&gt; <laugh></v> <v B>this&nothing &#331;", ""),
        *("00:02.000 --> 00:03.000", "<ruby>日<rt>に</rt></ruby>", "本", "", "00:03.000 --> 00:04.000", r"{\a}"),
    )
    expected = [
        (0.25, 1, "a b c", "Anna & co"),
        (1.5, 2, "<i> <laugh> this&nothing ŋ"),
        (2, 3, "日本"),
        (3, 4, r"{\a}"),
    ]
    assert segments(folder / "talk.vtt") == expected
    cues = ("1", "00:00:00,250 --> 00:00:01,000", r'{\an8}<font color="red"><I>a</I></font>', "7", "2")
    assert segments(write(folder / "talk.srt", *cues, "0:00:01.000-->0:00:02.000", "b")) == [
        (0.25, 1, "a 7"),
        (1, 2, "b"),
    ]


def test_rolling_captions_give_each_line_once(folder):
    cues = ("00:00.000 --> 00:00.990", " ", "a<00:00.500><c> b</c>", "", "00:00.990 --> 00:01.000", "a b", " ", "")
    write(folder / "talk.vtt", "WEBVTT", "", *cues, "00:01.000 --> 00:02.000", "a b", "c")
    assert segments(folder) == [(0, 0.99, "a b"), (1, 2, "c")]


@pytest.mark.parametrize(
    ("writer", "old", "new", "message"),
    [
        ("SRT", b"00:00:01,500 -->", b"00:00:01,500 ->", "line 6: times must be written like"),
        ("SRT", b"00:00:01,500 --> 00:00:02,750\n", b"", "line 5: '2' is in no cue"),
        ("SRT", b"00:00:02,750", b"00:00:00,750", "line 6: an annotation cannot last from 1.5 to 0.75 s"),
        ("SRT", "à".encode(), b"\xe0", "line 3: this is not UTF-8"),
        ("long", b"intervals: size = 5", b"intervals: size = 4", "Check the counts"),
        ("long", b'""', b'"', "Check the counts"),
        ("short", b'"H*"', b"", "the file ends too early"),
        ("short", b"File type", b"ooBinaryFile\x08TextGrid\0", "is a binary TextGrid"),
        ("ELAN", b"&amp;", b"&", "this is not whole XML"),
        ("ELAN", b'"250"', b'"0:00.25"', "TIME_VALUE must be a whole number"),
        (
            "ELAN",
            b"<ANNOTATION_DOCUMENT",
            b'<!DOCTYPE a [<!ENTITY e SYSTEM "talk.wav">]><ANNOTATION_DOCUMENT',
            "DOCTYPE",
        ),
    ],
)
def test_a_damaged_file_is_named(writer, old, new, message, folder, tmp_path, capsys):
    path = WRITERS[writer](folder)
    path.write_bytes(path.read_bytes().replace(old, new))
    printed = refusal(capsys, tmp_path, folder)
    assert message in printed and path.name in printed


def test_a_missing_recording_is_named_and_counted(folder, tmp_path, capsys):
    lost = srt(folder / "lost.srt", SAID + OTHER)
    assert "lost.wav" in refusal(capsys, tmp_path, lost)
    assert "No recording was found for" in write_manifests(capsys, tmp_path / "audio", folder)
    srt(folder / "talk.srt")
    status, printed = command(capsys, manifest, folder, "--out", tmp_path / "out")
    assert status == 1 and "lost.srt, line 2) and 3 more" in printed and "4 of the 6 train clips" in printed


def test_all_the_audio_is_there_for_what_needs_no_text(folder, tmp_path, capsys):
    eaf(folder / "talk.eaf", {"tx": SAID, "ft": TRANSLATED})
    source = str(folder)
    pretraining = list_clips(source, "train", Reading(RATE, transcripts=False))
    for table in (
        pretraining,
        all_clips(source, Reading(RATE, transcripts=False)),
        list_as_release_2(source, "train", Reading(RATE)),
    ):
        assert len(table) == 1 and not table.has_segments
    write_manifests(capsys, tmp_path / "out", folder, "--text-suffix", "")
    assert (tmp_path / "out/train.tsv").read_text().endswith(f"talk.wav\t{4 * RATE}\n")


def test_vad_reads_annotations_only_for_a_tier(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("w2v_xla.prepare.manifests.find_detector_weights", lambda: None)
    monkeypatch.setattr("w2v_xla.prepare.manifests.speech_in", lambda table, stage: table)
    eaf(folder / "talk.eaf", {"tx": SAID, "ft": TRANSLATED})
    assert "--tier reads them" in write_manifests(capsys, tmp_path / "all", folder, "--vad")
    assert (tmp_path / "all/train.tsv").read_text().endswith(f"talk.wav\t{4 * RATE}\n")
    write_manifests(capsys, tmp_path / "some", folder, "--vad", "--tier", "tx")
    assert len(json_lines(tmp_path / "some/train.jsonl")) == 2


def test_a_transcript_beside_a_clip_comes_first(folder, tmp_path, capsys):
    grid(folder / "talk.TextGrid", {"Anna - words": SAID, "Anna - phones": OTHER})
    write(folder / "talk.lab", "all of it")
    assert segments(folder, "words") == by("Anna", SAID)
    sound(folder / "more.wav", 4)
    srt(folder / "more.srt")
    assert [text for _, _, text in segments(folder)] == [SAID[0][2], SAID[1][2], "all of it"]
    assert len(list_clips(str(folder), "train", Reading(RATE))) == 3
    as_a_stored_run_had_it = list_clips(str(folder), "train", use_release_3_rules(Reading(RATE)))
    assert [as_a_stored_run_had_it.text(clip) for clip in (0, 1)] == [None, "all of it"]
    assert "more.srt" in as_a_stored_run_had_it.notes[0] and not as_a_stored_run_had_it.has_segments


def test_a_recording_without_annotations_is_named_and_never_validates(folder, tmp_path, capsys):
    for name in ("talk", "more"):
        eaf(folder / f"{name}.eaf", {"tx": SAID})
    for seed, name in enumerate(("more", "bare"), 1):
        sound(folder / f"{name}.wav", 4, seed)
    for out, flags, rows in ((tmp_path / "all", (), 3), (tmp_path / "some", ("--tier", "tx"), 2)):
        printed = write_manifests(capsys, out, folder, *flags)
        assert "bare.wav" in printed and "50% of the annotations" in printed
        assert len(json_lines(out / "train.jsonl")) == rows
        assert [row["text"] for row in json_lines(out / "valid.jsonl")] == [text for *_, text in SAID]


def spoken(out, split):
    return [(row["audio_filepath"][-8:], row["text"]) for row in json_lines(out / f"{split}.jsonl")]


def test_validation_by_speaker_spans_the_sources_and_shares_no_sound(folder, tmp_path, capsys):
    sound(folder / "more.wav", 4, seed=1)
    many = [(0, 0.76, "touches"), (1.25, 2, "abuts"), (2, 2.5, "apart"), (2.5, 4, "covers")]
    first = eaf(folder / "talk.eaf", {"tx@Anna": many, "tx@Ben": OTHER})
    second = eaf(folder / "more.eaf", {"tx@Anna": many[:1], "tx@ben": [(1, 2, "again")]})
    printed = write_manifests(capsys, out := tmp_path / "out", first, second, "--valid-by", "speaker")
    assert spoken(out, "valid") == [("talk.wav", "hm"), ("talk.wav", "yes"), ("more.wav", "again")]
    assert spoken(out, "train") == [("talk.wav", "abuts"), ("talk.wav", "apart"), ("more.wav", "touches")]
    assert "2 clips overlap a validation clip" in printed
    write_manifests(capsys, out := tmp_path / "recordings", first, second)
    assert {name for name, _ in spoken(out, "valid")} == {"more.wav"}


def test_validation_by_speaker_needs_speakers(folder, tmp_path, capsys):
    flags = ("--valid-by", "speaker")
    assert "2 of 2 have none" in failure(capsys, tmp_path, srt(folder / "talk.srt"), *flags)
    path = eaf(folder / "talk.eaf", {"tx@Anna": SAID})
    assert "has only Anna" in failure(capsys, tmp_path, path, *flags)
    assert "nothing to divide" in failure(capsys, tmp_path, path, "--valid", sound_file(tmp_path), *flags)


def sound_file(tmp_path):
    sound(tmp_path / "other.wav")
    return tmp_path / "other.wav"


def test_one_recording_can_validate_on_its_end(folder, tmp_path, capsys):
    srt(folder / "talk.srt", [(n * 0.4, n * 0.4 + 0.4, f"n{n}") for n in range(10)])
    assert "--valid-by time" in write_manifests(capsys, tmp_path / "none", folder)
    write_manifests(capsys, out := tmp_path / "out", folder, "--valid-by", "time", "--valid-fraction", 0.2, "--pack")
    assert [(out / f"{split}.wrd").read_text().split()[-2:] for split in ("train", "valid")] == [
        ["n6", "n7"],
        ["n8", "n9"],
    ]
    assert "several segments" in failure(capsys, tmp_path, sound_file(tmp_path), "--valid-by", "time")
