"""Tensors go to and from files one at a time, whole or in pieces."""

import itertools
import json
import random
import shutil
import weakref
import zipfile

import pytest
import safetensors.torch
import torch

from tests.helpers import ROOT, assert_tensors_agree, final_state, loaded, micro, run_config, weights_of, write_corpus
from w2v_xla import W2vError, convert_model, storage, train
from w2v_xla.backends import Backend
from w2v_xla.checkpoint.models import initial_weights, lazy_initial_weights
from w2v_xla.checkpoint.pieces import join_pieces, piece_name
from w2v_xla.checkpoint.series import newest_checkpoint
from w2v_xla.checkpoint.tensor_files import TensorFile, open_safetensors, size_and_checksum, write_safetensors
from w2v_xla.convert import inert_pickle, torch_zip
from w2v_xla.lazy import LazyTensor, cut, read, slices


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def various():
    types = (torch.float32, torch.bfloat16, torch.float16, torch.int64)
    shapes = ((), (0, 3), (5,), (2, 3, 4))
    return {f"{dtype} é{shape}": (9 * torch.randn(shape)).to(dtype) for dtype in types for shape in shapes}


def test_safetensors_reads_our_files_and_we_read_its(tmp_path):
    tensors, path = various(), str(tmp_path / "file")
    with open(path, "wb") as file:
        record = write_safetensors(file, tensors)
    assert record == size_and_checksum(path)
    assert_equal(safetensors.torch.load_file(path), tensors)
    safetensors.torch.save_file(tensors, path)
    assert_equal(loaded(open_safetensors(path)), tensors)


