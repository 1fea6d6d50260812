"""Each device's CTC loss against PyTorch's, which is taken in double precision."""

import collections
import re

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICES, finish, micro, needs_xla, relative_error, start_python
from w2v_xla.backends import open_backend
from w2v_xla.model.ops import length_mask

TOLERANCE = 1e-4
# Frames and labels.
HARD_ROWS = {
    "plain": (12, [1, 2, 3]),
    "repeated letters": (12, [2, 2, 2, 1, 1]),
    "empty text": (9, []),
    "padded": (5, [3, 1]),
    "a letter in every frame": (12, [1, 2] * 6),
    "just room for the repeats": (5, [1, 1, 1]),
    "no room for the repeats": (4, [1, 1, 1]),
    "more letters than frames": (2, [1, 2, 3]),
    "one frame": (1, [4]),
    "no clip": (0, []),
    "text and no frames": (0, [1]),
}


def padded(rows, frames):
    labels = torch.tensor([[*text, *[0] * (frames - len(text))] for _, text in rows], dtype=torch.int32)
    lengths = torch.tensor([[count, len(text)] for count, text in rows], dtype=torch.int32)
    return length_mask(lengths[:, 0], frames), labels, lengths[:, 1].contiguous()


def ours(device, logits, rows, weights):
    backend = open_backend(device, micro().train)
    on_device = backend.put(logits.clone()).requires_grad_()
    losses = backend.kernels.ctc(on_device, *map(backend.put, padded(rows, logits.shape[1])))
    with torch.autograd.set_multithreading_enabled(False):
        (losses * backend.put(weights)).sum().backward()
    return backend.fetch([losses, on_device.grad])


def assert_agrees(device, logits, rows):
    weights = torch.linspace(0.5, 2, len(rows))
    losses, gradients = ours(device, logits, rows, weights)
    for row, (frames, text) in enumerate(rows):
        assert not gradients[row, frames:].any()
        if not frames:
            assert losses[row] == 0
            continue
        alone = logits[row, :frames].double().requires_grad_()
        labels = torch.tensor(text, dtype=torch.long)
        loss = F.ctc_loss(alone.log_softmax(1), labels, [frames], [len(text)], reduction="sum", zero_infinity=True)
        (loss * weights[row]).backward()
        assert float(losses[row]) == pytest.approx(loss.item(), rel=TOLERANCE), row
        assert relative_error(gradients[row, :frames], alone.grad) < TOLERANCE, row
    return losses


@DEVICES
@pytest.mark.parametrize("scale", [1, 10])
def test_repeats_empty_text_padding_and_impossible_alignments(device, scale):
    logits = scale * torch.randn(len(HARD_ROWS), 12, 5, generator=torch.Generator().manual_seed(0))
    losses = assert_agrees(device, logits, list(HARD_ROWS.values()))
    without_loss = {name for name, loss in zip(HARD_ROWS, losses) if loss == 0}
    assert without_loss == {"no room for the repeats", "more letters than frames", "no clip", "text and no frames"}


@DEVICES
def test_random_rows(device):
    torch.manual_seed(0)
    rows = [(int(torch.randint(1, 31, ())), torch.randint(1, 4, (size % 17,)).tolist()) for size in range(60)]
    assert_agrees(device, 2 * torch.randn(60, 30, 4), rows)


def agrees_on_30_seconds():
    torch.manual_seed(0)
    rows = [(frames, torch.randint(1, 30, (frames // 4,)).tolist()) for frames in (1500, 900)]
    assert_agrees("xla", torch.randn(2, 1500, 30), rows)


@needs_xla
@pytest.mark.slow
def test_a_clip_of_30_seconds_loses_no_digits():
    """With the compiler's optimisations, without which this loop takes minutes."""
    finish(start_python("-c", f"import {__name__} as t; t.agrees_on_30_seconds()", environment={"XLA_FLAGS": ""}))


@needs_xla
def test_nan_is_hidden_in_padding_and_shows_in_a_clip():
    logits = torch.zeros(2, 12, 5)
    logits[:, 6] = torch.nan
    losses, gradients = ours("xla", logits, [(6, [1, 2]), (7, [1, 2])], torch.ones(2))
    assert losses.isnan().tolist() == gradients.isnan().any(2).any(1).tolist() == [False, True]


@needs_xla
def test_the_graph_is_one_loop_that_does_not_grow_with_the_frames():
    backend = open_backend("xla", micro().train)
    import torch_xla.core.xla_model as xm

    def operations(frames):
        logits = backend.put(torch.zeros(2, frames, 5)).requires_grad_()
        loss = backend.kernels.ctc(logits, *map(backend.put, padded([(frames, [1]), (3, [2])], frames))).sum()
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()
        return collections.Counter(re.findall(r"stablehlo\.(\w+)", xm.get_stablehlo([loss, logits.grad])))

    short, long = operations(20), operations(700)
    assert short == long and long["while"] == 1 and not long.keys() & {"gather", "scatter", "sort"}
