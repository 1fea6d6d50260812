"""Batches, background decoding and precision in transcribing and features."""

import errno
import json
import shutil
import threading

import jiwer
import numpy as np
import pytest
import soundfile
import torch

from benchmarks.transcribing import Workload, on_mixed_lengths
from tests.helpers import command, micro, needs_xla, relative_error, waveform
from w2v_xla import W2vError, load_config, load_model
from w2v_xla.backends.cpu import capability
from w2v_xla.backends.cpu.kernels import CpuKernels
from w2v_xla.cli import evaluate, features, transcribe
from w2v_xla.data.audio import Recording
from w2v_xla.inference import batching, precision, windows
from w2v_xla.inference import model as model_module
from w2v_xla.inference.batching import Batching
from w2v_xla.inference.decoding import decode
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.model.kernels import Kernels
from w2v_xla.objectives.ctc.text import Alphabet

RATE = 16_000
IN_BATCHES = Batching(6 * RATE, (RATE // 2, RATE, 3 * RATE), (1, 4), threads=3)
LENGTHS = (9000, 0, 130_000, 2500, 48_000, 10, 16_001, 700, 48_001, 7999, 3000)


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_SECONDS", 3)
    monkeypatch.setattr(windows, "CONTEXT_SECONDS", 1)


@pytest.fixture
def shapes(monkeypatch):
    """The shape of each batch that reaches a model."""
    seen, forward = [], PretrainedModel._forward

    def watched(model, layers, waveforms, lengths):
        seen.append(tuple(waveforms.shape))
        return forward(model, layers, waveforms, lengths)

    monkeypatch.setattr(PretrainedModel, "_forward", watched)
    return seen


def batch_as_a_gpu_does(monkeypatch):
    monkeypatch.setattr(model_module, "choose_batching", lambda *_: IN_BATCHES)


def mixed_clips():
    rng = np.random.default_rng(0)
    return [0.1 * rng.standard_normal(length, np.float32) for length in LENGTHS]


def assert_same_emissions(found, expected, tolerance):
    assert [each.shape for each in found] == [each.shape for each in expected]
    assert max(relative_error(ours, theirs) for ours, theirs in zip(found, expected) if len(ours)) < tolerance


def test_emissions_are_the_same_alone_and_in_padded_batches(recogniser, shapes):
    model, clips = load_model(recogniser), mixed_clips()
    alone = [model.emissions([clip])[0] for clip in clips]
    assert [each.shape for each in alone] == [(model.config.model.frames(n), len(model.symbols)) for n in LENGTHS]
    assert {rows for rows, _ in shapes} == {1}
    shapes.clear()
    model._batching = IN_BATCHES
    assert_same_emissions(model.emissions(clips), alone, 1e-5)
    assert set(shapes) == {(2, 3 * RATE), (4, RATE // 2)}


def test_emissions_are_log_probabilities_of_the_symbols(recogniser, trained_run):
    model, clip = load_model(recogniser), waveform(9000)
    (emissions,) = model.emissions([clip])
    assert emissions.dtype == np.float32 and np.exp(emissions).sum(1) == pytest.approx(1, abs=1e-5)
    written = "".join(model.symbols[output] for output in torch.tensor(emissions).argmax(1).unique_consecutive())
    assert written.split() == model.transcribe(clip).text.split() != [] and model.emissions([]) == []
    for waveforms, message in ((np.stack([clip, clip]), "takes a list"), ([clip, clip * np.nan], "must be finite")):
        with pytest.raises(W2vError, match=message):
            model.emissions(waveforms)
    with pytest.raises(W2vError, match="no CTC head"):
        load_model(trained_run).emissions([clip])


def test_the_error_rates_of_w2v_eval_are_those_of_the_emissions(recogniser, transcribed, capsys):
    rows, model = list(map(json.loads, (transcribed / "valid.jsonl").read_text().splitlines())), load_model(recogniser)
    emissions = model.emissions([soundfile.read(row["audio_filepath"], dtype="float32")[0] for row in rows])
    heard = [decode([each], Alphabet(model.config.ctc), model.config, None).text for each in emissions]
    assert evaluate.main([str(recogniser), f"--data={transcribed}", "--device=cpu", "--precision=fp32", "--json"]) == 0
    scores, texts = json.loads(capsys.readouterr().out), [row["text"] for row in rows]
    assert (scores["wer"], scores["cer"]) == (jiwer.wer(texts, heard), jiwer.cer(texts, heard)) and any(heard)


@needs_xla
def test_xla_compiles_for_a_few_shapes_whatever_the_lengths(recogniser):
    model, clips = load_model(recogniser, device="xla"), [waveform(3000 + 700 * n) for n in range(8)]
    model.emissions(clips[:2])
    before = model._backend.compiler.counters()
    assert_same_emissions(model.emissions(clips[2:]), load_model(recogniser).emissions(clips[2:]), 1e-4)
    assert model._backend.compiler.counters() == before
    halved = load_model(recogniser, device="xla", precision="bf16").emissions(clips[:1])
    assert 1e-4 < relative_error(halved[0], model.emissions(clips[:2])[0]) < 0.03


def test_a_gpus_batch_follows_its_free_memory(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_SECONDS", 30)
    sizes = [batching.gpu_batching(load_config("xlsr_1b"), gib << 30, 1, False) for gib in (0, 2, 8, 79)]
    assert [each.batch_samples // RATE for each in sizes] == [30, 30, 120, 480]


def test_pools_are_bounded_and_sorted_by_length():
    lengths, taken = np.random.default_rng(0).integers(RATE, 3 * RATE, 1000), []
    endless = (taken.append(n) or windows.Window(0, np.ones(n, np.float32), n) for n in lengths)
    pool = next(batching.pools(endless, IN_BATCHES, micro()))
    assert [len(window.waveform) for window in pool.windows] == taken and len(taken) < 48
    assert torch.cat([batch.lengths for batch in pool.batches]).tolist()[: len(taken)] == sorted(taken, reverse=True)
    assert all(torch.equal(batch.waveforms.sum(1), batch.lengths.float()) for batch in pool.batches)


def test_the_order_is_the_inputs_and_bad_files_cost_only_themselves(recogniser, tmp_path, capsys, monkeypatch):
    for index, clip in enumerate(mixed_clips()):
        soundfile.write(tmp_path / f"{index:02}.wav", clip, RATE, subtype="FLOAT")
    soundfile.write(tmp_path / "04-bad-at-its-end.wav", np.r_[waveform(9 * RATE), np.nan], RATE, subtype="FLOAT")
    files = sorted(map(str, tmp_path.iterdir()), reverse=True)
    printed = []
    for _ in range(2):
        assert transcribe.main([str(recogniser), *files, "--json", "--device=cpu", "--precision=fp32"]) == 1
        printed.append(list(map(json.loads, capsys.readouterr().out.splitlines())))
        batch_as_a_gpu_does(monkeypatch)
    bad = [str(tmp_path / name) for name in ("04-bad-at-its-end.wav", "01.wav")]
    assert [line["path"] for line in printed[1] if "text" in line] == [path for path in files if path not in bad]
    assert printed[0] == printed[1] and sum("error" in line for line in printed[1]) == 2


def test_a_fault_of_the_storage_in_mid_recording_is_waited_out(recogniser, tmp_path, monkeypatch):
    soundfile.write(tmp_path / "long.wav", waveform(9 * RATE), RATE)
    model, read, starts = load_model(recogniser), Recording.read, []
    expected = model.transcribe_file(tmp_path / "long.wav")

    def flaky(recording, start, count):
        starts.append(start)
        if len(starts) == 3:
            raise OSError(errno.EIO, "Input/output error")
        return read(recording, start, count)

    monkeypatch.setattr(Recording, "read", flaky)
    assert model.transcribe_file(tmp_path / "long.wav") == expected and starts[2] == starts[3] > 0


def test_a_stream_that_is_dropped_reads_no_further_and_leaves_no_thread(recogniser, tmp_path, shapes):
    soundfile.write(tmp_path / "long.wav", waveform(60 * RATE), RATE)
    stream = load_model(recogniser).stream_file(tmp_path / "long.wav", [0, 1])
    assert next(stream).shape[::2] == (2, 16)
    stream.close()
    assert len(shapes) == 2 and not [each for each in threading.enumerate() if each.name.startswith("w2v-reader")]


@pytest.mark.parametrize(("flags", "expected"), [("avx2 avx512f", "fp32"), ("avx512f avx512_bf16", "bf16")])
def test_auto_is_bf16_only_on_a_cpu_that_has_it(
    flags, expected, recogniser, transcribed, tmp_path, capsys, monkeypatch
):
    (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    monkeypatch.setattr(capability, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    arguments = (evaluate, recogniser, "--data", transcribed, "--device", "cpu")
    assert f"Computed in {expected}" in command(capsys, *arguments)[1]
    assert '"precision": "fp32"' in command(capsys, *arguments, "--json", "--precision", "fp32")[1]


def test_auto_is_never_fp16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert precision.resolve_precision("auto", "cuda") == precision.resolve_precision("auto", "xla") == "fp32"


@pytest.mark.parametrize(("name", "device"), [pytest.param("fp16", "xla", marks=needs_xla), ("int8", "cpu")])
def test_a_precision_that_the_device_lacks_is_refused(name, device, recogniser):
    with pytest.raises(W2vError, match=name):
        load_model(recogniser, device=device, precision=name)


def test_bf16_gives_float32_close_to_the_default(recogniser):
    plain, halved, clip = load_model(recogniser), load_model(recogniser, precision="bf16"), waveform(9000)
    for outputs in (lambda model: model.features(clip), lambda model: model.emissions([clip])[0]):
        assert outputs(halved).dtype == np.float32 and 1e-4 < relative_error(outputs(halved), outputs(plain)) < 0.03


def test_a_positional_convolution_with_a_channel_in_each_group_is_fp32_on_a_cpu():
    x, weight, bias = torch.randn(1, 150, 16), torch.randn(16, 1, 128), torch.randn(16)
    with torch.autocast("cpu", torch.bfloat16):
        found = CpuKernels().positional_conv(x, weight, bias, 16)
    assert torch.equal(found, Kernels().positional_conv(x, weight, bias, 16).bfloat16())


def test_a_second_start_in_bf16_knows_its_own_features_however_they_are_rounded(
    recogniser, tmp_path, capsys, monkeypatch
):
    for folder, scale in (("audio", 1), ("other", 1.01)):
        (tmp_path / folder).mkdir()
        soundfile.write(tmp_path / folder / "a.wav", scale * waveform(9000) ** 3, RATE, subtype="FLOAT")

    def status(model, folder, *options, precision="bf16"):
        arguments = (model, tmp_path / folder, "--out", tmp_path / "out", "--precision", precision, *options)
        return command(capsys, features, *arguments)[0]

    assert status(recogniser, "audio") == 0
    first, forward = np.load(tmp_path / "out/a.npy"), PretrainedModel._forward
    monkeypatch.setattr(PretrainedModel, "_forward", lambda *arguments: forward(*arguments) * (1 + 2**-7))
    assert status(recogniser, "audio") == 0 and relative_error(np.load(tmp_path / "out/a.npy"), first) > 1e-3
    monkeypatch.setattr(PretrainedModel, "_forward", forward)
    assert status(recogniser, "other") == status(recogniser, "audio", "--layer", 0) == 2
    assert status(recogniser / "checkpoints/000000004", "audio") == status(recogniser, "audio", precision="fp32") == 2
    assert status(recogniser, "audio") == 0
    np.save(tmp_path / "theirs.npy", first + 1)
    shutil.copy(tmp_path / "theirs.npy", tmp_path / "out/a.npy")
    assert status(recogniser, "audio") == 2


def test_the_gpus_benchmark_runs_every_tool(tmp_path):
    sizes = {"num_conv_pos_embedding_groups": 2, "conv_dim": [8] * 7}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    results = on_mixed_lengths(tmp_path, "cpu", Workload(sizes, 3, 3, 2, 1, 1, (1, 2)))
    assert set(results) == {"w2v_xla", "w2v_xla in fp32", "w2v_xla without batches", "transformers"}
    assert all(result["audio_seconds_per_second"] > 0 for result in results.values())
