"""Storage that fails, and files that change under a run."""

import contextlib
import errno
import io
import os
import shutil
import signal
import threading
import time

import pytest
import soundfile

from tests.helpers import (
    after_update,
    assert_same_run,
    command,
    contents,
    run_config,
    train_arguments,
    train_until,
    waveform,
    write_corpus,
)
from tests.odd_audio import ODD_FILES
from w2v_xla import W2vError, retry, storage, train
from w2v_xla.checkpoint.series import newest_checkpoint, saved_updates
from w2v_xla.cli import manifest as manifest_command
from w2v_xla.cli import train as train_command
from w2v_xla.config import DataConfig
from w2v_xla.data import audio, scan, sources
from w2v_xla.data.decoders import source
from w2v_xla.data.reader import StepReader
from w2v_xla.errors import RunFailed
from w2v_xla.training.run_folder import read_metrics

LONG = ("train.max_updates=16", "train.storage_timeout_seconds=0.2")


@pytest.fixture
def folder(tmp_path):
    """Two speakers, and a manifest among them."""
    for speaker in (1, 2):
        write_corpus(tmp_path / f"audio/speaker{speaker}", 6, seed=speaker)
    manifest_command.main([str(tmp_path / "audio"), "--out", str(tmp_path / "lists"), "--valid-fraction", "0"])
    return tmp_path / "audio"


def unbroken(data, tmp_path, *settings):
    train(run_config(data, tmp_path / "unbroken", *LONG, *settings))
    return tmp_path / "unbroken"


@contextlib.contextmanager
def moved(*paths, leave_folder=False):
    for path in paths:
        path.rename(f"{path}.away")
        if leave_folder:
            path.mkdir()
    yield
    for path in paths:
        os.rename(f"{path}.away", path)


@contextlib.contextmanager
def failing_to_open(number):
    class Failing(io.FileIO):
        def __init__(self, path):
            raise OSError(number, os.strerror(number), path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source.io, "FileIO", Failing)
        yield


OUTAGES = {
    "the folder goes": lambda folder: moved(folder),
    "its disk is unmounted": lambda folder: moved(folder, leave_folder=True),
    "a subfolder goes": lambda folder: moved(folder / "speaker2"),
    "the files go and the folders stay": lambda folder: moved(*folder.glob("*/*.wav")),
    "input/output errors": lambda folder: failing_to_open(errno.EIO),
    "access is refused": lambda folder: failing_to_open(errno.EACCES),
}


@pytest.mark.slow
@pytest.mark.parametrize("outage", OUTAGES)
def test_a_lasting_outage_stops_the_run_with_a_checkpoint(outage, folder, tmp_path, monkeypatch, capsys):
    expected = unbroken(tmp_path / "lists", tmp_path)
    arguments = train_arguments(tmp_path / "lists", tmp_path / "run", *LONG)
    with contextlib.ExitStack() as away, monkeypatch.context() as patch:
        after_update(patch, 3, lambda: away.enter_context(OUTAGES[outage](folder)))
        status, printed = command(capsys, train_command, *arguments)
        (saved,) = saved_updates(str(tmp_path / "run"))
        assert status == 1 and "did not answer within 0.2 s" in printed and f"saved at update {saved}" in printed
        before = contents(tmp_path / "run")
        assert command(capsys, train_command, *arguments)[0] in (1, 2) and contents(tmp_path / "run") == before
    assert command(capsys, train_command, *arguments)[0] == 0
    assert_same_run(tmp_path / "run", expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_short_outage_is_waited_out(workers, folder, tmp_path, monkeypatch, caplog):
    expected, away = unbroken(folder, tmp_path), contextlib.ExitStack()
    after_update(monkeypatch, 2, lambda: away.enter_context(moved(folder)))
    monkeypatch.setattr(retry.log, "warning", lambda _: threading.Timer(0.2, away.close).start())
    train(
        run_config(folder, tmp_path / "run", *LONG, "train.storage_timeout_seconds=60", f"data.num_workers={workers}")
    )
    assert "The storage answers again" in caplog.text
    assert_same_run(tmp_path / "run", expected)


@pytest.mark.parametrize("ended_by", ["a signal", "the timeout"])
def test_a_read_that_never_returns_does_not_hold_the_run(ended_by, folder, tmp_path, monkeypatch):
    over = threading.Event()

    def hang(*_):
        if ended_by == "a signal":
            os.kill(os.getpid(), signal.SIGTERM)
        over.wait()

    monkeypatch.setattr(retry, "_GRACE_SECONDS", 0.05)
    after_update(monkeypatch, 3, lambda: monkeypatch.setattr(StepReader, "read", hang))
    if ended_by == "a signal":
        assert not train(run_config(folder, tmp_path / "run", *LONG)).finished
    else:
        after_update(monkeypatch, 3, lambda: monkeypatch.setattr(retry, "_SLOW_CALL_SECONDS", 0))
        with pytest.raises(RunFailed, match="has not returned"):
            train(run_config(folder, tmp_path / "run", *LONG))
    over.set()
    assert saved_updates(str(tmp_path / "run")) == [3]


@pytest.mark.parametrize("fault", ["403", "503"])
@pytest.mark.slow
def test_s3s_faults_stop_a_run_and_change_none_of_its_numbers(fault, s3, tmp_path, monkeypatch):
    local, url = write_corpus(tmp_path / "audio", 4), f"s3://speech/failing{fault}"
    for path in local.iterdir():
        storage.write_bytes(f"{url}/{path.name}", path.read_bytes())
    config = run_config(url, tmp_path / "run", *LONG, "train.max_updates=4")
    monkeypatch.setattr(type(storage.filesystem(url)), "retries", 1)
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"did not answer.*saved at update 3"):
        after_update(patch, 3, lambda: setattr(s3, "fault", fault))
        train(config)
    s3.fault = None
    train(config)
    assert_same_run(tmp_path / "run", unbroken(local, tmp_path, "train.max_updates=4"))


