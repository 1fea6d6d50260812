"""A training run in miniature, which uses a backend as the trainer does."""

import functools

import torch
from torch import Tensor

from w2v_xla.backends.base import Backend
from w2v_xla.backends.compiler import Call, Compiler
from w2v_xla.batch import Batch
from w2v_xla.config import Config
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import length_mask

_FRAMES, _HEADS, _WIDTH = 12, 2, 32
_UPDATES = 5  # A graph is replayed from its third call on.


def train_a_little(backend: Backend, config: Config, compiler: Compiler) -> list[Tensor]:
    """Returns each update's loss and gradient, and a sum over state that is split as the optimizer's is."""
    kernels, generator = backend.kernels, torch.Generator().manual_seed(0)
    weight = backend.put(torch.randn(_WIDTH, _WIDTH, generator=generator) / 10).requires_grad_()
    gradient, total = backend.put(torch.zeros(_WIDTH, _WIDTH)), backend.put(torch.zeros(1))
    state = backend.put_state(torch.zeros(backend.layout.devices, 2), config.shards_optimizer)

    @compiler.compile
    def loss(batch: Batch) -> Tensor:
        valid = length_mask(batch.lengths, _FRAMES)
        with backend.autocast():
            convolve = functools.partial(kernels.conv, weight=weight[..., None], bias=None, stride=1)
            x = kernels.after_activation(convolve, convolve(batch.waveforms.unflatten(1, (_FRAMES, _WIDTH))))
            x = kernels.self_attention(
                x, (weight, weight.sin(), weight.T), weight[:3].unbind(), _HEADS, valid, 0.0, None
            )
        return (dropout(x.flatten(2), 0.25, Noise(batch.noise_keys), 0).float() - 1).square().mean()

    def accumulate(batch: Batch) -> None:
        weight.grad = gradient
        (value := loss(batch)).backward()
        total.add_(value.detach())

    @torch.no_grad()
    def update(rate: Tensor) -> tuple[Tensor, ...]:
        (share,) = backend.peers.local([state])
        weight.sub_(rate * gradient)
        results = total.clone(), gradient.clone(), share.add_(total).sum()
        gradient.zero_()
        total.zero_()
        return results

    accumulate = compiler.graph(accumulate, reads=[weight], writes=[gradient, total])
    update = compiler.graph(update, writes=[weight, gradient, total, state])
    if compiler.compiles_ahead:
        batch = backend.put_batch(made_up_batch(backend.layout.local_devices, torch.Generator()))
        rate = backend.put(torch.ones(1))
        for _, refusal in compiler.compile_ahead([Call("", accumulate, (batch,)), Call("", update, (rate,))]):
            if refusal:
                raise refusal
    results: list[Tensor] = []
    for step in range(_UPDATES):
        for _ in range(2):
            accumulate(backend.put_batch(made_up_batch(backend.layout.local_devices, generator)))
        results += update(backend.put(torch.tensor([(4 + step) / 64])))
    return backend.fetch(results)


def made_up_batch(rows: int, generator: torch.Generator) -> Batch:
    return Batch(
        waveforms=torch.randn(rows, _FRAMES * _WIDTH, generator=generator),
        lengths=torch.randint(_FRAMES // 2, _FRAMES, (rows,), generator=generator, dtype=torch.int32),
        noise_keys=torch.randint(2**31 - 1, (rows,), generator=generator, dtype=torch.int32),
        masked_frames=torch.zeros(rows, 1, dtype=torch.int32),
        kept_layers=torch.ones(rows, 1, dtype=torch.bool),
    )
