import re
import shutil

import numpy as np
import pytest
import torch

from scripts.config_tables import with_tables
from tests.helpers import ROOT, finish, micro, start_python, train_arguments, write_corpus
from w2v_xla import W2vError, load_config, load_model, train
from w2v_xla.backends import select
from w2v_xla.checkpoint.format import read_checkpoint, write_index
from w2v_xla.cli import train as train_command
from w2v_xla.config.conv_notation import parse_conv_layers
from w2v_xla.config.limits import rough_parameters
from w2v_xla.config.parts import STACKS
from w2v_xla.config.presets import presets
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.layout import Layout
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import TableBuilder
from w2v_xla.report.page import render_report
from w2v_xla.training.start import starting_point


def load(tmp_path, text, *overrides):
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    return load_config(tmp_path / "mine.yaml", overrides)


def test_exponents_crlf_and_a_byte_order_mark(tmp_path):
    config = load(tmp_path, "\ufeffoptimizer:\r\n  lr: 5e-4\r\ntrain:\r\n  max_updates: 4e5\r\n", "optimizer.eps=1e-7")
    assert (config.optimizer.lr, config.train.max_updates, config.optimizer.eps) == (5e-4, 400_000, 1e-7)


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model:\n  encoder_layer: 3",
            "unknown key model.encoder_layer. The nearest valid one is model.encoder_layers",
        ),
        ("model:\n  mask_prob: 0.5", "The nearest valid one is masking.mask_prob"),
        ("train:\n  max_updates: many", "train.max_updates must be a whole number"),
        ("train:\n  max_updates: 2.5", "train.max_updates must be a whole number"),
        ("train:\n\tseed: 2", "line 2.*no tabs"),
        ("train:\n  seed:\u00a02\n  log_every: 1", "line 2 has a no-break space"),
        ("train: {seed: 1}\ntrain: {seed: 2}", "duplicate key"),
        ("data: {fit: padd}", r"data.fit must be one of pad, crop \(nearest: pad\)"),
        ("optimizer: {lr: .nan}", "optimizer.lr must be at least 0"),
        ("model: {encoder_attention_heads: 7}", "must be a divisor of model.encoder_embed_dim"),
        ("run_dir: ${oc.env:HOME}", "Placeholders are not filled in"),
        ("run_dir: !!python/object/apply:os.getcwd []", "line 1"),
        ("- a list", "is not a config"),
        (ALIASES, "Check its YAML aliases"),
        ("#" * 300_000, "over 256 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_names_the_file_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(W2vError, match=rf"mine\.yaml.*{message}"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "text", ["__import__('os').getcwd()", "[(512,10)]", "[(1,1,1)] * 10**9", "[(1,1,1)] * 9999999999", "[(8,0,1)]", ""]
)
def test_conv_layers_are_parsed_and_never_evaluated(text):
    with pytest.raises(W2vError, match="conv_feature_layers must be"):
        parse_conv_layers(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.data=lists", "task.data is a key of fairseq's.*nearest valid one is data.train"),
        ("optimization.max_update=5", "nearest valid one is train.max_updates"),
        ("lr_scheduler._name=cosine", "cosine is not supported; w2v_xla implements only polynomial_decay"),
        ("common.fp16=true", "It has no counterpart here"),
        ("data.shuffle=true", "unknown key data.shuffle. docs/configuration.md lists"),
        ("device=gpu0", "one of auto, tpu, xla, cuda, cpu; got"),
    ],
)
def test_no_suggestion_is_far_fetched(override, message):
    with pytest.raises(W2vError, match=message):
        load_config("tpu_base", [override])


STAGES = "optimizer.phase_ratio=[0.1,0.4,0.5]"


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("# Nothing yet.", [], "holds no settings.*--config tpu_base"),
        ("optimizer: {phase_ratio: [0.1, 0.4, 0.5]}", ["optimizer.warmup_updates=5"], "warmup_updates has no effect"),
        ("optimizer: {phase_ratio: [0.1, 0.4, 0.5], power: 2}", [], "power has no effect.*phase_ratio=null"),
        ("optimizer: {lr: 1}", [STAGES, "optimizer.end_lr=0.1"], "end_lr has no effect"),
    ],
)
def test_a_config_that_would_train_something_else_stops_a_new_run(text, overrides, message, tmp_path):
    with pytest.raises(W2vError, match=message):
        starting_point(load(tmp_path, text, *overrides), None, Layout())


