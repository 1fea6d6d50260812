"""w2v-align and PretrainedModel.align."""

import itertools
import json

import numpy as np
import pytest
import torch

from tests.helpers import command, ctc_config
from tests.spoken import FRAMES, frames_of, record, sentences
from w2v_xla import W2vError, load_model, train
from w2v_xla.cli import align, transcribe
from w2v_xla.inference.alignment import search
from w2v_xla.inference.alignment.align import align as align_emissions
from w2v_xla.inference.alignment.align import spell
from w2v_xla.inference.viterbi import OUTSIDE, best_path, outputs_of, whole_path
from w2v_xla.objectives.ctc.text import runs


@pytest.fixture
def aligned(listener, tmp_path):
    """Records the spoken lines and aligns the written ones. Returns the alignment and the spoken lines' seconds."""

    def run(spoken, written, pause=1.0):
        spans = record(tmp_path / "story.wav", *spoken, pause=pause)
        return load_model(listener).align(tmp_path / "story.wav", "\n".join(written)), spans

    return run


def placed(alignment):
    return [(each.text, each.words[0].start, each.words[-1].end) for each in alignment.utterances]


def expected(lines, spans, numbers=None):
    return [(lines[n], *map(pytest.approx, spans[n])) for n in (range(len(lines)) if numbers is None else numbers)]


@pytest.mark.parametrize("seed", range(20))
def test_the_best_path_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    scores, labels = -rng.random((6, 3), np.float32), rng.integers(1, 3, 3)
    outputs = outputs_of(whole_path(scores - scores[:, :1], labels), labels)
    writing = [each for each in itertools.product(range(3), repeat=6) if runs(each)[0].tolist() == labels.tolist()]
    assert tuple(outputs) == max(writing, key=lambda each: scores[range(6), each].sum())
    assert (best_path(scores, labels, np.zeros(3), np.zeros(3)) == OUTSIDE).all()  # Nothing is to be earned.


@pytest.mark.parametrize("pause", [0.0, 1.0])
def test_speech_that_the_text_lacks_and_text_that_was_never_spoken(aligned, pause):
    spoken, never = sentences(40), sentences(3, seed=1)
    kept = [n for n in range(40) if n not in (0, 7, 8, 20, 39)]
    written = [spoken[n] for n in kept]
    for place, line in zip((0, 6, 30), never):
        written.insert(place, line)
    found, spans = aligned(spoken, written, pause)
    assert placed(found) == expected(spoken, spans, kept)
    assert [(each.line, each.text) for each in found.left_out] == list(zip((1, 7, 31), never))
    assert all(first.end <= second.start for first, second in itertools.pairwise(found.utterances))
    assert min(word.confidence for word in found.words) > 0.99


def test_a_misheard_word_is_placed_with_a_low_confidence(aligned):
    written = sentences(6)
    spoken = [f"quixz {line.partition(' ')[2]}" if n == 3 else line for n, line in enumerate(written)]
    found, _ = aligned(spoken, written)
    assert [word for word in found.words if word.confidence < 0.5] == [found.utterances[3].words[0]]


def test_a_line_that_is_half_right_is_left_out_and_spoils_no_other(aligned):
    spoken, other = sentences(8, words=(16, 20)), sentences(2, seed=1)
    written, words = list(spoken), spoken[5].split()
    written[2], written[5] = f"{spoken[2]} {other[0]}", " ".join(words[:5] + words[11:])
    found, spans = aligned(spoken, written)
    assert placed(found) == expected(spoken, spans, [0, 1, 3, 4, 6, 7])
    assert [x.cause for x in found.left_out] == ["only a part of it is found", "more is said there than it has"]


def test_a_wrong_line_is_not_placed_where_noise_makes_every_text_cheap(listener):
    model, lines, rng = load_model(listener), sentences(12, words=(10, 12)), np.random.default_rng(0)
    clear = [14 * np.eye(len(model.symbols))[frames_of(line, 1)] for line in lines]
    clear[5] = clear[5] / 14 + 0.1 * rng.standard_normal(clear[5].shape)
    emissions = [torch.tensor(each).float().log_softmax(1).numpy() for each in clear]
    for line, causes in ((lines[5], []), (sentences(1, 1, (10, 12))[0], ["a wrong text would fit there as well"])):
        spelling = spell("\n".join([*lines[:5], line, *lines[6:]]), model._alphabet, "text")
        assert [each.cause for each in align_emissions(emissions, spelling, model.config, "text").left_out] == causes


