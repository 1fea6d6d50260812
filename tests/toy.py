"""An objective with an averaged teacher, and a stack with buffers, as a user would write them outside the package."""

import copy
import functools
from dataclasses import dataclass

import torch
from torch import nn

from w2v_xla.config.parts import OBJECTIVES, STACKS, Part
from w2v_xla.config.setting import Checks, Section, setting
from w2v_xla.families.wav2vec2.transformer import TransformerLayer
from w2v_xla.model.encoder import Model, Stack
from w2v_xla.model.layers import BiasedAttention
from w2v_xla.model.ops import index_put, one_hot
from w2v_xla.objectives.base import Alarm, Figure, Objective, encoder_of


@dataclass
class AlibiConfig(Section):
    section = "alibi"

    steepness: float = setting(0.5, "Of the first head's bias.", fixed_by="weights")


class Alibi(Stack):
    """Attention falls with distance, by slopes that are drawn once. `updates` counts, and scales the output."""

    def __init__(self, config, kernels):
        super().__init__(config, kernels)
        self.register_buffer("slopes", config.alibi.steepness * torch.rand(config.model.encoder_attention_heads, 1, 1))
        self.register_buffer("updates", torch.zeros(1), persistent=False)
        self.make_layers(functools.partial(TransformerLayer, config.model, kernels, BiasedAttention))

    def states(self, x, valid, noise=None, kept_layers=None):
        frames = torch.arange(x.shape[1], device=x.device)
        bias = -(self.slopes * (frames[:, None] - frames).abs())[None]
        for index in range(len(self.layers)):
            yield x
            x = self.run_layer(index, x, valid, noise, kept_layers, bias)
        yield x * (1 + self.updates / 10)


@dataclass
class DistilConfig(Section):
    section = "distil"

    decay: float = setting(0.5, "Of the teacher, at first.")
    freeze_updates: int = setting(0, "The front end rests in this many updates.")

    def check(self):
        Checks("distil.", self).within(0, 1, "decay")


class StudentAndTeacher(Model):
    def __init__(self, config, kernels):
        super().__init__(config, kernels)
        self.head = nn.Linear(config.model.encoder_embed_dim, config.model.encoder_embed_dim)
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, batch, decay=None, frozen=False):
        with torch.no_grad():
            states = list(self.teacher.hidden_states(batch.waveforms, batch.lengths))
        encoded = self.encoder(batch)
        masked = one_hot(batch.masked_frames, encoded.valid.shape[1]).any(1)
        return self.head(encoded.context) - torch.stack(states[1:]).mean(0), masked


class Distil(Objective):
    """The student's masked frames regress the mean of the teacher's layers."""

    totals, count = ("loss", "miss", "frames"), "frames"

    def model(self, kernels):
        return StudentAndTeacher(self.config, kernels)

    def loss(self, outputs, batch, kernels):
        errors, masked = outputs
        errors = index_put(errors.float(), ~masked, 0.0)
        return errors.square().mean(2).sum(), errors.abs().mean(2).sum(), masked.float().sum()

    def schedules(self, updates_done):
        return {"decay": 1 - (1 - self.config.distil.decay) / (1 + updates_done)}

    def is_frozen(self, updates_done):
        return updates_done < self.config.distil.freeze_updates

    def can_freeze(self, name):
        return name.startswith("encoder.front_end.")

    def after_update(self, state, applied, decay):
        for name, tensor in state.items():
            if name.endswith(".updates"):
                tensor += applied
            elif name.startswith("teacher."):
                tensor.lerp_(state[name.replace("teacher.", "encoder.", 1)], applied * (1 - decay))

    def taken_over(self, trained, source, new):
        encoder = encoder_of(trained)
        return {**encoder, **{name.replace("encoder.", "teacher.", 1): weight for name, weight in encoder.items()}}

    def score(self, validation):
        return -validation["miss"]  # The worst, so that the loss cannot have made the choice.

    def figures(self):
        return [*super().figures(), Figure("miss", "Mean miss", "miss")]

    def alarms(self):
        return [Alarm("inexact", 4, lambda metrics: metrics["miss"] > 0, lambda _, count: f"Inexact for {count}.")]

    def export(self, weights):
        teacher = {name: weight for name, weight in weights.items() if name.startswith("teacher.")}
        return "pretrain", {name.replace("teacher.", "encoder.", 1): weight for name, weight in teacher.items()}


def register(setitem=dict.__setitem__):
    setitem(OBJECTIVES, "distil", Part("tests.toy:Distil", DistilConfig))
    setitem(STACKS, "alibi", Part("tests.toy:Alibi", AlibiConfig))
