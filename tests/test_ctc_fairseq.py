"""Fine-tuning beside fairseq's: its recipes, its step, and its checkpoints in both directions."""

import dataclasses
import json
import subprocess

import numpy as np
import pytest
import torch

from tests.helpers import (
    DEVICES,
    LAYER_NORM,
    ROOT,
    assert_tensors_agree,
    command,
    ctc_config,
    made_up_texts,
    make_learner,
    run_config,
    snapshot,
    waveform,
    weights_of,
)
from w2v_xla import W2vError, convert_model, load_config, load_model, train
from w2v_xla.batch import EMPTY_SLOT
from w2v_xla.cli import manifest
from w2v_xla.cli import train as train_command
from w2v_xla.config import differences, with_settings
from w2v_xla.convert import inert_pickle, torch_zip
from w2v_xla.convert.names import fairseq_name
from w2v_xla.data.collater import Row
from w2v_xla.training.optimizer import learning_rate
from w2v_xla.training.start import architecture_from

TOLERANCE = 1e-4
RECIPE = {
    "task": {"_name": "audio_finetuning", "data": ".", "labels": "ltr"},
    "dataset": {"max_tokens": 16_000},
    "distributed_training": {"distributed_world_size": 1},
    "checkpoint": {"best_checkpoint_metric": "wer"},
    "criterion": {"_name": "ctc", "zero_infinity": True},
    "optimization": {"lr": [0.005], "max_update": 10, "sentence_avg": True, "clip_norm": 20.0},
    # With a smaller epsilon, Adam's first step blows up the rounding of a gradient near 0, and the two runs part.
    "optimizer": {"_name": "adam", "adam_betas": "(0.9,0.98)", "adam_eps": 1e-3, "weight_decay": 0.01},
    "lr_scheduler": {"_name": "tri_stage", "phase_ratio": [0.2, 0.3, 0.5], "final_lr_scale": 0.05},
    "model": {
        **{"_name": "wav2vec_ctc", "w2v_path": "pretrained.pt", "freeze_finetune_updates": 3, "apply_mask": True},
        **{"mask_prob": 0.3, "mask_length": 3, "mask_channel_prob": 0.3, "mask_channel_length": 2},
    },
}


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps(RECIPE))
    return tmp_path / "recipe.json"


def test_a_recipe_fine_tunes_on_a_manifest_of_letters(recipe, transcribed, trained_run, tmp_path, capsys):
    manifest.main([str(transcribed), "--out", str(tmp_path / "lists"), "--pack"])
    for words in (tmp_path / "lists").glob("*.wrd"):
        lines = [" ".join(f"{line} ".replace(" ", "|")) for line in words.read_text().splitlines()]
        words.rename(words.with_suffix(".ltr")).write_text("\n".join(lines))
    arguments = ["--config", recipe, f"task.data={tmp_path / 'lists'}", f"run_dir={tmp_path / 'run'}", "device=cpu"]
    status, printed = command(capsys, train_command, *arguments, "model.w2v_path=???")
    assert status == 2 and "model.w2v_path is ???" in printed and "--init-from" in printed
    status, printed = command(capsys, train_command, *arguments, f"model.w2v_path={trained_run}")
    assert status == 0, printed
    config = load_model(tmp_path / "run", best=True).config
    assert "WER" in printed and config.ctc.alphabet == sorted(" 'abcéжю")
    assert (config.ctc.freeze_updates, config.model.feature_grad_mult, config.model.dropout) == (3, 0, 0)


@pytest.mark.parametrize(
    "override",
    [
        "model._name=wav2vec_seq2seq",
        "task.labels=bpe",
        "model.blank_weight=1",
        "model.no_pretrained_weights=true",
        "criterion.post_process=sentencepiece",
        "lr_scheduler._name=cosine",
        "checkpoint.best_checkpoint_metric=bleu",
        "model.freeze_finetune_update=1",
    ],
)
def test_a_key_that_would_change_training_is_refused_by_name(recipe, override):
    with pytest.raises(W2vError, match=override.partition("=")[0]):
        load_config(recipe, [override])


