import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from benchmarks.long_runs import training_numbers
from benchmarks.processes import merge_settings
from w2v_xla import load_config, train
from w2v_xla.backends import open_backend
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.config.schema import flatten
from w2v_xla.convert.source import read_model
from w2v_xla.data.collater import Row
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.reader import StepReader
from w2v_xla.data.synthetic import synthetic_speech
from w2v_xla.lazy import read
from w2v_xla.objectives.base import objective_of
from w2v_xla.training.loop import Trainer
from w2v_xla.training.step import Learner

ROOT = Path(__file__).parent.parent
MICRO = ROOT / "tests/micro.yaml"
NO_DROPOUT = tuple(
    f"model.{name}=0"
    for name in ("dropout", "attention_dropout", "dropout_input", "dropout_features", "encoder_layerdrop")
)
LAYER_NORM = ("model.extractor_mode=layer_norm", "model.layer_norm_first=true", "model.conv_bias=true")
CTC = ("objective=ctc", "ctc.freeze_updates=2", "ctc.final_dropout=0.1", "masking.mask_channel_prob=0.2")
CTC += ("masking.mask_channel_length=2", "data.max_left_out_fraction=0.5")  # Some clips of `corpus` are too long.
CTC += ("ctc.favour_blank=false",)  # So that a barely trained head writes letters, which tests can compare.
NORM_MODES = pytest.mark.parametrize("mode", [(), LAYER_NORM], ids=["group_norm", "layer_norm"])
needs_xla = pytest.mark.xla
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=needs_xla)])
_WIDTHS = itertools.count(101)


def unseen_model():
    """torch_xla never forgets a graph, so each count needs a model that no earlier test has compiled."""
    return f"model.encoder_ffn_embed_dim={next(_WIDTHS)}"


def micro(*overrides):
    return load_config(MICRO, overrides)


def run_config(data, run_dir, *overrides):
    return micro(f"data.train={data}", f"run_dir={run_dir}", *overrides)


def train_arguments(data, run_dir, *overrides):
    return merge_settings(["--config", MICRO, f"data.train={data}", f"run_dir={run_dir}", *overrides])


def start_python(*arguments, environment=None):
    """In a process group of its own, with both outputs in one pipe."""
    return subprocess.Popen(
        [sys.executable, *merge_settings(arguments)],
        env=os.environ | (environment or {}),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def start_training(data, run_dir, *overrides, environment=None):
    return start_python("-m", "w2v_xla.cli.train", *train_arguments(data, run_dir, *overrides), environment=environment)


def two_processes(program, data, run_dir, *settings):
    """Each runs `program`, and then w2v-train."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    whole = f"import os, sys, time\n{program}\nfrom w2v_xla.cli.train import main\nsys.exit(main())"
    arguments = train_arguments(data, run_dir, *settings)
    return [start_python("-c", whole, *arguments, environment=group | {"RANK": rank}) for rank in "01"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finish(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def command(capsys, module, *arguments):
    """Runs a command in this process. Returns its status and all that it printed."""
    status = module.main(merge_settings(arguments))
    return status, "".join(capsys.readouterr())


def after_update(monkeypatch, number, action):
    one_update = Trainer._train_one_update

    def acting(trainer, loaded, update):
        one_update(trainer, loaded, update)
        if update == number:
            action()

    monkeypatch.setattr(Trainer, "_train_one_update", acting)


def train_until(update, config):
    """Sends this process a SIGUSR1 during `update`."""
    with pytest.MonkeyPatch.context() as patch:
        after_update(patch, update, lambda: signal.raise_signal(signal.SIGUSR1))
        result = train(config)
    assert (result.update, result.finished) == (update, False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def waveform(samples, seed=0):
    rng = np.random.default_rng(seed)
    return synthetic_speech(rng, samples + 1)[:samples] + 0.01 * rng.standard_normal(samples, dtype=np.float32)


def write_corpus(folder, clips, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for clip, length in enumerate(np.random.default_rng(seed).integers(1200, 4500, clips)):
        soundfile.write(folder / f"{clip:02}.wav", waveform(length, 100 * seed + clip), 16_000)
    return folder


def collate(config, lengths, samples=None, seed=0):
    rows = [Row(waveform(length, seed + row), np.random.default_rng((seed, row))) for row, length in enumerate(lengths)]
    return objective_of(config).collater()(rows, samples or max(lengths))


def reader_of(corpus, config):
    return StepReader(Mixture([corpus]), config, objective_of(config).collater())


def make_learner(config, device="cpu", weights=None):
    weights = {name: tensor.clone() for name, tensor in (weights or initial_weights(config)).items()}
    return Learner(config, open_backend(device, config.train), State(weights))


def totals_and_gradients(learner, batch):
    """Of one micro-batch, on the host."""
    backend = learner.backend
    learner.accumulate(backend.put_batch(batch), learner.schedule(0))
    return backend.fetch([learner.totals])[0], dict(
        zip(learner.gradients, backend.fetch([*learner.gradients.values()]))
    )


def relative_error(ours, theirs):
    ours, theirs = torch.as_tensor(ours).double(), torch.as_tensor(theirs).double()
    assert ours.shape == theirs.shape
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))


def assert_tensors_agree(ours, theirs, tolerance):
    """Each within `tolerance` of its own norm.

    Softmax ignores a shift, so the keys' bias has a true gradient of 0. It holds rounding noise alone, and is measured
    against the queries' bias.
    """
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        scale = max(expected.norm(), theirs[name.replace("key.bias", "query.bias")].norm())
        assert (ours[name] - expected).norm() <= tolerance * scale, (name, relative_error(ours[name], expected))


def loaded(tensors):
    return {name: read(tensor) for name, tensor in tensors.items()}


def snapshot(learner):
    return State(*map(loaded, learner.pieces().values()))


def saved_state(run_dir):
    return State(*map(loaded, vars(newest_checkpoint(str(run_dir)).state).values()))


def weights_of(model):
    return loaded(read_model(str(model)).weights)


def final_state(run_dir):
    state = saved_state(run_dir)
    return {f"{part}.{name}": tensor for part, tensors in vars(state).items() for name, tensor in tensors.items()}


def assert_same_run(run_dir, unbroken):
    """Bit for bit."""
    assert training_numbers(run_dir) == training_numbers(unbroken)
    torch.testing.assert_close(final_state(run_dir), final_state(unbroken), rtol=0, atol=0)


def assert_same_training(run_dir, expected, validated=7):
    """On another layout, which adds in another order."""
    for line, expected_line in zip(training_numbers(run_dir), training_numbers(expected), strict=True):
        for text in ("split", "warnings", "examples"):
            assert line.pop(text, None) == expected_line.pop(text, None)
        assert flatten(line) == pytest.approx(flatten(expected_line), rel=1e-5)
    assert training_numbers(run_dir)[-1]["clips"] == validated
    ours, theirs = (saved_state(folder) for folder in (run_dir, expected))
    assert_tensors_agree(ours.model, theirs.model, 1e-5)
    assert_tensors_agree(ours.ema, theirs.ema, 1e-5)


def write_jsonl(path, audio, texts):
    """A NeMo manifest of the first files of the folder `audio`."""
    rows = [{"audio_filepath": str(file), "text": text} for file, text in zip(sorted(audio.glob("*.wav")), texts)]
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def made_up_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(["ab", "é", "жюю", "b'c"], rng.integers(1, 3))) for _ in range(count)]


def ctc_config(data, run_dir, *overrides):
    return run_config(data, run_dir, *CTC, *overrides)