@pytest.mark.parametrize("name", ["ordinary.mp3", "ordinary.ogg", "inverted.wav", "memo.m4a"])
def test_a_download_that_breaks_off_is_the_storages_fault_in_every_decoder(name, s3, capfd, monkeypatch):
    url = f"s3://speech/cut/{name}"
    storage.write_bytes(url, ODD_FILES[name][0]())
    assert audio.inspect(url, 16_000).samples / 16_000 == pytest.approx(ODD_FILES[name][1], abs=0.11)
    monkeypatch.setattr(type(storage.filesystem(url)), "retries", 1)
    monkeypatch.setattr(type(storage.filesystem(url)), "read_timeout", 1)
    s3.fault = "cut"
    with pytest.raises(storage.StorageFault, match=name):
        audio.inspect(url, 16_000)
    assert "Traceback" not in capfd.readouterr().err


def test_a_refusal_during_the_first_scan_leaves_no_file_out(s3, corpus, tmp_path, monkeypatch, capsys):
    for path in sorted(corpus.iterdir())[:4]:
        storage.write_bytes(f"s3://speech/scanned/{path.name}", path.read_bytes())
    s3.fault, s3.scope = "403", "/02.wav"
    status, printed = command(capsys, train_command, *train_arguments("s3://speech/scanned", tmp_path, *LONG))
    assert status == 1 and "02.wav: access to it is refused" in printed and "Left out" not in printed
    status, printed = command(capsys, manifest_command, "s3://speech/scanned", "--out", tmp_path, "--skip-missing")
    assert status == 0 and "02.wav: access to it is refused" in printed and "1 left out" in printed
    monkeypatch.setattr(retry.log, "warning", lambda _: setattr(s3, "fault", None))
    assert sources.open_corpus("s3://speech/scanned", "train", DataConfig()).lengths.all()


def test_a_folder_that_goes_during_the_first_scan_is_waited_for(folder, monkeypatch):
    away, list_clips = contextlib.ExitStack(), sources.list_clips
    monkeypatch.setattr(
        sources, "list_clips", lambda *args: (list_clips(*args), away.enter_context(moved(folder / "speaker2")))[0]
    )
    monkeypatch.setattr(retry.log, "warning", lambda _: away.close())
    assert sources.open_corpus(str(folder), "train", DataConfig()).lengths.all()


def test_a_save_waits_for_its_bucket(s3, corpus, monkeypatch, caplog):
    after_update(monkeypatch, 6, lambda: setattr(s3, "fault", "403"))
    monkeypatch.setattr(retry.log, "warning", lambda _: setattr(s3, "fault", None))
    assert train(run_config(corpus, "s3://speech/waits")).finished
    assert saved_updates("s3://speech/waits") == [6] and "answers again" in caplog.text


def test_one_deleted_file_is_a_bad_file_and_does_not_block_the_resume(folder, tmp_path, monkeypatch, caplog):
    config = run_config(folder, tmp_path / "run", *LONG)
    with monkeypatch.context() as patch:
        after_update(patch, 1, (folder / "speaker1/03.wav").unlink)
        train_until(12, config)
    assert "03.wav: there is no such file" in caplog.text and "did not answer" not in caplog.text
    assert train(config).finished and read_metrics(str(tmp_path / "run"))[-1]["bad_files"] == 1


def test_a_folder_that_was_gone_before_the_run_began_is_no_outage(folder, tmp_path, monkeypatch):
    write_corpus(folder / "speaker1/old", 2)
    manifest_command.main([str(folder), "--out", str(tmp_path / "lists"), "--valid-fraction", "0", "--force"])
    shutil.rmtree(folder / "speaker1/old")
    monkeypatch.setattr(scan, "SPOT_CHECKS", 2)
    assert train(run_config(tmp_path / "lists", tmp_path / "run", *LONG)).finished
    assert read_metrics(str(tmp_path / "run"))[-1]["bad_files"] == 2


