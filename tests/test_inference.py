"""w2v-features, w2v-eval and the Python interface."""

import functools
import json

import numpy as np
import pytest
import soundfile
import soxr
import torch

from tests.helpers import (
    DEVICES,
    LAYER_NORM,
    command,
    loaded,
    micro,
    needs_xla,
    relative_error,
    run_config,
    waveform,
    write_corpus,
)
from w2v_xla import W2vError, convert_model, load_model, train
from w2v_xla.backends.cuda.backend import CudaBackend
from w2v_xla.checkpoint.models import SavedModel
from w2v_xla.cli import evaluate as evaluate_command
from w2v_xla.cli import features as features_command
from w2v_xla.config import TrainConfig
from w2v_xla.convert.source import read_model
from w2v_xla.convert.transformers_format import write_transformers
from w2v_xla.inference import windows
from w2v_xla.inference.probe import held_out_accuracy
from w2v_xla.lm.ngrams import open_ngrams
from w2v_xla.lm.search import open_language_model
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.ctc.text import Alphabet
from w2v_xla.training.run_folder import read_metrics


def evaluate(capsys, *arguments):
    assert evaluate_command.main([*map(str, arguments), "--device", "cpu", "--precision", "fp32", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_features_of_a_folder_keep_its_tree_and_leave_bad_files_out(trained_run, tmp_path, capsys):
    folder = write_corpus(tmp_path / "audio/speaker", 2)
    (folder / "bad.wav").touch()
    arguments = [str(trained_run), str(tmp_path / "audio"), "--out", str(tmp_path / "out"), "--device", "cpu"]
    assert features_command.main([*arguments, "--layer", "0", "--precision", "fp32"]) == 1
    assert "bad.wav: the file is empty" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "out/speaker").glob("*.npy")) == ["00.npy", "01.npy"]
    model, written = load_model(trained_run), np.load(tmp_path / "out/speaker/01.npy")
    np.testing.assert_array_equal(written, model.features(soundfile.read(folder / "01.wav")[0], layer=0))
    assert relative_error(written, model.features_of_file(folder / "01.wav")) > 0.01
    assert features_command.main([*arguments, "--layer", "2"]) == 2 and "no layer 2" in capsys.readouterr().err


def test_a_long_file_goes_through_in_bounded_windows_that_join_up(corpus, tmp_path, monkeypatch):
    train(run_config(corpus, tmp_path / "run", *LAYER_NORM, "train.max_updates=1"))
    model, samples = load_model(tmp_path / "run"), waveform(16_000 * 11 + 123)
    soundfile.write(tmp_path / "long.wav", samples, 16_000, subtype="FLOAT")
    whole = model.features(samples, layer=0)  # This layer sees only its neighbourhood.
    monkeypatch.setattr(windows, "WINDOW_SECONDS", 4)
    monkeypatch.setattr(windows, "CONTEXT_SECONDS", 1)
    pieces = list(model.stream_file(tmp_path / "long.wav", [0]))
    assert max(piece.shape[1] for piece in pieces) < model.config.model.frames(4 * 16_000)
    assert relative_error(np.concatenate(pieces, axis=1)[0], whole) < 1e-5


def test_waveforms_of_other_rates_and_shapes(trained_run):
    model, samples = load_model(trained_run), waveform(4000)
    stereo = np.stack([samples, samples], axis=1)
    np.testing.assert_array_equal(model.features(stereo, 8000), model.features(soxr.resample(samples, 8000, 16_000)))
    assert model.features(samples[:10]).shape == (0, 16)
    for bad in (stereo.T, samples * np.nan, samples.astype(np.int16)):
        with pytest.raises(W2vError, match="A waveform must be"):
            model.features(bad)


@needs_xla
def test_features_on_xla(trained_run):
    eager, xla = load_model(trained_run), load_model(trained_run, device="xla")
    for length in (3000, 4100, 5000):
        assert relative_error(xla.features(waveform(length)), eager.features(waveform(length))) < 1e-4