def test_other_keys_are_followed_or_announced(recipe, caplog):
    load_config(recipe)
    assert "WARNING" not in caplog.text
    stages = ["lr_scheduler.phase_ratio=null", "lr_scheduler.warmup_steps=2", "lr_scheduler.decay_steps=1"]
    others = ["model.apply_mask=null", "criterion.wer_kenlm_model=lm.bin", "optimization.sentence_avg=null"]
    config = load_config(recipe, [*stages, *others, "checkpoint.best_checkpoint_metric=uer"])
    assert [learning_rate(config, done) / 0.005 for done in range(5)] == pytest.approx([0.01, 0.505, 1, 0.05, 0.05])
    assert (config.masking.mask_prob, config.masking.mask_channel_prob, config.ctc.best_by) == (0, 0, "cer")
    assert "decodes greedily" in caplog.text and "sentence_avg=False is not followed" in caplog.text


@pytest.mark.slow
def test_fairseqs_own_recipes_load_and_the_presets_are_theirs(fairseq_python):
    (folder,) = fairseq_python.parents[1].glob("lib/*/site-packages/fairseq/examples/wav2vec/config/finetuning")
    assert [load_config(path).objective for path in folder.glob("*.yaml")] == ["ctc"] * 10
    ours = ("device", "run_dir", "data.num_", "data.max_samples", "train.log_every", "train.device_", "checkpoint.")
    unused = ("model.dropout_features", "optimizer.warmup_updates")
    for size in ("10m", "1h", "10h", "100h"):
        configs = load_config(folder / f"base_{size}.yaml"), load_config(f"ctc_{size}")
        assert [key for key in differences(*configs) if not key.startswith((*ours, *unused, "ctc.freeze_"))] == []
        assert len({config.ctc.frozen_updates(config.train.max_updates) for config in configs}) == 1


def test_a_recogniser_without_w2v_args_is_read_by_its_shapes(recogniser, tmp_path):
    convert_model(recogniser, path := tmp_path / "model.pt", "fairseq")
    saved = torch.load(path)
    del saved["cfg"]["model"]["w2v_args"]
    torch.save(saved, path)
    with pytest.raises(W2vError, match=r"does not record model\.encoder_attention_heads, .*layer_norm_first"):
        load_model(path)
    right = load_model(recogniser)
    keys = ("encoder_attention_heads", "conv_feature_layers", "layer_norm_first")
    told = load_model(path, overrides=[f"model.{key}={getattr(right.config.model, key)}" for key in keys])
    assert told.transcribe(waveform(3000)) == right.transcribe(waveform(3000))