def test_stages_on_the_command_line_replace_a_presets_schedule():
    assert starting_point(load_config("tiny", [STAGES]), None, Layout())[0].optimizer.phase_ratio == [0.1, 0.4, 0.5]


def test_a_choice_in_capitals_is_taken_as_meant():
    config = load_config("tiny", ["device=CPU", "train.precision=BF16"])
    assert (config.device, config.train.precision) == ("cpu", "bf16")


TOO_LARGE = [
    *("train.batch_seconds=1e12", "model.encoder_embed_dim=1000000", "model.encoder_layers=100000"),
    *("model.latent_vars=1e10", "train.max_updates=1e30", "data.num_workers=10000", "masking.mask_length=1e30"),
    *("train.device_batch_seconds=1e-9", "model.conv_feature_layers=[(1000000,10,5)]", "optimizer.warmup_updates=1e40"),
    "model.encoder_layers=500 model.encoder_embed_dim=16384",
    "model.encoder_layers=4 model.encoder_embed_dim=16384 model.encoder_ffn_embed_dim=65536",
    "train.batch_seconds=1e6 train.device_batch_seconds=1e4 data.max_samples=1000",
]
UNDER_A_CAP = """
import os, resource, signal, sys
import w2v_xla.api
from w2v_xla.cli.train import main
held = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30,) * 2)
os.fork, sysconf = None, os.sysconf
os.sysconf = lambda name: 2**22 if name == "SC_PHYS_PAGES" else sysconf(name)
for case in sys.argv[1].split(";"):
    signal.alarm(60)
    print("status", main([*sys.argv[2:], *case.split()]), file=sys.stderr)
"""


def test_sizes_beyond_the_limits_are_refused_within_a_gigabyte_and_a_minute(corpus, tmp_path):
    output = finish(start_python("-c", UNDER_A_CAP, ";".join(TOO_LARGE), *train_arguments(corpus, tmp_path)))
    assert re.findall("status (.*)", output) == ["2"] * len(TOO_LARGE)
    assert len(re.findall("error: .*(the limit|this machine's memory)", output)) == len(TOO_LARGE)


def test_the_largest_real_model_is_within_the_limits():
    sizes = ["model.encoder_layers=128", "model.encoder_embed_dim=2048", "model.encoder_ffn_embed_dim=8192"]
    config = load_config("tpu_large", [*sizes, "train.batch_seconds=75000", "data.num_workers=240"])
    assert 6.4e9 < rough_parameters(config.model) < 7e9


def test_whatever_a_run_stores_it_reads_again(tmp_path, monkeypatch):
    monkeypatch.setenv("W2V_DATA", str(write_corpus(tmp_path / "d${x}", 4)))
    config = micro("train.max_updates=2")
    config.run_dir, config.optimizer.betas, config.train.seed = tmp_path / "???\\${", (0.9, 0.9), np.int64(3)
    train(config)
    config.train.max_updates = 4.0
    assert train(config).update == 4 and load_model(config.run_dir).config.data.train == str(tmp_path / "d${x}")
    assert "d${x}" in render_report(str(config.run_dir))


