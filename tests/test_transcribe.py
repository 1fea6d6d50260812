"""w2v-transcribe, its Python form, and CTC heads to and from transformers."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import LAYER_NORM, command, ctc_config, finish, needs_xla, start_python, waveform, write_jsonl
from w2v_xla import Transcript, convert_model, load_model, train
from w2v_xla.cli import evaluate, transcribe
from w2v_xla.inference import windows
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.outputs import find_output


def lines_of(capsys, *arguments, status=0):
    assert transcribe.main([*map(str, arguments), "--precision", "fp32"]) == status
    return capsys.readouterr().out.splitlines()


def test_files_folders_and_segments_as_text_and_as_json(recogniser, valid_corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(valid_corpus, "clips")
    shutil.copy("clips/00.wav", "a\tb\n.wav")
    model, samples = load_model(recogniser), soundfile.read("clips/00.wav", dtype="float32")[0]
    expected = model.transcribe_file("clips/00.wav")
    assert expected.text and expected == model.transcribe(samples)
    assert lines_of(capsys, recogniser, "clips/00.wav") == [expected.text]
    plain = lines_of(capsys, recogniser, "a\tb\n.wav", "clips")
    assert plain[:2] == [f"a\\tb\\n.wav\t{expected.text}", f"clips/00.wav\t{expected.text}"] and len(plain) == 8
    (line,) = lines_of(capsys, recogniser, "--json", "a\tb\n.wav")
    words = [dataclasses.asdict(word) for word in expected.words]
    assert json.loads(line) == {"path": "a\tb\n.wav", "text": expected.text, "words": words}

    segment = {"audio_filepath": "clips/00.wav", "offset": 0.1, "duration": 0.125}
    (tmp_path / "segments.jsonl").write_text(json.dumps(segment))
    found, alone = json.loads(lines_of(capsys, recogniser, "segments.jsonl", "--json")[0]), samples[1600:3600]
    assert (found["text"], found["offset"]) == (model.transcribe(alone).text, 0.1)
    assert found["words"][0]["start"] == pytest.approx(0.1 + model.transcribe(alone).words[0].start)


def test_a_bad_file_is_named_and_fails_the_command_but_not_the_others(recogniser, valid_corpus, tmp_path, capsys):
    (tmp_path / "bad.wav").write_text("not audio")
    soundfile.write(tmp_path / "click.wav", np.ones(10), 16_000)
    files = [tmp_path / "bad.wav", tmp_path / "click.wav", valid_corpus / "00.wav"]
    status, printed = command(capsys, transcribe, recogniser, *files)
    assert status == 1 and f"Left out {files[0]}" in printed and f"{files[1]}\t\n{files[2]}\t" in printed
    assert command(capsys, transcribe, recogniser, tmp_path / "none.wav")[0] == 2


def test_output_redirected_to_the_sidecar_is_recorded_as_a_draft(recogniser, tmp_path):
    soundfile.write(recording := tmp_path / "talk.wav", np.random.default_rng(0).normal(0, 0.1, 16000), 16000)
    (tmp_path / "talk.lab").write_text("a person's text")
    with open(tmp_path / "talk.txt", "w") as file, contextlib.redirect_stdout(file):
        assert transcribe.main([str(recogniser), str(recording), "--device", "cpu"]) == 0
    info = find_output(str(tmp_path / "talk.txt"))
    assert (info.text_source, info.is_edited) == ("model", False) and find_output(str(tmp_path / "talk.lab")) is None


def test_a_model_without_a_head_says_how_to_get_one(trained_run, valid_corpus, capsys):
    status, printed = command(capsys, transcribe, trained_run, valid_corpus)
    assert status == 2 and f"--config ctc_1h --init-from {trained_run}" in printed


@needs_xla
def test_on_xla(recogniser):
    clip = waveform(9000)
    assert load_model(recogniser, device="xla").transcribe(clip) == load_model(recogniser).transcribe(clip)


def test_no_letter_is_lost_or_doubled_where_windows_meet(recogniser, monkeypatch):
    """The stand-in for the network reads its outputs off the samples, and every other window is a frame late."""
    model, rng = load_model(recogniser), np.random.default_rng(0)
    monkeypatch.setattr(windows, "WINDOW_SECONDS", 3)
    monkeypatch.setattr(windows, "CONTEXT_SECONDS", 1)
    model.config.data.normalize, hop, sizes = False, model.config.model.hop, []

    def forward(_, layers, waveforms, lengths):
        (window,) = waveforms
        sizes.append(len(window))
        outputs = window[::hop][: model.config.model.frames(len(window))].long().roll(len(sizes) % 2)
        return torch.eye(9)[None, outputs]

    monkeypatch.setattr(PretrainedModel, "_forward", forward)
    words = [rng.integers(2, 9, rng.integers(1, 6)).tolist() for _ in range(900)]
    outputs, starts = [], []
    for word in words:
        starts.append((len(outputs) + 3) * hop / 16_000)
        outputs += [0, 0, 0, *(output for letter in word for output in (letter, 0)), 1]
    heard = model.transcribe(np.repeat([*outputs, 0, 0, 0, 0], hop).astype(np.float32))
    assert heard.text == " ".join("".join(model.config.ctc.alphabet[n - 1] for n in word) for word in words)
    assert [word.start for word in heard.words] == pytest.approx(starts, abs=1.01 * hop / 16_000)
    assert len(sizes) > 30 and max(sizes) == 48_000 and model.transcribe(np.zeros(0)) == Transcript("", ())


PEAK_MEMORY = """
import sys, tracemalloc, numpy, w2v_xla
from w2v_xla.inference import windows
windows.WINDOW_SECONDS, windows.CONTEXT_SECONDS = 3, 0
model = w2v_xla.load_model(sys.argv[1])
model.transcribe(numpy.ones(800))
tracemalloc.start()
print(model.transcribe_file(sys.argv[2]).words[-1].end, tracemalloc.get_traced_memory()[1])
"""


@pytest.mark.slow
def test_a_long_file_is_never_in_memory_whole(recogniser, tmp_path):
    """In a process of its own, as tracemalloc counts all that a process allocates."""
    soundfile.write(tmp_path / "long.flac", np.tile(waveform(44_100), 240), 44_100)
    end, peak = map(float, finish(start_python("-c", PEAK_MEMORY, recogniser, tmp_path / "long.flac")).split()[-2:])
    assert peak < 240 * 16_000 * 4 / 3 and 239 < end <= 240


def pipeline_words(folder, clip):
    import transformers

    heard = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")(
        clip, return_timestamps="word"
    )
    return [(chunk["text"], *chunk["timestamp"]) for chunk in heard["chunks"]]


def our_words(model, clip):
    """Joins the characters of a script without spaces, as transformers does."""
    transcript, joined = load_model(model).transcribe(clip), []
    words = iter(transcript.words)
    for text in transcript.text.split():
        parts = [next(words)]
        while "".join(part.word for part in parts) != text:
            parts.append(next(words))
        joined.append((text, parts[0].start, parts[-1].end))
    return joined


@pytest.mark.parametrize(("mode", "text"), [((), "ab жé ."), ((*LAYER_NORM, "data.normalize=true"), "a| 日 <`")])
def test_an_export_runs_in_transformers_pipeline_with_our_words_and_times(mode, text, corpus, valid_corpus, tmp_path):
    import huggingface_hub
    import transformers

    manifest = write_jsonl(tmp_path / "private.jsonl", corpus, [text] * 6)
    valid = write_jsonl(tmp_path / "valid.jsonl", valid_corpus, [text] * 6)
    train(ctc_config(manifest, tmp_path / "run", *mode, f"data.valid={valid}", "optimizer.lr=0"))
    convert_model(tmp_path / "run", tmp_path / "hf", "hf")
    clip = 30 * waveform(16_000)  # So loud that the tools' epsilons, which differ, are lost in its variance.
    expected = our_words(tmp_path / "run", clip)
    expected = [(word.replace("|", "\u01c0"), *times) for word, *times in expected]  # There, | is the space.
    assert len(expected) > 1 and pipeline_words(tmp_path / "hf", clip) == expected == our_words(tmp_path / "hf", clip)

    _, report = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    labels = transformers.AutoProcessor.from_pretrained(tmp_path / "hf")(text=text.replace("|", "\u01c0")).input_ids
    assert labels == [1 + sorted(set(text)).index(letter) for letter in text]
    card = huggingface_hub.ModelCard.load(tmp_path / "hf/README.md")
    assert card.data.pipeline_tag == "automatic-speech-recognition" and "on 6 clips" in card.text
    assert str(tmp_path) not in card.text and "private" not in card.text


@pytest.fixture
def their_model(tmp_path):
    """As transformers' tutorials make one: the blank is last but for the added tokens."""
    import transformers

    (tmp_path / "vocab.json").write_text(json.dumps({"A": 0, "|": 1, "Ä": 2, "[UNK]": 3, "[PAD]": 4}))
    options = {"unk_token": "[UNK]", "pad_token": "[PAD]", "do_lower_case": True}
    tokenizer = transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json", **options)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7, vocab_size=len(tokenizer), pad_token_id=4)
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "theirs")
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(
        tmp_path / "theirs"
    )
    return tmp_path / "theirs"