@pytest.mark.parametrize("kind", ["an empty folder", "a linked folder", "linked files"])
def test_a_disk_that_goes_is_an_outage_even_if_none_of_its_files_was_opened(kind, folder, tmp_path, monkeypatch):
    disk, inside = write_corpus(tmp_path / "disk", 2), folder / "speaker1/more"
    if kind == "a linked folder":
        inside.symlink_to(disk)
    else:
        shutil.copytree(disk, inside, copy_function=os.symlink if kind == "linked files" else shutil.copy)
    manifest_command.main([str(folder), "--out", str(tmp_path / "lists"), "--valid-fraction", "0", "--force"])
    monkeypatch.setattr(scan, "SPOT_CHECKS", 2)
    for path in (inside if kind == "an empty folder" else disk).iterdir():
        path.unlink()
    with pytest.raises(RunFailed, match=r"more/0.\.wav.*set data\.skip_missing=true"):
        train(run_config(tmp_path / "lists", tmp_path / "run", *LONG))


def test_a_folder_that_is_gone_for_good_can_be_given_up(folder, tmp_path):
    train_until(2, run_config(tmp_path / "lists", tmp_path / "run", *LONG))
    shutil.rmtree(folder / "speaker2")
    with pytest.raises(RunFailed, match=r"set data\.skip_missing=true"):
        train(run_config(tmp_path / "lists", tmp_path / "run", *LONG))
    assert train(run_config(tmp_path / "lists", tmp_path / "run", *LONG, "data.skip_missing=true")).finished


def clips_read(config, monkeypatch):
    clips, read = [], StepReader.read

    def noting(reader, step):
        clips.extend(reader.mixture.tables[0].name(clip) for batch in step.micro_batches for clip in batch.clips)
        return read(reader, step)

    with monkeypatch.context() as patch:
        patch.setattr(StepReader, "read", noting)
        train(config)
    return clips


@pytest.mark.parametrize("data", ["audio", "lists"])
@pytest.mark.parametrize("change", ["emptied", "cut short", "mended"])
def test_a_file_that_changes_between_starts_is_named_and_the_order_holds(
    change, data, folder, tmp_path, monkeypatch, caplog
):
    path = folder / "speaker1/03.wav"
    soundfile.write(path, waveform(4400), 16_000)
    manifest_command.main([str(folder), "--out", str(tmp_path / "lists"), "--valid-fraction", "0", "--force"])
    whole = path.read_bytes()
    before, after = {"emptied": (whole, b""), "cut short": (whole, whole[:3000]), "mended": (b"", whole)}[change]
    path.write_bytes(before)
    expected = clips_read(run_config(tmp_path / data, tmp_path / "unbroken", *LONG), monkeypatch)
    config = run_config(tmp_path / data, tmp_path / "run", *LONG)
    train_until(9, config)
    path.write_bytes(after)
    caplog.clear()
    rest = clips_read(config, monkeypatch)
    assert len(rest) >= 28 and rest == expected[-len(rest) :] and "speaker1/03.wav" in caplog.text
    if change == "mended":
        assert newest_checkpoint(str(tmp_path / "run")).progress.bad_files == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: (folder / "speaker2/01.wav").unlink(), "speaker2/01.wav missing"),
        (lambda folder: write_corpus(folder / "more", 5), "more/00.wav, more/01.wav, more/02.wav and 2 more new"),
        (lambda folder: write_corpus(folder / "speaker1", 6, seed=7), r"speaker1/00.wav has [\d,]+ samples and had"),
    ],
)
def test_a_corpus_that_really_differs_is_refused_with_the_first_differences(change, message, folder, tmp_path):
    train_until(2, run_config(folder, tmp_path / "run"))
    change(folder)
    before = contents(tmp_path / "run")
    with pytest.raises(W2vError, match=message):
        train(run_config(folder, tmp_path / "run"))
    assert contents(tmp_path / "run") == before


def test_a_manifest_in_another_order_is_refused_with_the_place(folder, tmp_path):
    train_until(2, run_config(tmp_path / "lists", tmp_path / "run"))
    root, first, second, *rest = (tmp_path / "lists/train.tsv").read_text().splitlines()
    (tmp_path / "lists/train.tsv").write_text("\n".join([root, second, first, *rest]))
    with pytest.raises(W2vError, match=r"speaker1/01\.wav stands where speaker1/00\.wav stood"):
        train(run_config(tmp_path / "lists", tmp_path / "run"))


def test_waiting_lasts_the_stated_time_and_only_for_faults_of_the_storage(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))

    def failing(number):
        raise OSError(number, os.strerror(number))

    with pytest.raises(OSError, match="No space"):
        retry.with_retries(lambda: failing(errno.ENOSPC), 300)
    assert now[0] == 0
    with pytest.raises(retry.StorageFailed, match=r"within 300 s.*Stale file handle"):
        retry.with_retries(lambda: failing(errno.ESTALE), 300)
    assert now[0] == pytest.approx(300, abs=0.1)
