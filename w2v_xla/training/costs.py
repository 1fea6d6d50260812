"""A step's arithmetic and memory, and the size of a run's state, counted on the meta device."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from w2v_xla.backends import Backend
from w2v_xla.backends.base import split_dimension
from w2v_xla.backends.tpu_kernels import TpuForms
from w2v_xla.checkpoint.contents import State
from w2v_xla.checkpoint.models import meta_model, meta_weights
from w2v_xla.config import Config, with_settings
from w2v_xla.model.kernels import Kernels
from w2v_xla.training.step import Learner


class _MetaKernels(Kernels):
    def ctc(self, logits: Tensor, valid: Tensor, labels: Tensor, label_lengths: Tensor) -> Tensor:
        """Keeps as much for the backward pass as PyTorch's loss, which reads lengths that a meta tensor lacks."""
        return logits.float().log_softmax(2).sum((1, 2))


class _MetaTpuKernels(TpuForms, _MetaKernels):
    barrier = staticmethod(lambda *tensors: list(tensors))


def step_flops(config: Config, rows: int, samples: int, frozen: bool, skips_dropped_layers: bool = False) -> float:
    """Counts the matrix products that one micro-batch needs on average. Whatever is computed again counts once."""
    plain, model = with_settings(config, {"model.checkpoint_activations": False}), config.model
    one, two = (measure_step(plain, layers, rows, samples, "fp32", frozen)[0] for layers in (1, 2))
    return one + (two - one) * (model.encoder_layers * (1 - skips_dropped_layers * model.encoder_layerdrop) - 1)


def kept_on_a_tpu(config: Config, rows: int, samples: int, precision: str) -> int:
    """Returns the bytes that a TPU keeps for the backward pass of one micro-batch."""
    return step_costs(config, rows, samples, precision, kernels=_MetaTpuKernels())[1]


def step_costs(config: Config, rows: int, samples: int, precision: str, **how: Any) -> tuple[int, int]:
    """Returns a micro-batch's FLOPs and the bytes kept for its backward pass. Layers are alike: two tell the rest."""
    one, two = (measure_step(config, layers, rows, samples, precision, **how) for layers in (1, 2))
    flops, kept = (first + (second - first) * (config.model.encoder_layers - 1) for first, second in zip(one, two))
    if config.model.checkpoint_activations:  # The layer that is being run again keeps all of its own.
        plain = with_settings(config, {"model.checkpoint_activations": False})
        one, two = (measure_step(plain, layers, rows, samples, precision, **how) for layers in (1, 2))
        kept += two[1] - one[1]
    return flops, kept


def measure_step(
    config: Config,
    layers: int,
    rows: int,
    samples: int,
    precision: str,
    frozen: bool = False,
    kernels: Kernels | None = None,
) -> tuple[int, int]:
    config = with_settings(config, {"model.encoder_layers": layers})
    backend = Backend(torch.device("meta"), kernels=kernels or _MetaKernels())
    with torch.device("meta"):
        learner = Learner(config, backend, State(meta_weights(config)))
    learner.freeze(frozen)
    weights = {id(weight.untyped_storage()) for weight in learner.state.values()}
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        memory = tensor.untyped_storage()
        if id(memory) not in weights:
            # The meta device has no autocast.
            halved = tensor.is_floating_point() and precision != "fp32"
            kept[id(memory)] = (memory, memory.nbytes() // (1 + halved))
        return tensor

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: of_conv_gradients})
    with counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        learner.accumulate(backend.put_batch(learner.objective.collater().empty(rows, samples)), learner.schedule(0))
    return counter.get_total_flops(), sum(size for _, size in kept.values())


def of_conv_gradients(of_output: torch.Size, x: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Counts the forward pass's FLOPs for each gradient. PyTorch's formula counts the weight's once for each group."""
    return 2 * of_output.numel() * math.prod(weight[1:]) * sum(rest[-1][:2])


def state_bytes(config: Config, devices: int) -> dict[str, int]:
    """Returns the bytes that a device holds between updates, by what they are for."""
    weights = list(meta_model(config).whole_state().values())
    trained = [weight for weight in weights if weight.requires_grad]
    averaged = weights if config.optimizer.ema_decay else []
    weight_shards = devices if config.train.shard_weights else 1
    return {
        "weights": _share(weights, weight_shards),
        "gradients": _share(trained, weight_shards),
        "optimizer": _share([*trained, *trained, *averaged], devices if config.shards_optimizer else 1),
    }


def gathered_bytes(config: Config, devices: int, precision: str) -> int:
    """Counts the bytes of split weights held whole: two layers' and all outside the layers, with their gradients."""
    if not config.train.shard_weights or devices == 1:
        return 0
    model = meta_model(config)
    layers = [_share(layer.parameters(), 1) for layer in model.all_layers()]
    in_turn = 2 * (_share(model.parameters(), 1) - sum(layers[2:]))
    if config.model.checkpoint_activations or config.device in ("cpu", "cuda"):
        return in_turn
    return in_turn + sum(layers[2:]) // (1 if precision == "fp32" else 2)  # XLA keeps them for the backward pass.


def _share(tensors: Iterable[Tensor], devices: int) -> int:
    return sum(x.nbytes // (1 if split_dimension(x.shape, devices) is None else devices) for x in tensors)