def test_a_short_line_is_placed_between_its_neighbours_but_not_inside_other_speech(aligned):
    first, second, third = sentences(3)
    found, spans = aligned([first, "yes", second, f"{third} no {third}", first], [first, "yes", second, "no", first])
    assert [text for text, *_ in placed(found)] == [first, "yes", second, first] and found.left_out[0].text == "no"
    assert placed(found)[1][1:] == pytest.approx(spans[1])


def test_each_line_keeps_its_spelling_whatever_the_model_can_write(aligned):
    pairs = {
        "she was born in nineteen eighty four": "She was born in 1984.",
        "twelve men paid five pounds at the cafe": "12 men paid £5 at the CAFÈ [long pause] —",
        "it's a well known strasse": "«It\u2019s a well-known Straße!»",
        "日本語 น้ำ and water": "日本語。น้ำ and water",
    }
    found, spans = aligned([*sentences(1), *pairs, *sentences(1, 1)], [*pairs.values(), "1914", "* * *"])
    assert placed(found) == [
        (text, *[pytest.approx(x, abs=0.11) for x in span]) for text, span in zip(pairs.values(), spans[1:])
    ]
    assert [word.word for word in found.utterances[3].words] == ["日", "本", "語", "น้ำ", "and", "water"]
    assert found.utterances[0].words[-1].confidence == 0 and set(found.unwritable) == set("19842£5ß")
    assert {(x.text, x.cause) for x in found.left_out} == {
        (x, "it has nothing that the model can write") for x in ("1914", "* * *")
    }


def test_a_number_does_not_swallow_speech_that_the_text_lacks(aligned):
    first, second, other = sentences(3, words=(12, 14))
    found, _ = aligned([f"{first} four {other} {second}", first], [f"{first} 4 {second}", first])
    assert [each.line for each in found.left_out] == [1]


def test_a_page_number_is_not_placed_on_a_few_words_that_the_text_lacks(aligned):
    first, second = sentences(2)
    found, _ = aligned([first, "pay me now", second], [first, "p. 112", second])
    assert [each.text for each in found.left_out] == ["p. 112"]


@pytest.mark.parametrize("end", [".", ""])
def test_a_story_on_one_line_is_cut_into_clips_that_train(aligned, end):
    spoken = sentences(30)
    story = " ".join(line + end for n, line in enumerate(spoken) if n != 12)
    found, spans = aligned(spoken, [story], pause=0.4)
    assert all(each.end - each.start <= 20 and each.text in story for each in found.utterances)
    assert not any(each.start < sum(spans[12]) / 2 < each.end for each in found.utterances)
    assert len(found.left_out) <= (end == "") and len(found.words) > 0.9 * len(story.split())
    assert not end or " ".join(each.text for each in found.utterances) == story


def test_the_search_stays_small_beside_long_stretches_that_only_one_side_has(aligned, monkeypatch):
    cells = []
    monkeypatch.setattr(search, "best_path", lambda *x: cells.append(len(x[0]) * len(x[1])) or best_path(*x))
    monkeypatch.setattr(search, "_REACH_SECONDS", 25)
    monkeypatch.setattr(search, "_REACH_LABELS", 350)
    spoken, book = sentences(130), sentences(600, seed=1)
    kept = [*range(30, 55), *range(105, 130)]
    written = [*book[:200], *spoken[30:55], *book[200:400], *spoken[105:], *book[400:]]
    found, spans = aligned(spoken, written, pause=0.2)
    assert placed(found) == expected(spoken, spans, kept) and max(cells) <= (3 * 25 * 50) * (3 * 350)


def test_a_refrain_is_placed_each_time(aligned):
    spoken = sentences(3) * 25
    found, spans = aligned(spoken, spoken, pause=0.2)
    assert placed(found) == expected(spoken, spans)


@pytest.mark.parametrize(
    ("spoken", "written", "cause"),
    [
        (sentences(12), sentences(12, seed=1), "the text of another recording"),
        (sentences(1), sentences(1, seed=1), "the text of another recording"),
        (sentences(2), ["Это другой язык"], "cannot write most"),
        (sentences(2), ["...", ""], "no words"),
        ([], sentences(2), "no speech"),
    ],
)
def test_a_text_that_does_not_belong_is_refused(aligned, spoken, written, cause):
    with pytest.raises(W2vError, match=cause):
        aligned(spoken, written)


