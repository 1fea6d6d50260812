"""What programs may rely on. A release may add to these lists, and may neither drop nor change an entry."""

import dataclasses
import importlib.metadata
import inspect
import json
import re

import pytest
import safetensors

import w2v_xla
from tests.helpers import ROOT, finish, start_python

FUNCTIONS = {
    "convert_model": "(source, destination, to, *, ema=False, best=False, overrides=())",
    "index_put": "(tensor, mask, value)",
    "load_config": "(source, overrides=())",
    "load_model": "(source, *, device='cpu', ema=False, best=False, overrides=(), precision='fp32')",
    "train": "(config, *, xla_metrics_debug=False)",
}
CLASSES = {"Alignment", "Config", "PretrainedModel", "TrainResult", "Transcript", "Utterance", "W2vError", "Word"}
MODEL_METHODS = {
    "align": "(path, text)",
    "emissions": "(waveforms, sample_rate=None)",
    "features": "(waveform, sample_rate=None, *, layer=-1)",
    "features_of_file": "(path, *, layer=-1)",
    "stream_file": "(path, layers)",
    "transcribe": "(waveform, sample_rate=None, *, lm=None)",
    "transcribe_file": "(path, *, lm=None)",
}
# The words of each command's usage line.
COMMANDS = {
    "w2v-train": "--config CONFIG --device auto tpu xla cuda cpu --init-from MODEL --xla-metrics-debug key=value",
    "w2v-manifest": "SOURCE --check MANIFEST --out DIR --valid-fraction F --sample-rate SAMPLE_RATE --force "
    "--skip-missing --vad --pack --train --valid --test --text-suffix SUFFIX --tier NAME --valid-by recording "
    "speaker time --reviewed PATH",
    "w2v-plan": "--config CONFIG --init-from MODEL --tpu SLICE --devices N --all-buckets --json key=value",
    "w2v-convert": "MODEL DEST --ema --best --to hf fairseq key=value",
    "w2v-eval": "MODEL --ema --best --device auto tpu xla cuda cpu --data PATH --labels TSV --json key=value "
    "--split train valid test --precision fp32 bf16 fp16 --lm LM --out DIR",
    "w2v-features": "MODEL AUDIO --ema --best --device auto tpu xla cuda cpu --out DIR --layer N key=value "
    "--precision fp32 bf16 fp16",
    "w2v-transcribe": "MODEL AUDIO --ema --best --device auto tpu xla cuda cpu --json --precision fp32 bf16 fp16 "
    "--out DIR --format txt srt vtt eaf textgrid listing --lm LM --min-confidence P",
    "w2v-align": "MODEL AUDIO TEXT --ema --best --device auto tpu xla cuda cpu --precision fp32 bf16 fp16 --out DIR "
    "--format txt srt vtt eaf textgrid listing --max-unaligned FRACTION",
    "w2v-lm": "MODEL TEXT --ema --best --device auto tpu xla cuda cpu --precision fp32 bf16 fp16 "
    "--out DIR --data VALID",
    "w2v-check": "--device auto tpu xla cuda cpu --json key=value",
    "w2v-report": "RUN_DIR --out FILE",
}
CONFIG_KEYS = {
    "": "device run_dir init_from objective",
    "ctc.": """freeze_updates final_dropout alphabet new_head plain_text best_by freeze_fraction labels lower_case
        drop_punctuation keep language text_rules favour_blank adapters_only""",
    "data.": """train valid sample_rate min_samples max_samples normalize num_buckets fit num_workers max_bad_fraction
        skip_missing sampling_alpha weights max_left_out_fraction speed_perturbation""",
    "masking.": """mask_prob mask_length mask_selection mask_other no_mask_overlap mask_min_space require_same_masks
        mask_channel_prob mask_channel_length mask_channel_selection mask_channel_other no_mask_channel_overlap
        mask_channel_min_space""",
    "model.": """front_end stack
        extractor_mode conv_feature_layers conv_bias feature_grad_mult project_equal_widths conv_pos
        conv_pos_groups encoder_layers encoder_embed_dim encoder_ffn_embed_dim encoder_attention_heads layer_norm_first
        checkpoint_activations encoder_layerdrop dropout attention_dropout activation_dropout dropout_input
        dropout_features final_dim latent_vars latent_groups latent_dim latent_temp logit_temp num_negatives
        cross_sample_negatives codebook_negatives negatives_from_everywhere quantize_targets quantize_input
        target_glu licence transformers_attributes""",
    "loss.": "diversity_weight feature_penalty_weight",
    "optimizer.": """lr warmup_updates decay_updates end_lr power betas eps weight_decay clip_norm ema_decay shard_state
        phase_ratio init_lr_scale final_lr_scale decay_biases_and_norms""",
    "train.": """seed max_updates batch_seconds device_batch_seconds precision log_every validate_every compile
        on_recompile compile_cache peer_timeout_seconds storage_timeout_seconds shard_weights wandb_project
        batches_per_step faster_attention profile_at""",
    "checkpoint.": "every_updates every_minutes keep_last keep_every_updates keep_updates keep_best",
    "health.": "stop collapse_updates chance_updates max_skipped_in_a_row",
}
DATA2VEC_KEYS = """masks target_layers teacher_decay teacher_decay_updates decoder_layers decoder_kernel decoder_dim
    decoder_dropout"""