def test_eval_repeats_the_runs_validation_in_any_format_and_gives_its_settings(corpus, valid_corpus, tmp_path, capsys):
    settings = ("masking.mask_prob=0.4", "model.codebook_negatives=2", "loss.feature_penalty_weight=3", "data.fit=crop")
    train(run_config(corpus, tmp_path / "run", f"data.valid={valid_corpus}", *settings))
    results, logged = (
        evaluate(capsys, tmp_path / "run", "--data", valid_corpus),
        read_metrics(str(tmp_path / "run"))[-1],
    )
    assert results["loss"] == pytest.approx(logged["loss"], rel=1e-6)
    for form in ("fairseq", "hf"):
        convert_model(tmp_path / "run", tmp_path / form, form)
        assert evaluate(capsys, tmp_path / form, "--data", valid_corpus) == results
    printed = command(capsys, evaluate_command, tmp_path / "hf", "--data", valid_corpus, "--device", "CPU")[1]
    assert "masking.mask_prob=0.4" in printed and "data.max_samples=4000" in printed


def test_all_of_a_long_recording_is_scored(trained_run, tmp_path, capsys):
    whole = waveform(40_000)
    soundfile.write(tmp_path / "long.wav", whole, 16_000)
    results = evaluate(capsys, trained_run, "--data", tmp_path)
    assert results["clips"] == 1 and 0.4 < results["masked_frames"] / (40_000 / 80) < 0.6
    for start in (0, 38_000):
        soundfile.write(tmp_path / "long.wav", np.where(abs(np.arange(40_000) - start - 999) < 999, 0, whole), 16_000)
        assert evaluate(capsys, trained_run, "--data", tmp_path)["loss"] != results["loss"]


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN or infinite weights, in encoder.front_end.feature_norm"), (3e38, "too large")]
)
def test_weights_that_give_no_numbers_are_named(value, message, trained_run, corpus, tmp_path, capsys):
    saved = read_model(str(trained_run))
    saved.weights = loaded(saved.weights)
    saved.weights["encoder.front_end.feature_norm.weight"].fill_(value)
    write_transformers(saved, tmp_path / "model")
    status, printed = command(capsys, features_command, tmp_path / "model", corpus, "--out", tmp_path / "out")
    assert status == 2 and message in printed and not list(tmp_path.glob("out/*"))
    assert command(capsys, evaluate_command, tmp_path / "model", "--data", corpus)[0] in (1, 2)


@DEVICES
def test_load_model_leaves_a_users_own_job_as_it_was(device, trained_run, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: pytest.fail("it starts a group"))
    random_state = torch.get_rng_state()
    assert load_model(trained_run, device=device.upper()).features(waveform(2000)).any()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_guest_on_cuda_turns_tf32_off_only_while_it_works(monkeypatch, request):
    """The switches are the process's, and work without a GPU."""
    switches = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    for switch in switches:
        request.addfinalizer(functools.partial(setattr, switch, "fp32_precision", switch.fp32_precision))
        switch.fp32_precision = "tf32"
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr("w2v_xla.backends.cuda.backend.require_usable", lambda device: None)
    with CudaBackend(TrainConfig(precision="fp32"), embedded=True).precise():
        assert [switch.fp32_precision for switch in switches] == ["ieee", "ieee"]
    assert [switch.fp32_precision for switch in switches] == ["tf32", "tf32"]


def test_the_probe_separates_tones_beside_a_random_model(trained_run, tmp_path, capsys):
    rng, lines = np.random.default_rng(0), ["path\tclass"]
    for clip in range(20):
        tone = np.sin(np.arange(3000) * (0.1, 1.5)[clip % 2] + rng.random()) + 0.1 * rng.standard_normal(3000)
        soundfile.write(tmp_path / f"{clip}.wav", 0.3 * tone, 16_000)
        lines.append(f"{clip}.wav\t{('low', 'high')[clip % 2]}")
    (tmp_path / "labels.tsv").write_text("\n".join(lines))
    probe = evaluate(capsys, trained_run, "--data", tmp_path, "--labels", tmp_path / "labels.tsv")["probe"]
    assert [row["layer"] for row in probe["layers"]] == [0, 1] and probe["majority_accuracy"] == 0.5
    assert all(row["accuracy"] > 0.9 and row["random_accuracy"] > 0.9 for row in probe["layers"])
    # A model whose features are all zero must be at chance, while the random one beside it still hears the tones.
    saved = read_model(str(trained_run))
    write_transformers(
        SavedModel(saved.config, {k: w * k.endswith("direction") for k, w in loaded(saved.weights).items()}),
        tmp_path / ".deaf",
    )
    deaf = evaluate(capsys, tmp_path / ".deaf", "--data", tmp_path, "--labels", tmp_path / "labels.tsv")["probe"]
    assert all(row["accuracy"] == 0.5 and row["random_accuracy"] > 0.9 for row in deaf["layers"])
    # Clips that are too short for pretraining's loss are still probed.
    too_short = ("data.min_samples=4000", "--labels", tmp_path / "labels.tsv")
    assert evaluate(capsys, trained_run, "--data", tmp_path, *too_short) == {
        "probe": probe,
        "split": "all",
        "precision": "fp32",
        "missing": [],
        "missing_clips": 0,
    }
    (tmp_path / "labels.tsv").write_text("0.wav\tlow\n99.wav\thigh")
    assert evaluate_command.main([str(trained_run), f"--data={tmp_path}", f"--labels={tmp_path / 'labels.tsv'}"]) == 2
    assert "line 2: there is no 99.wav" in capsys.readouterr().err