def rows_of(folder):
    return list(map(json.loads, (folder / "train.jsonl").read_text().splitlines()))


def test_the_command_names_what_it_leaves_out_and_its_manifest_trains(listener, tmp_path, capsys):
    lines, story, text = sentences(6), tmp_path / "story.wav", tmp_path / "text.txt"
    spans = record(story, *lines)
    text.write_text("\r\n\r\n".join(["A title that nobody read", *lines]), encoding="utf-16")
    for _ in range(2):
        status, printed = command(capsys, align, listener, story, text, "--out", tmp_path / "out")
        assert status == 0 and f"Left out {text}, line 1: it is not found: A title" in printed
    rows = rows_of(tmp_path / "out")
    assert [row["text"] for row in rows] == lines and "1 of 1 clips were done before" in printed
    assert [(row["offset"], row["duration"]) for row in rows] == [
        pytest.approx((a - 0.2, b - a + 0.4)) for a, b in spans
    ]
    sizes = (
        "data.max_samples=160000",
        "train.batch_seconds=10",
        "train.device_batch_seconds=10",
        "train.max_updates=3",
    )
    assert train(ctc_config(tmp_path / "out", tmp_path / "run", *FRAMES, *sizes)).finished

    text.write_text("\n".join(lines[:3]))
    assert command(capsys, align, listener, story, text, "--out", tmp_path / "out")[0] == 0
    assert len(rows_of(tmp_path / "out")) == 3 and (tmp_path / "out/train.jsonl.old").exists()
    text.write_text("\n".join(sentences(6, seed=1)))
    status, printed = command(capsys, align, listener, story, text, "--out", tmp_path / "wrong")
    assert status == 2 and "another recording" in printed and not (tmp_path / "wrong").exists()


@pytest.mark.parametrize("pause", [0.1, 1.0])
@pytest.mark.parametrize(
    ("prefixes", "speakers"),
    [
        (["1 ", "2. ", "(3) ", "4:12 "], [None] * 4),
        (["a) ", "b) ", "II. ", "00:01:02 "], [None] * 4),
        (["DEB: ", "", "Interviewer: ", "DEB: "], ["DEB", "DEB", "Interviewer", "DEB"]),
        (["Speaker 1 (00:03):\n", "Speaker 2: ", "7 Speaker 1: ", ""], ["Speaker 1", "Speaker 2", *["Speaker 1"] * 2]),
        (["*CHI:\t", "Mo\t", "Mo\t", "ИВАН: "], ["CHI", "Mo", "Mo", "ИВАН"]),
        (["HAMLET. ", "GHOST. ", "HAMLET. ", "GHOST. "], ["HAMLET", "GHOST"] * 2),
    ],
)
def test_unspoken_prefixes_are_removed_and_labels_become_speakers(aligned, prefixes, speakers, pause):
    lines = sentences(4)
    alignment, spans = aligned(lines, [prefix + line for prefix, line in zip(prefixes, lines)], pause)
    assert placed(alignment) == expected(lines, spans) and not alignment.left_out
    assert [utterance.speaker for utterance in alignment.utterances] == speakers


def test_spoken_prefixes_and_parentheticals_are_kept(aligned):
    first, second, third, fourth = sentences(4)
    spoken = [f"moses {first}", f"twelve {second}", f"{third} he said {first}", f"{fourth} {second}"]
    kept = [f"Moses: {first}", f"12 {second}", f"{third} (he said) {first}"]
    alignment, _ = aligned(spoken, ["Chapter One: The Unread Title", *kept, f"{fourth} (laughs) 17 {second}"])
    assert [utterance.text for utterance in alignment.utterances] == [*kept, spoken[3]]
    assert alignment.unspoken == ("(laughs)", "17") and not any(utterance.speaker for utterance in alignment.utterances)


def test_words_hyphenated_at_line_breaks_stay_whole(aligned):
    first, second, third = sentences(3)
    spoken = [f"{first} together {second} well known {third} well known so", f"we {first}"]
    written = [f"{first} toge-", "", f"ther, {second} well-", f"known {third} well-known so-", f"we {first}"]
    alignment, _ = aligned(spoken, written)
    assert [utterance.text for utterance in alignment.utterances] == [
        f"{first} together,",
        f"{second} well-known",
        f"{third} well-known so-",
        f"we {first}",
    ]


