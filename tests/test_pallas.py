"""The Pallas kernels: their numbers in Pallas's interpreter, and what a TPU's compiler would get."""

import functools
import json
import logging

import numpy as np
import pytest
import torch

from tests.helpers import finish, needs_xla, relative_error, start_python
from w2v_xla.backends.select import import_torch_xla
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.noise import Noise
from w2v_xla.model.ops import length_mask

pytestmark = needs_xla
LENGTHS = torch.tensor([37, 20, 1, 0], dtype=torch.int32)
BF16_EPS = torch.finfo(torch.bfloat16).eps


def interpreted(name, width, dropout, *tensors):
    import jax.numpy as jnp

    from w2v_xla.backends.xla.pallas import kernels

    arrays = [jnp.asarray(x.detach().double().numpy(), str(x.dtype).removeprefix("torch.")) for x in tensors]
    results = getattr(kernels, name)(width, dropout, *arrays, interpret=True)
    return [torch.tensor(np.asarray(y, np.float32)).to(getattr(torch, str(y.dtype))) for y in results]


@pytest.fixture(scope="module")
def attention():
    import_torch_xla(on_tpu=False)
    from w2v_xla.backends.xla.pallas.attention import pallas_attention

    return functools.partial(pallas_attention, interpreted)


def value_and_gradients(attention, dtype, heads, width, dropout, in_padding=None):
    drawn = torch.randn(4, len(LENGTHS), 37, heads, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    valid = length_mask(LENGTHS, 37)
    if in_padding:
        drawn[:3, ~valid] = in_padding
    inputs = [x.to(dtype).requires_grad_() for x in drawn[:3]]
    value = attention(*inputs, valid, dropout, Noise(LENGTHS)) * valid[..., None, None]
    return [value.detach(), *torch.autograd.grad(value, inputs, drawn[3].to(dtype))]


@pytest.mark.parametrize(
    ("heads", "width", "dropout"), [(4, 64, 0), (4, 64, 0.3), (2, 80, 0.1), (2, 120, 0.1), (3, 16, 0.1), (1, 160, 0)]
)
def test_values_and_gradients_are_the_plain_forms_but_for_bf16s_rounding(attention, heads, width, dropout):
    ours = value_and_gradients(attention, torch.bfloat16, heads, width, dropout)
    plain = value_and_gradients(Kernels().attention, torch.float32, heads, width, dropout)
    assert all(relative_error(*pair) < BF16_EPS for pair in zip(ours, plain, strict=True))


def test_padding_is_invisible(attention):
    results = [value_and_gradients(attention, torch.bfloat16, 4, 64, 0.3, in_padding) for in_padding in (None, 9.0)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_without_jax_it_gives_the_install_command(attention, monkeypatch, caplog):
    from w2v_xla.backends.xla import pallas

    assert pallas.attention_if_installed(None) is not None
    monkeypatch.setattr(pallas, "installed_version", lambda package: None)
    with caplog.at_level(logging.INFO):
        assert pallas.attention_if_installed(None) is None
    assert "scripts/setup pallas" in caplog.text


@pytest.mark.slow
def test_under_spmd_each_chip_calls_the_kernels_on_its_own_rows(tmp_path):
    finish(start_python("-m", "tests.pallas_lowered", tmp_path / "calls"))
    found = json.loads((tmp_path / "calls").read_text())
    for width in ("64", "80", "120"):
        calls = found[width]
        channels = 2 * (64 if width == "64" else 128)
        assert [call["results"] for call in calls] == [
            [f"3x49x{channels}xbf16", f"3x49x{channels}xf32"],
            [f"3x49x{channels}xbf16"] * 3,
        ]
        assert all(call["version"] == 7 and set(call["operands_from"]) == {"SPMDFullToShardShape"} for call in calls)
