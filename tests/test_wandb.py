"""Weights & Biases, offline: conftest.py sees to that."""

import json
import struct
import sys

from tests.helpers import CTC, command, ctc_config, train_arguments, train_until
from w2v_xla import train
from w2v_xla.cli import train as train_command
from w2v_xla.training.run_folder import read_metrics


def records(path):
    """Of an offline run's file. After 7 bytes it is a LevelDB log, of one block while it is short."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place = path.read_bytes(), 7
    while place < len(content):
        _checksum, size, kind = struct.unpack_from("<IHB", content, place)
        assert kind == 1  # A whole record.
        place += 7 + size
        yield Record.FromString(content[place - size : place])


def test_a_resumed_run_sends_its_metrics_and_settings_under_one_id(transcribed, tmp_path):
    config = ctc_config(transcribed, tmp_path, "train.wandb_project=speech")
    train_until(3, config)
    train(config)
    found = [record for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for record in records(path)]
    runs = {(record.run.project, record.run.run_id) for record in found if record.HasField("run")}
    assert runs == {("speech", (tmp_path / "wandb_id").read_text())}
    sent = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    lines = read_metrics(str(tmp_path))
    assert [(row["update"], row.get("train/loss", row.get("valid/wer"))) for row in sent] == [
        (line["update"], line.get("wer", line["loss"])) for line in lines
    ]
    assert "ctc.freeze_updates" in "".join(map(str, found))


def test_without_the_extra_the_install_command_is_given(transcribed, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    status, printed = command(capsys, train_command, *train_arguments(transcribed, tmp_path, "train.wandb_project=a"))
    assert status == 2 and "pip install '.[wandb]'" in printed


def test_its_failure_does_not_stop_the_run(transcribed, tmp_path, capsys):
    arguments = train_arguments(transcribed, tmp_path, *CTC, "train.wandb_project=no/such?name")
    status, printed = command(capsys, train_command, *arguments)
    assert status == 0 and "Weights & Biases failed, and the run goes on" in printed