@pytest.mark.parametrize("output_format", ["listing", "srt"])
def test_exit_status_is_1_above_max_unaligned_also_from_the_journal(listener, output_format, tmp_path, capsys):
    record(audio_path := tmp_path / "a.wav", line := sentences(1)[0])
    (text_path := tmp_path / "a.txt").write_text("\n".join([line, *sentences(3, seed=1)]))
    arguments = (listener, audio_path, text_path, "--format", output_format, "--out", tmp_path / "out")
    for _ in range(2):
        status, printed = command(capsys, align, *arguments)
        assert status == 1 and "--max-unaligned" in printed and f"{text_path}, line 4" in printed
    assert command(capsys, align, *arguments, "--max-unaligned=0.9")[0] == 0


def test_listing_has_speakers_and_excludes_spoken_numerals(listener, tmp_path, capsys):
    first, second = sentences(2)
    record(audio_path := tmp_path / "a.wav", first, f"{second} nineteen ten")
    (text_path := tmp_path / "a.txt").write_text(f"ANN: {first}\nBO: {second} 1910")
    arguments = (listener, audio_path, text_path, "--out", tmp_path / "out")
    status, printed = command(capsys, align, *arguments)
    rows = [(row["text"], row["speaker"], row["text_source"]) for row in rows_of(tmp_path / "out")]
    assert status == 1 and "1910" in printed and rows == [(first, "ANN", "aligner")]
    assert command(capsys, align, *arguments, "--format=vtt")[0] == 0
    assert "<v BO>" in (subtitles := (tmp_path / "out/a.vtt").read_text()) and "1910" in subtitles


def test_aligning_an_uncorrected_draft_gives_pseudo_labels(listener, tmp_path, capsys):
    record(audio_path := tmp_path / "a.wav", *sentences(2))
    assert command(capsys, transcribe, listener, audio_path, "--out", tmp_path / "drafts")[0] == 0
    draft_path, text_sources = tmp_path / "drafts/a.txt", []
    draft_text, corrected_text = draft_path.read_text(), "".join(f"{line} {line[0]}\n" for line in sentences(2))
    for text in (draft_text, draft_text.replace("\n", " ").title(), corrected_text):
        draft_path.write_text(text)
        assert command(capsys, align, listener, audio_path, draft_path, "--out", tmp_path / "out")[0] == 0
        text_sources.append({row["text_source"] for row in rows_of(tmp_path / "out")})
    assert text_sources == [{"model"}, {"model"}, {"aligner"}]


@pytest.mark.parametrize("form", ["folder", "text", "text_filepath"])
def test_several_recordings_keep_their_lines_and_a_wrong_text_stops_no_other(listener, form, tmp_path, capsys):
    texts, rows = {"a": sentences(3), "b": sentences(3, 1), "c": sentences(3, 2)}, []
    for name, lines in texts.items():
        record(tmp_path / f"in/{name}.wav", *(sentences(3, 9) if name == "b" else lines))
        (tmp_path / f"in/{name}.txt").write_text(text := "\n".join(lines))
        rows += [
            {"audio_filepath": f"in/{name}.wav", "speaker": name, form: text if form == "text" else f"in/{name}.txt"}
        ]
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = tmp_path / ("in" if form == "folder" else "all.jsonl")
    status, printed = command(capsys, align, listener, source, "--out", tmp_path / "out")
    assert status == 1 and "b.wav: only" in printed and "1 of 3 clips were not done" in printed
    assert [row["text"] for row in rows_of(tmp_path / "out")] == texts["a"] + texts["c"]
    assert form == "folder" or [row["speaker"] for row in rows_of(tmp_path / "out")] == list("aaaccc")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.srt", b"1", "w2v-manifest"),
        ("a.txt", b" \n", "is empty"),
        ("a.txt", b"ok\ncaf\xe9", "line 2"),
        ("b.wav", b"", "and then its text"),
    ],
)
def test_a_bad_text_is_refused_before_the_model_is_read(name, content, cause, tmp_path, capsys):
    record(tmp_path / "a.wav", "a")
    (tmp_path / name).write_bytes(content)
    status, printed = command(capsys, align, "no model", tmp_path / "a.wav", tmp_path / name, "--out", tmp_path / "out")
    assert status == 2 and cause in printed