def test_torch_reads_our_archives_and_we_read_its_views_in_place(tmp_path):
    tensors, flat = {"a": torch.randn(3, 5), "b": torch.randn(7)}, torch.randn(40)
    with open(tmp_path / "ours.pt", "wb") as file:
        torch_zip.save({"model": tensors}, file)
    for mapped in (False, True):
        theirs = torch.load(tmp_path / "ours.pt", weights_only=True, mmap=mapped)["model"]
        assert_equal(theirs, tensors)
        assert not any(tensor.data_ptr() % 64 for tensor in theirs.values())

    views = various() | {"part": flat[5:25].view(4, 5), "turned": flat.view(5, 8).T, "wide": flat[:3].expand(4, 3)}
    torch.save(views, tmp_path / "theirs.pt")
    lazy = inert_pickle.load(str(tmp_path / "theirs.pt"))
    assert all(isinstance(tensor, LazyTensor) for tensor in lazy.values())
    assert_equal(loaded(lazy), views)
    assert_equal(read(lazy["turned"], (range(2, 7), range(1, 3))), views["turned"][2:7, 1:3])
    with zipfile.ZipFile(tmp_path / "theirs.pt") as old, zipfile.ZipFile(tmp_path / "again.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    assert_equal(inert_pickle.load(str(tmp_path / "again.pt")), views)


@pytest.mark.parametrize("damage", ["cut", "a pointer of git lfs", "empty", "a shape too large"])
def test_a_damaged_file_of_weights_is_named(damage, trained_run, tmp_path):
    convert_model(trained_run, tmp_path / "hf", "hf")
    path = tmp_path / "hf/model.safetensors"
    content = path.read_bytes()
    damaged = {"cut": content[:-1], "empty": b"", "a shape too large": content.replace(b"[24,16]", b"[99,16]", 1)}
    path.write_bytes(damaged.get(damage, b"version https://git-lfs.github.com/spec/v1\n"))
    with pytest.raises(W2vError, match=r"model\.safetensors is damaged"):
        weights_of(tmp_path / "hf")


def test_any_region_is_read_from_any_pieces_and_a_gap_is_noticed():
    rng = random.Random(0)

    def spans(size):
        cuts = sorted({0, size, *rng.choices(range(size), k=2)})
        return [range(*pair) for pair in itertools.pairwise(cuts)]

    def lazy(piece):
        return LazyTensor(piece.shape, piece.dtype, lambda region: cut(piece, region))

    for _ in range(100):
        tensor = torch.randn([rng.randint(1, 7) for _ in range(rng.randint(1, 3))])
        regions = list(itertools.product(*map(spans, tensor.shape)))
        pieces = [(piece_name("w", region, tensor.shape), lazy(tensor[slices(region)])) for region in regions]
        joined = join_pieces(rng.sample(pieces, len(pieces)))["w"]
        wanted = tuple(rng.choice(spans(size)) for size in tensor.shape)
        assert_equal((read(joined), read(joined, wanted)), (tensor, tensor[slices(wanted)]))
        if len(pieces) > 1:
            with pytest.raises(ValueError, match="a piece of w is missing"):
                join_pieces(pieces[1:])


def test_new_weights_are_the_same_when_their_layers_are_made_on_demand():
    config, state = micro("model.encoder_layers=4"), torch.get_rng_state()
    lazy = lazy_initial_weights(config)
    assert {name.split(".")[3] for name, weight in lazy.items() if isinstance(weight, LazyTensor)} == set("0123")
    assert_equal(loaded(dict(reversed(lazy.items()))), initial_weights(config))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture
def most_alive(monkeypatch):
    """The most tensors that were on the host at once, of those that came from a file or a device."""
    alive, counts, fill, fetch = weakref.WeakSet(), [0], TensorFile._fill, Backend.fetch

    def note(tensor):
        alive.add(tensor.untyped_storage())
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(TensorFile, "_fill", lambda file, memory, start: fill(file, note(memory), start))
    monkeypatch.setattr(Backend, "fetch", lambda *arguments: list(map(note, fetch(*arguments))))
    monkeypatch.setattr(Backend, "put", lambda backend, tensor: tensor.clone())  # As to an accelerator.
    monkeypatch.setattr(Backend, "is_checked", True)  # It fetches small tensors of its own.
    return lambda: max(counts) if len(counts) > 30 else None


def test_saving_resuming_converting_and_starting_hold_a_tensor_or_two(most_alive, corpus, tmp_path):
    for end in (1, 2):
        train(run_config(corpus, tmp_path / "run", f"train.max_updates={end}", "optimizer.ema_decay=0.5"))
    convert_model(tmp_path / "run", tmp_path / "hf", "hf")
    convert_model(tmp_path / "hf", tmp_path / "model.pt", "fairseq")
    train(run_config(corpus, tmp_path / "next", "train.max_updates=1", f"init_from={tmp_path / 'model.pt'}"))
    assert most_alive() <= 2


def test_models_are_read_from_a_bucket(s3, trained_run, tmp_path):
    convert_model(trained_run, tmp_path / "model.pt", "fairseq")
    storage.upload(str(tmp_path / "model.pt"), "s3://speech/model.pt")
    assert_equal(weights_of("s3://speech/model.pt"), weights_of(trained_run))


@pytest.mark.parametrize("version", [2, 3])
def test_a_run_of_a_later_format_opens_whole_and_continues(version, tmp_path):
    """Each is format 1's run at update 3; format 2's is of two processes. They must never be written again."""
    run_dir = shutil.copytree(ROOT / f"tests/format_{version}", tmp_path / "run")
    expected = final_state(ROOT / "tests/format_1")
    assert json.loads((run_dir / "checkpoints/000000003/checkpoint.json").read_text())["format"] == version
    assert {name: x.shape for name, x in final_state(run_dir).items()} == {
        name: x.shape for name, x in expected.items()
    }
    train(run_config(write_corpus(tmp_path / "audio", 24), run_dir, "optimizer.ema_decay=0.5"))
    weights = {name: tensor for name, tensor in final_state(run_dir).items() if not name.startswith("optimizer")}
    assert_tensors_agree(weights, {name: expected[name] for name in weights}, 1e-3)
    assert "Resuming after update 3" in (run_dir / "train.log").read_text()


def test_a_checkpoint_that_lacks_one_process_s_file_is_damaged(tmp_path, caplog):
    run_dir = shutil.copytree(ROOT / "tests/format_2", tmp_path / "run")
    (run_dir / "checkpoints/000000003/optimizer.1.safetensors").unlink()
    with pytest.raises(W2vError, match="Every checkpoint"):
        newest_checkpoint(str(run_dir))
    assert "optimizer.1.safetensors is missing" in caplog.text
