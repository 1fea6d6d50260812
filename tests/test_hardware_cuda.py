"""What only a GPU has: scripts/test -m hardware -n 0"""

import numpy as np
import pytest
import torch

from tests.families import save_recogniser
from tests.helpers import (
    assert_tensors_agree,
    finish,
    relative_error,
    run_config,
    saved_state,
    training_numbers,
    two_processes,
    waveform,
)
from tests.test_batching import assert_same_emissions, mixed_clips
from tests.test_family_runs import run
from tests.test_hardware import HAS_FLASH, SETTINGS
from w2v_xla import load_config, load_model, train
from w2v_xla.backends import Backend, open_backend
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import initial_weights
from w2v_xla.data.collater import Row
from w2v_xla.inference.evaluate import evaluate
from w2v_xla.objectives.base import objective_of
from w2v_xla.training.step import Learner

pytestmark = [pytest.mark.hardware, pytest.mark.skipif(not HAS_FLASH, reason="needs a GPU from Ampere on")]
PRESETS = pytest.mark.parametrize("preset", ["tpu_base", "ctc_100h", "xlsr_1b", "data2vec_base"])


def two_layers(preset, precision):
    """At its real widths, with a long clip, a short one and an empty row in each of three micro-batches."""
    model = ("model.encoder_layers=2", "model.encoder_layerdrop=0.1", "model.attention_dropout=0")
    config = load_config(preset, [*model, f"train.precision={precision}", "train.compile=false"])
    batches = []
    for seed, kept in enumerate([[True, True], [False, True], [True, False]]):
        clips = zip([80_000, 30_000, 0], ["all the bees agree " * 7, "a", None])
        rows = [Row(waveform(n, seed), np.random.default_rng((seed, n)), text) for n, text in clips]
        batches.append(objective_of(config).collater()(rows, 80_000))
        batches[-1].kept_layers[0] = torch.tensor(kept)
    return config, batches


def gradients(config, backend, batches):
    learner = Learner(config, backend, State(initial_weights(config)))
    learner.accumulate(backend.put_batch(*batches), learner.schedule(0))
    return float(learner.totals[0]), dict(zip(learner.gradients, backend.fetch([*learner.gradients.values()])))


@PRESETS
def test_cudas_step_gives_the_plain_forms_gradients(preset):
    config, batches = two_layers(preset, "fp32")
    loss, ours = gradients(config, open_backend("cuda", config.train), batches)
    expected_loss, expected = gradients(config, Backend(torch.device("cuda")), batches)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_tensors_agree(ours, expected, 2e-3)


@PRESETS
def test_cudas_step_in_bf16_is_as_near_to_fp32_as_the_plain_form_is(preset):
    config, batches = two_layers(preset, "bf16")
    plain = (Backend(torch.device("cuda"), precision) for precision in ("bf16", "fp32"))
    results = (gradients(config, backend, batches)[1] for backend in (open_backend("cuda", config.train), *plain))
    ours, rounded, exact = (torch.cat([each.flatten() for each in result.values()]) for result in results)
    print(errors := [relative_error(each, exact) for each in (ours, rounded)])
    assert errors[0] < 1.5 * errors[1]


def test_the_host_never_waits_for_cuda_in_an_update_of_pretraining():
    config, batches = two_layers("tpu_base", "bf16")
    backend = open_backend("cuda", config.train)
    learner, batches = Learner(config, backend, State(initial_weights(config))), [x.pin_memory() for x in batches]
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            learner.accumulate(backend.put_batch(*batches), learner.schedule(1))
            record = learner.update(learner.schedule(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert record[learner.record_fields.index("applied")] == 1


@pytest.mark.parametrize("split", [False, True])
def test_two_processes_on_one_cuda_device_train_as_the_cpu_does(split, corpus, tmp_path):
    """Over gloo, as NCCL wants a GPU for each."""
    program = "from w2v_xla.backends.cuda.backend import CudaBackend\nCudaBackend.collectives = 'gloo'"
    settings = (*SETTINGS, "train.precision=fp32", "model.encoder_layers=2", f"train.shard_weights={split}")
    settings += ("model.attention_dropout=0",)
    for process in two_processes(program, corpus, tmp_path / "cuda", *settings, "device=cuda"):
        finish(process, timeout=120)
    train(run_config(corpus, tmp_path / "cpu", *settings))
    losses = [[line["loss"] for line in training_numbers(tmp_path / name)] for name in ("cuda", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert_tensors_agree(*(saved_state(tmp_path / name).model for name in ("cuda", "cpu")), 1e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.03)])
def test_cudas_batches_give_the_cpus_emissions(precision, tolerance, recogniser):
    clips = [clip for clip in mixed_clips() if len(clip) <= 48_000] * 60  # Several pools of them.
    found = load_model(recogniser, device="cuda", precision=precision).emissions(clips)
    assert_same_emissions(found, load_model(recogniser).emissions(clips), tolerance)


def test_cuda_scores_as_the_cpu_does(recogniser, transcribed):
    found, expected = (
        evaluate(str(recogniser), str(transcribed), None, x, precision="fp32")[0] for x in ("cuda", "cpu")
    )
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4) and found["cer"] == expected["cer"]


@pytest.mark.parametrize("kind", ["hubert, switched", "wavlm", "mms", "w2v-bert, adapter", "omnilingual"])
def test_each_family_is_fine_tuned_on_cuda_as_on_the_cpu(kind, transcribed, tmp_path):
    save_recogniser(kind, source := tmp_path / "source")
    for device in ("cuda", "cpu"):
        settings = (f"device={device}", "train.precision=fp32", "model.attention_dropout=0")
        run("ctc_1h", source, transcribed, tmp_path / device, *settings)
    losses = [[line["loss"] for line in training_numbers(tmp_path / name)] for name in ("cuda", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
