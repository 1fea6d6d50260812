"""Checks a backend's faster attention at each bucket's own shape, as a chip may refuse a long one."""

import dataclasses
import functools
import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from w2v_xla.backends.base import DTYPES, Backend
from w2v_xla.backends.self_check.compiler import made_up_batch
from w2v_xla.backends.self_check.run import compare
from w2v_xla.batch import Batch
from w2v_xla.config import ModelConfig
from w2v_xla.model.kernels import Attention
from w2v_xla.model.noise import Noise
from w2v_xla.model.ops import length_mask

log = logging.getLogger(__name__)


def check_faster_attention(backend: Backend, model: ModelConfig, shapes: Mapping[int, int]) -> Backend:
    """Returns the backend, without that kernel if it fails in any process. `shapes` has the rows by their frames."""
    kernels, faster = backend.kernels, backend.kernels.faster_attention
    usual = backend.using(kernels=kernels.using(faster_attention=None))
    if not all(backend.peers.gather(faster is not None)) or faster is None:
        return usual
    for frames, rows in sorted(shapes.items(), reverse=True):
        results = functools.partial(_results, backend, model, rows, frames)
        if problem := compare(
            backend, functools.partial(results, faster), functools.partial(results, kernels.attention)
        ):
            log.warning(f"Self-check: at {frames} frames, the Pallas kernel {problem}. Going on with the usual form.")
            backend = usual
            break
    else:
        log.info("Self-check  passed: the Pallas kernel; train.faster_attention=false goes without it")
    backend.compiler.reset_counters()
    return backend


def _results(backend: Backend, model: ModelConfig, rows: int, frames: int, attention: Attention) -> list[Tensor]:
    """Returns the output and the gradients [B, T, C], for rows whose lengths fall to an empty one."""

    def work(batch: Batch) -> tuple[Tensor, ...]:
        *inputs, gradient = (batch.waveforms[:, part].detach().clone() for part in range(4))
        valid = length_mask(batch.lengths, frames)
        q, k, v = (x.requires_grad_().unflatten(2, (model.encoder_attention_heads, -1)) for x in inputs)
        with backend.autocast():
            output = attention(q, k, v, valid, model.attention_dropout, Noise(batch.noise_keys))
        output = output.flatten(2) * valid[..., None]
        return output.detach(), *torch.autograd.grad(output, inputs, gradient)

    generator = torch.Generator().manual_seed(0)
    values = torch.randn(rows, 4, frames, model.encoder_embed_dim, generator=generator).to(DTYPES[backend.precision])
    lengths = torch.linspace(frames, 0, max(rows, 3))[:rows].ceil().int()
    batch = dataclasses.replace(made_up_batch(rows, generator), waveforms=values, lengths=lengths)
    return backend.fetch_rows(backend.compiler.graph(work)(backend.put_batch(*[batch] * backend.layout.local_devices)))