def test_the_probe_cannot_memorise():
    rng = np.random.default_rng(0)
    assert held_out_accuracy(rng.standard_normal((200, 500)), rng.integers(4, size=200), np.arange(200) % 5) < 0.36


def test_emissions_copies_each_waveform_of_a_generator(recogniser):
    model, blocks = load_model(recogniser), [waveform(2000, seed) for seed in range(12)]

    def reuse_buffer(buffer):
        for block in blocks:
            buffer[:] = torch.from_numpy(block)
            yield buffer

    expected = model.emissions(blocks)
    for buffer in (np.empty(2000, np.float32), torch.empty(2000)):
        np.testing.assert_array_equal(model.emissions(reuse_buffer(buffer)), expected)


def test_emissions_converts_bf16_and_validates_sample_rate(recogniser):
    model, samples = load_model(recogniser), torch.from_numpy(waveform(2000)).bfloat16()
    np.testing.assert_array_equal(model.emissions([samples]), model.emissions([samples.float()]))
    for sample_rate in (0, -8000, 16, float("nan"), "16000"):
        with pytest.raises(W2vError, match=f"sample_rate.*{sample_rate}"):
            model.emissions([samples], sample_rate)


def test_eval_follows_repeated_data_flag_and_rejects_unused_keys(trained_run, corpus, valid_corpus, capsys):
    results = evaluate(capsys, trained_run, "--data", corpus, "--data", valid_corpus)
    assert list(results["corpora"]) == [str(corpus), str(valid_corpus)]
    status, printed = command(capsys, evaluate_command, trained_run, "--data", corpus, f"data.valid={valid_corpus}")
    assert status == 2 and "data.valid" in printed


def test_cer_selects_the_best_checkpoint_while_wer_is_over_100_percent():
    objective = objective_of(micro("objective=ctc"))
    best_first = [(0.9, 0.8), (1.3, 0.72), (1.02, 0.88), (1.0, 1.0)]
    scores = [objective.score({"loss": 1, "wer": wer, "cer": cer}) for wer, cer in best_first]
    assert scores == sorted(set(scores))


@pytest.mark.parametrize(
    ("vocabulary", "labels", "text", "expected"),
    [
        ([" ", "\u1100", "\u1161"], "letters", "\uac00", [2, 3, 1]),  # A Hangul syllable, from jamo.
        ([" ", "e", "e\u0301"], "letters", "\u00e9e", [3, 2, 1]),
        ([" ", "\u00ea", "\u0301"], "letters", "\u1ebf", [2, 3, 1]),  # A composed vowel, and its tone apart.
        (["a", "a\u0303"], "symbols", "\u00e3 a", [2, 1]),
    ],
)
def test_decomposed_vocabulary_tokenizes_composed_text(vocabulary, labels, text, expected):
    alphabet = Alphabet(CtcConfig(alphabet=vocabulary, labels=labels))
    assert alphabet.labels(text) == expected and alphabet.text(expected) == text


def test_arpa_file_may_repeat_a_unigram(tmp_path):
    unigrams = "-1\t<unk>\n0\t<s>\t-0.3\n0\t</s>\t-0.3\n-0.8\t</s>\n-0.7\tab\t-0.3\n"
    text = f"\\data\\\nngram 1=5\nngram 2=1\n\n\\1-grams:\n{unigrams}\n\\2-grams:\n-0.3\t<s> ab\n\n\\end\\\n"
    (path := tmp_path / "lm.arpa").write_text(text)
    language_model = open_language_model(str(path), Alphabet(CtcConfig(alphabet=[" ", "a", "b"])))
    assert language_model.search(np.log(np.eye(4)[[2, 3]] * 0.96 + 0.01)) == [2, 3]
    path.write_text(text.replace("ngram 1=5", "ngram 1=6"))
    with pytest.raises(W2vError, match="5 words"), open_ngrams(str(path)):
        pass