def test_presets_by_name_and_data_from_the_environment(monkeypatch):
    assert load_config("tpu_base") == load_config(ROOT / "configs/tpu_base.yaml")
    monkeypatch.setenv("W2V_DATA", "/from/environment")
    assert load_config("tpu_base").data.train == "/from/environment"
    assert load_config("tpu_base", ["data.train=2024"]).data.train == "2024"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "tpu_base"], "This machine has no TPU"),
        (["--config", "tpu_base", "--device", "cuda"], "sees no GPU"),
        (["--config", "tpu_base", "--device", "cpu"], "No training data. Add data.train=PATH"),
        (["--config", "tiny", "--device", "cpu", "data.train=nowhere"], "There is no nowhere"),
        (["--config", "tiny", "seed"], "Write key=value"),
        (["--config", "huge"], "a preset: continue_base, continue_large, ctc_100h, ctc_10h"),
    ],
)
def test_a_command_that_cannot_run_says_why_in_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(select, "has_tpu", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert train_command.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_mismatched_torch_xla_is_refused(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("w2v_xla.backends.select.installed_version", {"torch_xla": "2.1.0"}.get)
    assert train_command.main(train_arguments(corpus, tmp_path, "--device=xla")) == 2
    assert "torch_xla 2.1.0 does not work with torch" in capsys.readouterr().err


def test_the_manual_has_each_key_as_it_is_declared():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert with_tables(manual) == manual, "run: python -m scripts.config_tables docs/configuration.md"
    assert with_tables(manual.replace("Frames in a span", "Span")) == manual
    keys = {key for stack in STACKS for key in load_config("data2vec_base", [f"model.stack={stack}"]).flat()}
    assert len(re.findall(r"^\| `\w+` \|", manual, re.MULTILINE)) == len(keys)


@pytest.mark.parametrize("key", ["seed", "optimizer.learning_rate", "data.path", "ctc.section", "data2vec.decay"])
def test_assignment_to_unknown_attribute_names_the_key(key):
    config = load_config("data2vec_base")
    section, _, name = key.rpartition(".")
    with pytest.raises(W2vError, match=re.escape(key)):
        setattr(getattr(config, section) if section else config, name, 7)


@pytest.mark.parametrize(
    "override",
    [
        *("checkpoint.keep_best=3", "train.compile='2'", "train.seed=true", "optimizer.lr=yes", "train.seed=1.5"),
        *("train.max_updates=0100", "checkpoint.every_minutes=1:30", "checkpoint.keep_updates=[010]"),
    ],
)
def test_value_is_not_coerced_to_another_meaning(override):
    with pytest.raises(W2vError, match=override.partition("=")[0]):
        load_config("tiny", [override])


def test_text_in_yaml_stays_as_written(tmp_path):
    config = load(tmp_path, "run_dir: 007\nctc: {language: no}\ndata: {train: 1.10}")
    assert (config.run_dir, config.ctc.language, config.data.train) == ("007", "no", "1.10")
    config.run_dir, config.ctc.language = tmp_path, False
    with pytest.raises(W2vError, match=r"ctc\.language"):
        train(config)


def test_key_that_is_set_under_two_spellings_is_rejected(tmp_path):
    with pytest.raises(W2vError, match=r"train\.seed"):
        load(tmp_path, "train.seed: 1\ntrain: {seed: 2}")
    with pytest.raises(W2vError, match=r"common\.seed and train\.seed"):
        load_config(ROOT / "benchmarks/small_recipe.yaml", ["common.seed=1", "train.seed=2"])


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        ("--config other", ("tiny", "other")),
        ("--device cpu --dev=cuda", ("cpu", "cuda")),
        ("data.train=a --device cpu +data.train=b", ("data.train=a", "data.train=b")),
        ("--init-from a init_from=b", ("--init-from a", "init_from=b")),
    ],
)
def test_two_values_for_one_flag_or_key_are_rejected(arguments, values, capsys):
    with pytest.raises(SystemExit, match="2"):
        train_command.main(["--config", "tiny", *arguments.split()])
    message = capsys.readouterr().err.splitlines()[-1]
    assert all(value in message for value in values)


@pytest.mark.parametrize("preset", presets())
def test_preset_has_a_bucket_for_its_longest_clip(preset):
    preset_config, builder = load_config(preset), TableBuilder("corpus", "/corpus")
    builder.add("longest.wav", preset_config.data.max_samples)
    for device_count in (1, 8):
        config, _ = starting_point(preset_config, None, Layout(device_count), only_planned=True)
        (bucket,) = make_buckets(Mixture([builder.build()]), config, config.data.num_buckets)
        assert bucket.rows >= 1 and bucket.samples == config.data.max_samples


def test_run_of_unregistered_objective_names_it(trained_run, tmp_path):
    for directory in shutil.copytree(trained_run, tmp_path / "run").glob("checkpoints/*"):
        checkpoint = read_checkpoint(str(directory), parts=())
        checkpoint.config.objective = "distil"
        write_index(str(directory), checkpoint.config, checkpoint.progress, {})
    with pytest.raises(W2vError, match=r"objective.*'distil'") as raised:
        load_model(tmp_path / "run")
    assert "damaged" not in str(raised.value)
