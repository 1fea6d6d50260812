"""The encoder that every objective's model holds: a front end makes frames of a waveform, and a stack gives context."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from w2v_xla.batch import Batch
from w2v_xla.config import Config
from w2v_xla.config.parts import FRONT_ENDS, STACKS
from w2v_xla.errors import W2vError
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.noise import Noise
from w2v_xla.model.ops import for_each_row, index_put, one_hot, pack
from w2v_xla.model.quantizer import Perplexities

_STACK = 4  # A branch of a batch's noise. The front end has 0 and 2, and the others are free for a head.


class Projected(NamedTuple):
    x: Tensor  # [B, T, encoder_embed_dim]: the stack's input, before masking
    features: Tensor  # [B, T, C]: the features, normalised
    perplexities: Perplexities | None = None  # of the front end's quantizer, if it has one


class Encoded(NamedTuple):
    states: list[Tensor]  # each [B, T, encoder_embed_dim]: the last layers' outputs, as many as were asked for
    valid: Tensor  # [B, T]: which frames are not padding
    projected: Projected

    @property
    def context(self) -> Tensor:
        return self.states[-1]


class FrontEnd(nn.Module):
    """A subclass is made from a Config and Kernels. Its frames must be those of model.conv_feature_layers."""

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features [B, T, C] of waveforms [B, S] with lengths [B], and the frames within those [B, T]."""
        raise NotImplementedError

    def project(
        self, features: Tensor, valid: Tensor, noise: Noise | None, micro_batches: int, temperature: Tensor | float
    ) -> Projected:
        """Brings the features to the stack's width. The last two arguments are for a quantizer."""
        raise NotImplementedError

    def parts_to_compile(self) -> list[nn.Module]:
        """Returns the modules, each from [B, T, C] to [B, T, C], that gain by torch.compile on a GPU."""
        return []


class Stack(nn.Module):
    """A subclass calls `make_layers` as it is made, and `run_layer` in its `states`."""

    def __init__(self, config: Config, kernels: Kernels):
        super().__init__()
        self.config, self.kernels = config.model, kernels

    def states(
        self, x: Tensor, valid: Tensor, noise: Noise | None = None, kept_layers: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yields the first layer's input, then each layer's output, from x [B, T, C] and kept_layers [B, layers]."""
        raise NotImplementedError

    def encode_only(self, x: Tensor, selection: Tensor, noise: Noise | None, kept_layers: Tensor | None) -> Tensor:
        """Returns the last state [B, K, C] of the frames that a one-hot [B, K, T] picks, which see no others.

        Here the others are padding. A stack whose layers know no positions can leave them out, and save their cost.
        """
        return pack(collections.deque(self.states(x, selection.any(1), noise, kept_layers), maxlen=1).pop(), selection)

    def feed_forward_outputs(self, x: Tensor, valid: Tensor) -> Iterator[Tensor]:
        """Yields what each layer's last feed-forward block adds to the state, [B, T, C], without noise."""
        raise W2vError(f"model.stack={self.config.stack} lacks feed_forward_outputs, which this objective needs.")

    def adapters(self) -> list[nn.Module]:
        """Returns the small modules that can be fine-tuned alone."""
        return []

    def new_subsampling(self) -> list[nn.Module]:
        """Makes any layers that begin a recogniser's head. Each maps (x, valid, noise) to a shorter x and valid."""
        return []

    def make_layers(self, make: Callable[[], nn.Module]) -> None:
        """Fills `layers`. Each notes how it was made, so that a big model's first weights need not all be held."""
        self.layers = nn.ModuleList()
        for _ in range(self.config.encoder_layers):
            random_state, layer = torch.get_rng_state(), make()
            vars(layer)["made_by"] = make, random_state
            self.layers.append(layer)

    def run_layer(
        self, index: int, x: Tensor, valid: Tensor, noise: Noise | None, kept_layers: Tensor | None, *shared: Tensor
    ) -> Tensor:
        """Calls `layer(x, valid, noise, *shared)` with LayerDrop and checkpointing. `shared` is for all rows."""
        layer = self.layers[index]
        run = functools.partial(self.kernels.recompute, layer) if self.config.checkpoint_activations else layer
        inputs = (x, valid, noise and noise.fork(1 + index))
        if kept_layers is None:
            return run(*inputs, *shared)
        return self.kernels.layer_drop(lambda *rows: run(*rows, *shared), *inputs, kept_layers[:, index])


class Encoder(nn.Module):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__()
        self.config = model = config.model
        self.front_end: FrontEnd = FRONT_ENDS[model.front_end].load()(config, kernels)
        self.mask_embedding = nn.Parameter(torch.rand(model.encoder_embed_dim))
        self.stack: Stack = STACKS[model.stack].load()(config, kernels)

    def forward(self, batch: Batch, layers: int = 1) -> Encoded:
        features, valid = self.front_end(batch.waveforms, batch.lengths)
        masked = one_hot(batch.masked_frames, features.shape[1]).any(1)
        return self.contextualise(features, valid, masked, batch, layers=layers)

    def contextualise(
        self,
        features: Tensor,
        valid: Tensor,
        masked: Tensor,
        batch: Batch,
        temperature: Tensor | float = 1.0,
        layers: int = 1,
    ) -> Encoded:
        """Encodes what the front end gave, with the frames in `masked` [B, T] hidden. It keeps the last `layers`."""
        noise = self.noise(batch)
        projected = self.front_end.project(features, valid, noise, batch.micro_batches, temperature)
        x = index_put(projected.x, masked, self.mask_embedding)
        if batch.channel_mask is not None:
            x = x.masked_fill(batch.channel_mask[:, None], 0.0)
        states: list[Tensor] = []
        for state in self.stack.states(x, valid, noise and noise.fork(_STACK), self.kept_layers(batch, len(x))):
            states = [*states, state][-layers:]
        return Encoded(states, valid, projected)

    def noise(self, batch: Batch) -> Noise | None:
        return Noise(batch.noise_keys) if self.training else None

    def kept_layers(self, batch: Batch, rows: int) -> Tensor | None:
        """Returns each row's kept layers [rows, layers], or None if no layer is ever dropped."""
        return for_each_row(batch.kept_layers, rows) if self.training and self.config.encoder_layerdrop else None

    def hidden_states(self, waveforms: Tensor, lengths: Tensor) -> Iterator[Tensor]:
        """Yields the states [B, T, C] of waveforms [B, S] with lengths [B], without masks or noise."""
        features, valid = self.front_end(waveforms, lengths)
        return self.stack.states(self.front_end.project(features, valid, None, 1, 1.0).x, valid)


class Model(nn.Module):
    """An objective's model is a subclass that adds its heads. Every model names its encoder's weights alike."""

    def __init__(self, config: Config, kernels: Kernels):
        super().__init__()
        self.encoder = Encoder(config, kernels)

    def all_layers(self) -> list[nn.Module]:
        """Returns the layers of every stack, such as a teacher's. They are what is compiled or gathered in turn."""
        return [layer for stack in self.modules() if isinstance(stack, Stack) for layer in stack.layers]

    def whole_state(self) -> dict[str, Tensor]:
        """Returns what a checkpoint holds of the model: every parameter, and every buffer."""
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}
