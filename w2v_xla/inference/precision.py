"""Chooses the precision of a frozen model, and stores its weights to suit."""

from collections.abc import Mapping

import torch
from torch import nn

from w2v_xla.backends import resolve_device
from w2v_xla.backends.base import DTYPES
from w2v_xla.backends.cpu.capability import has_bf16_instructions
from w2v_xla.checkpoint.models import meta_model
from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.lazy import Source, mapped


def resolve_precision(precision: str, device: str) -> str:
    """Turns auto into bf16 where the device has it, and else into fp32: some models overflow in fp16."""
    device = resolve_device(device)
    if precision not in ("auto", *DTYPES):
        raise W2vError(f"There is no precision {precision!r}. Choose auto, {', '.join(DTYPES)}.")
    if precision != "auto":
        return precision
    if device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device == "tpu" or (device == "cpu" and has_bf16_instructions()) else "fp32"


def cast_linear_weights(weights: Mapping[str, Source], config: Config, precision: str) -> dict[str, Source]:
    """Rounds the transformer's linear layers once, as autocast would in every call. They are most of a model."""
    dtype, cast = DTYPES[precision], dict(weights)
    if precision != "fp32":
        for prefix, module in meta_model(config).encoder.stack.named_modules(prefix="encoder.stack"):
            for name, _ in module.named_parameters(prefix) if isinstance(module, nn.Linear) else ():
                cast[name] = mapped(weights[name], lambda weight: weight.to(dtype), dtype)
    return cast