LOSS_KEYS = (
    "loss contrastive_loss diversity_loss feature_penalty accuracy code_perplexity prob_perplexity masked_frames"
)
METRIC_KEYS = {
    "train": f"""update split {LOSS_KEYS} grad_norm padding_fraction lr temperature audio_seconds_per_second
        skipped_updates bad_files compilations fallbacks compile_seconds data_wait_seconds save_seconds
        validation_seconds seconds warnings""",
    "valid": f"update split {LOSS_KEYS} clips corpora missing_clips",
}
CTC_KEYS = "loss letter_loss blank_fraction clips"
CTC_METRIC_KEYS = {
    "train": METRIC_KEYS["train"].replace(LOSS_KEYS, CTC_KEYS).replace("temperature", ""),
    "valid": f"update split {CTC_KEYS} wer cer words corpora examples missing_clips clips_without_loss",
}
JSON_KEYS = {
    "w2v-eval": f"""{LOSS_KEYS} clips corpora settings chance_loss chance_accuracy split missing missing_clips precision
        trained_on""",
    "w2v-plan": """parameters devices precision accumulation_steps data buckets other_bucket_counts graphs
        flops_per_update memory_bytes corpora""",
    "run.json": """device devices processes precision accumulation_steps parameters data corpora valid_clips buckets
        config""",
}
INDEX_KEYS = "format files progress config crc32"
PROGRESS_KEYS = """update corpus interval streaks bad_files best_update best_loss start_loss validation validation_due
    kept unreadable unused transcripts release"""


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def installed_commands():
    return {entry.name: entry for entry in importlib.metadata.distribution("w2v_xla").entry_points}


def test_names(trained_run):
    assert set(w2v_xla.__all__) == FUNCTIONS.keys() | CLASSES <= set(dir(w2v_xla))
    assert {name: signature(getattr(w2v_xla, name)) for name in FUNCTIONS} == FUNCTIONS
    assert all(inspect.isclass(getattr(w2v_xla, name)) for name in CLASSES) and not hasattr(w2v_xla, "trian")
    assert [field.name for field in dataclasses.fields(w2v_xla.TrainResult)] == ["run_dir", "update", "finished"]
    model = w2v_xla.load_model(trained_run)
    assert {name: signature(getattr(model, name)) for name in MODEL_METHODS} == MODEL_METHODS
    assert isinstance(model.config, w2v_xla.Config) and model.module.state_dict()


def test_the_version_is_the_changelogs_newest():
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == version


def test_commands_and_flags(capsys):
    found = {}
    for name, entry in installed_commands().items():
        with pytest.raises(SystemExit, match="0"):
            entry.load()(["--help"])
        usage = capsys.readouterr().out.partition("\n\n")[0]
        found[name] = set(re.findall(r"[\w=-]+", usage)) - {"usage", name, "-h"}
    assert found == {name: set(words.split()) for name, words in COMMANDS.items()}


def test_config_keys():
    keys = {section + name for section, names in CONFIG_KEYS.items() for name in names.split()}
    assert w2v_xla.Config().flat().keys() == keys
    added = w2v_xla.load_config("data2vec_base").flat().keys() - keys
    assert added == {f"data2vec.{name}" for name in DATA2VEC_KEYS.split()}


def test_metric_keys(trained_run, recogniser):
    for run, expected in ((trained_run, METRIC_KEYS), (recogniser, CTC_METRIC_KEYS)):
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        found = {(line["split"], frozenset(line)) for line in lines}
        assert found == {(split, frozenset(keys.split())) for split, keys in expected.items()}


def test_keys_of_json(trained_run, valid_corpus, capsys):
    found = {"run.json": json.loads((trained_run / "run.json").read_text())}
    for name, arguments in {
        "w2v-eval": [trained_run, "--data", valid_corpus, "--device", "cpu"],
        "w2v-plan": ["--config", ROOT / "tests/micro.yaml"],
    }.items():
        assert installed_commands()[name].load()([*map(str, arguments), "--json"]) == 0
        found[name] = json.loads(capsys.readouterr().out)
    assert {name: set(keys) for name, keys in found.items()} == {n: set(keys.split()) for n, keys in JSON_KEYS.items()}


def test_checkpoints_have_format_3(trained_run):
    def layout(checkpoint):
        shapes = {}
        for path in checkpoint.glob("*.safetensors"):
            with safetensors.safe_open(path, "numpy") as file:
                shapes |= {(path.name, name): file.get_tensor(name).shape for name in file.keys()}  # noqa: SIM118
        return shapes

    ours, released = trained_run / "checkpoints/000000006", ROOT / "tests/format_3/checkpoints/000000003"
    assert layout(ours) == layout(released) != {}
    index = json.loads((ours / "checkpoint.json").read_text())
    assert (index["format"], set(index)) == (3, set(INDEX_KEYS.split()))
    assert set(index["progress"]) == set(PROGRESS_KEYS.split())


ASK_FOR_HELP = """
import contextlib, importlib.metadata, sys
for entry in importlib.metadata.distribution("w2v_xla").entry_points:
    for flag in ("--help", "--no-such-flag"):
        with contextlib.suppress(SystemExit):
            entry.load()([flag])
        assert not {"torch", "omegaconf"} & sys.modules.keys(), entry.name
"""


def test_help_and_a_mistyped_flag_do_not_wait_for_torch():
    output = finish(start_python("-c", ASK_FOR_HELP))
    assert output.count("show this help") == output.count(": error: ") == len(COMMANDS)


def test_every_command_rejects_a_repeated_flag(capsys):
    flags = {"w2v-manifest": "--out", "w2v-report": "--out", "w2v-plan": "--config", "w2v-convert": "--to"}
    for name, entry in installed_commands().items():
        flag = flags.get(name, "--device")
        first, second = ("hf", "fairseq") if flag == "--to" else ("cpu", "cuda")
        with pytest.raises(SystemExit, match="2"):
            entry.load()([flag, first, flag, second])
        assert re.search(f"{flag}.*'{first}'.*'{second}'", capsys.readouterr().err.splitlines()[-1]), name