def test_a_head_of_transformers_comes_in_whatever_the_order_of_its_outputs(their_model, tmp_path):
    import transformers

    clip = waveform(32_000)
    expected = transformers.pipeline("automatic-speech-recognition", str(their_model), device="cpu")(clip)["text"]
    convert_model(their_model, tmp_path / "model.pt", "fairseq")
    convert_model(tmp_path / "model.pt", tmp_path / "back", "hf")
    assert load_model(their_model).config.ctc.alphabet == ["a", " ", "ä", "[unk]", "<s>", "</s>"]
    for model in (their_model, tmp_path / "model.pt", tmp_path / "back"):
        assert load_model(model).transcribe(clip).text.split() == expected.split() and len(expected.split()) > 1


def test_without_its_head_it_is_an_encoder_and_without_transcripts_it_is_probed(their_model, corpus, tmp_path, capsys):
    labels = tmp_path / "labels.tsv"
    labels.write_text("".join(f"{clip:02}.wav\t{clip % 2}\n" for clip in range(24)))
    status, printed = command(capsys, evaluate, their_model, "--data", corpus, "--labels", labels)
    assert status == 0 and "Linear probe" in printed and "WER" not in printed
    weights = their_model / "model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "lm_head" not in name}, weights)
    assert load_model(their_model).config.objective == "pretrain"
    assert load_model(their_model).features(waveform(800)).shape == (2, 16)


def test_files_that_an_earlier_save_left_behind_lose_as_in_transformers(their_model):
    import transformers

    (their_model / "preprocessor_config.json").write_text('{"do_normalize": false, "sampling_rate": 8000}')
    (their_model / "model.safetensors.index.json").write_text(
        '{"metadata": {}, "weight_map": {"x": "gone.safetensors"}}'
    )
    theirs, data = transformers.AutoFeatureExtractor.from_pretrained(their_model), load_model(their_model).config.data
    assert (data.normalize, data.sample_rate) == (theirs.do_normalize, theirs.sampling_rate) == (True, 16_000)


def test_a_reader_that_leaves_early_ends_it_quietly(recogniser, corpus):
    arguments = [sys.executable, "-m", "w2v_xla.cli.transcribe", recogniser, corpus]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
