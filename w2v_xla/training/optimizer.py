"""fairseq's Adam and learning-rate schedule, with no branch on a value. backends/adam.py has the arithmetic."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from w2v_xla.backends import Backend
from w2v_xla.backends.adam import Rates
from w2v_xla.config import Config
from w2v_xla.config.training import OptimizerConfig
from w2v_xla.lazy import Source, zeros
from w2v_xla.torch_private import foreach

_MOMENTS = ("first_moment", "second_moment")
_INITIAL_LOSS_SCALE = 128.0
_UPDATES_BEFORE_DOUBLING = 256


def learning_rate(config: Config, updates_done: int) -> float:
    """Returns the rate of a linear warm-up from 0 and a polynomial decay, or of fairseq's three stages."""
    optimizer = config.optimizer
    end = optimizer.decay_updates or config.train.max_updates
    if optimizer.phase_ratio:
        rise, hold, fall = (int(end * share + 1e-6) for share in optimizer.phase_ratio)
        if updates_done < rise:
            return optimizer.lr * (optimizer.init_lr_scale + (1 - optimizer.init_lr_scale) * updates_done / rise)
        return optimizer.lr * optimizer.final_lr_scale ** min(1, max(0, updates_done - rise - hold) / max(1, fall))
    if updates_done < optimizer.warmup_updates:
        return optimizer.lr * updates_done / optimizer.warmup_updates
    if updates_done >= end:
        return optimizer.end_lr
    remaining = (end - updates_done) / (end - optimizer.warmup_updates)
    return (optimizer.lr - optimizer.end_lr) * remaining**optimizer.power + optimizer.end_lr


class Adam:
    """Unlike torch.optim.AdamW, this Adam adds epsilon before the bias correction.

    All state is made on the host and uploaded: state made on first use would cost XLA extra graphs.
    """

    def __init__(
        self,
        parameters: dict[str, Tensor],
        config: Config,
        backend: Backend,
        saved: Mapping[str, Source],
        can_freeze: Collection[str] = (),
    ):
        """`saved` is an earlier `state`, or empty. The parameters that `can_freeze` count their own steps."""
        self.config, self.backend, self.parameters = config.optimizer, backend, parameters
        self.scales_loss, self.can_freeze = backend.precision == "fp16", set(can_freeze)
        vectors = {name for name, parameter in parameters.items() if parameter.ndim <= 1}
        self.decay_exempt = set() if self.config.decay_biases_and_norms else vectors
        self.config_without_decay = dataclasses.replace(self.config, weight_decay=0.0)
        self.state: dict[str, Tensor] = {}

        def add(key: str, initial: Source, shard: bool = False) -> Tensor:
            self.state[key] = backend.put_state(saved.get(key, initial), shard)
            return self.state[key]

        for kind, name in itertools.product(_MOMENTS, parameters):
            add(f"{kind}.{name}", zeros(parameters[name].shape), config.shards_optimizer)
        for counter in ("steps", "unfrozen_steps") if can_freeze else ("steps",):  # not counting skipped updates
            add(counter, torch.zeros(1, dtype=torch.int32))
        if self.scales_loss:
            self.loss_scale = add("loss_scale", torch.full((1,), _INITIAL_LOSS_SCALE))
            self.finite_streak = add("finite_streak", torch.zeros(1))

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.loss_scale[0] if self.scales_loss else loss

    def trained(self, frozen: bool) -> list[str]:
        """Returns the names of the parameters that an update changes."""
        return [name for name in self.parameters if not (frozen and name in self.can_freeze)]

    def changing_state(self, frozen: bool) -> list[Tensor]:
        resting = {"unfrozen_steps", *(f"{kind}.{name}" for kind in _MOMENTS for name in self.can_freeze)}
        return [tensor for key, tensor in self.state.items() if not (frozen and key in resting)]

    def step(self, gradients: Mapping[str, Tensor], terms: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        """Updates the parameters that have `gradients`, of a sum of `terms` losses. Returns their norm and `applied`.

        With a non-finite gradient, `applied` is 0, and nothing changes. The gradients are its scratch space.
        """
        config, peers = self.config, self.backend.peers
        used, divisor = dict(zip(gradients, peers.local(gradients.values()))), self.scaled(terms.clamp(min=1))
        norm = peers.sum_over_shards(torch.stack(foreach.norm(list(used.values()))).square().sum()).sqrt() / divisor
        finite = norm.isfinite()
        applied = finite.float()
        clip = (config.clip_norm / (norm + 1e-6)).clamp(max=1) if config.clip_norm else 1
        scale = torch.where(finite, clip / divisor, 0.0)

        for counter, can_freeze in (("steps", False), ("unfrozen_steps", True)):
            if names := [name for name in used if (name in self.can_freeze) == can_freeze]:
                self.state[counter] += finite.int()
                rates = Rates(applied, scale, lr, self._step_size(self.state[counter], lr))
                for group, group_config in self._group_by_weight_decay(names):
                    weights = peers.local(self.parameters[name] for name in group)
                    moments = (peers.local(self.state[f"{kind}.{name}"] for name in group) for kind in _MOMENTS)
                    self.backend.adam(weights, [used[name] for name in group], *moments, rates, group_config)
        if self.scales_loss:
            self._adjust_loss_scale(finite)
        return norm, applied

    def _group_by_weight_decay(self, names: list[str]) -> list[tuple[list[str], OptimizerConfig]]:
        """Return the non-empty groups of the parameters `names`, each with the config that has its weight decay."""
        decayed = [name for name in names if name not in self.decay_exempt]
        exempt = [name for name in names if name in self.decay_exempt]
        groups = ((decayed, self.config), (exempt, self.config_without_decay))
        return [(group, config) for group, config in groups if group]

    def _step_size(self, counter: Tensor, lr: Tensor) -> Tensor:
        steps, (beta1, beta2) = counter[0].clamp(min=1).float(), self.config.betas
        return lr * (-torch.expm1(steps * math.log(beta2))).sqrt() / -torch.expm1(steps * math.log(beta1))

    def _adjust_loss_scale(self, finite: Tensor) -> None:
        streak = (self.finite_streak + 1) * finite
        doubles = streak >= _UPDATES_BEFORE_DOUBLING
        self.loss_scale *= torch.where(finite, 1.0 + doubles, 0.5)
        self.finite_streak.copy_(streak * ~doubles)