def test_an_old_checkpoint_takes_its_dictionary_from_beside_it(recogniser, tmp_path):
    convert_model(recogniser, tmp_path / "new.pt", "fairseq")
    saved = inert_pickle.load(str(tmp_path / "new.pt"))
    symbols = (tmp_path / "dict.ltr.txt").read_text().split()[::2]
    del saved["w2v_xla"]
    (tmp_path / "dict.ltr.txt").unlink()
    with open(tmp_path / "old.pt", "wb") as file:
        torch_zip.save(saved, file)
    with pytest.raises(W2vError, match=r"put its dict\.ltr\.txt beside it"):
        load_model(tmp_path / "old.pt").transcribe(waveform(3000))
    (tmp_path / "dict.ltr.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols[1:]))
    with pytest.raises(W2vError, match="another model's dictionary"):
        convert_model(recogniser, tmp_path / "again.pt", "fairseq")
    with pytest.raises(W2vError, match="it has 12 outputs"):
        convert_model(tmp_path / "old.pt", tmp_path / "hf", "hf")
    (tmp_path / "dict.ltr.txt").write_text("".join(f"{symbol} 1\r\n" for symbol in symbols), encoding="utf-8-sig")
    heard = [load_model(model).transcribe(waveform(3000)) for model in (recogniser, *tmp_path.glob("*.pt"))]
    assert heard[0].words and heard == [heard[0]] * 3


def batches():
    """With padding, repeated letters, and in the last row a text that its clip is too short for."""
    lengths = torch.tensor([3000, 2100, 1500, 1000])
    for update in range(10):
        clips = [torch.from_numpy(waveform(int(length), 4 * update + row)) for row, length in enumerate(lengths)]
        yield torch.nn.utils.rnn.pad_sequence(clips, True), lengths, [*made_up_texts(3, update), "aab" * 4]


@pytest.fixture(scope="module")
def tuned(fairseq_python, corpus, transcribed, tmp_path_factory):
    """The model has layer norms, as fairseq's group norm would see the padding."""
    folder = tmp_path_factory.mktemp("tuned")
    train(run_config(corpus, folder / "pretrained", *LAYER_NORM))
    train(ctc_config(transcribed, folder / "ours", f"init_from={folder / 'pretrained'}"))
    convert_model(folder / "pretrained", folder / "pretrained.pt", "fairseq")
    convert_model(folder / "ours", folder / "export/ours.pt", "fairseq")
    (folder / "recipe.json").write_text(json.dumps(RECIPE))
    (folder / "dict.ltr.txt").write_text("".join(f"{letter} 1\n" for letter in "|abcéжю'"))
    torch.save(list(batches()), folder / "batches.pt")
    subprocess.run([fairseq_python, "-m", "tests.reference.fine_tune", folder], cwd=ROOT, check=True)
    (folder / "dict.ltr.txt").unlink()
    return folder, torch.load(folder / "notes.pt")


@pytest.mark.slow
@DEVICES
def test_losses_gradients_and_weights_are_fairseqs_frozen_and_not(tuned, device):
    folder, notes = tuned
    start = load_model(folder / "initial.pt").config
    config = load_config(folder / "recipe.json")
    config = with_settings(config, architecture_from(start, config))
    config = with_settings(config, {"ctc.alphabet": start.ctc.alphabet})
    learner = make_learner(config, device, weights_of(folder / "initial.pt"))
    names = [name for name, weight in learner.state.items() if weight.requires_grad]
    for update, ((waveforms, lengths, texts), step) in enumerate(zip(batches(), notes["steps"], strict=True)):
        rows = [Row(x[:n].numpy(), np.random.default_rng(0), text) for x, n, text in zip(waveforms, lengths, texts)]
        frames = torch.arange(step["mask"].shape[1], dtype=torch.int32)
        masks = {"masked_frames": torch.where(step["mask"], frames, EMPTY_SLOT), "channel_mask": step["channel_mask"]}
        batch = dataclasses.replace(learner.objective.collater()(rows, waveforms.shape[1]), **masks)
        learner.freeze(learner.objective.is_frozen(update))
        learner.accumulate(learner.backend.put_batch(batch), learner.schedule(update))
        totals, *gradients = learner.backend.fetch([learner.totals, *learner.gradients.values()])
        assert float(totals[0]) == pytest.approx(step["loss"], rel=TOLERANCE)
        theirs = {name.removeprefix("w2v_encoder.w2v_model."): value for name, value in step["gradients"].items()}
        ours = {name: gradient for name, gradient in zip(names, gradients) if update >= 3 or gradient.any()}
        assert len(ours) == len(theirs) == (2 if update < 3 else len(names))
        assert_tensors_agree(ours, {name: theirs[fairseq_name(name, config.model)] for name in ours}, TOLERANCE)
        learner.update(learner.schedule(update))
    assert_tensors_agree(snapshot(learner).model, weights_of(folder / "tuned.pt"), TOLERANCE)


@pytest.mark.slow
def test_each_tool_hears_the_same_with_the_others_checkpoint(tuned):
    folder, notes = tuned
    clip = list(batches())[-1][0][0]
    assert load_model(folder / "tuned.pt").transcribe(clip).text.split() == notes["words"]["tuned.pt"] != []
    assert load_model(folder / "ours").transcribe(clip).text.split() == notes["words"]["ours.pt"] != []


@pytest.mark.slow
def test_a_recipe_with_every_key_of_fairseqs_schema_written_out_means_the_same(tuned):
    same = ["run_dir=run", "dataset.num_workers=1", "dataset.validate_interval_updates=0"]
    same += ["checkpoint.save_interval_updates=0", "model.require_same_masks=true"]
    assert (
        differences(load_config(tuned[0] / "whole.yaml", same[:1]), load_config(tuned[0] / "recipe.json", same)) == {}
    )
