"""Kaldi's log-mel filterbanks, normalised over each clip, with neighbouring frames side by side."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.config import Config
from w2v_xla.errors import W2vError
from w2v_xla.model.encoder import FrontEnd, Projected
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.layers import LayerNorm
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import index_put, length_mask, sliding_windows, windows_within, without_autocast

WINDOW, HOP, _FFT_SIZE = 400, 160, 512  # in samples
_LOWEST_HZ, _PRE_EMPHASIS, _FLOOR, _VARIANCE_EPS = 20, 0.97, 2.0**-23, 1e-7
_DROPOUT = 0  # A branch of a batch's noise.


def as_conv_layers(bins: int, stacked: int) -> str:
    """Returns the model.conv_feature_layers that has the same frames and channels."""
    return str([(bins, WINDOW, HOP), (bins * stacked, stacked, stacked)])


class Filterbanks(FrontEnd):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__()
        self.config, self.sample_rate, layers = config.model, config.data.sample_rate, config.model.conv_layers
        self.bins, self.stacked = layers[0].channels, layers[-1].stride
        if str([tuple(layer) for layer in layers]) != as_conv_layers(self.bins, self.stacked):
            raise W2vError(
                "With model.front_end=filterbanks, model.conv_feature_layers gives the bins and how many frames are "
                f"stacked, as in '{as_conv_layers(80, 2)}'; got '{config.model.conv_feature_layers}'"
            )
        if config.model.quantize_input:
            raise W2vError("model.quantize_input needs model.front_end=convolutions.")
        self.feature_norm = LayerNorm(layers[-1].channels, kernels)
        self.feature_projection = nn.Linear(layers[-1].channels, config.model.encoder_embed_dim)

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        count, frames = (waveforms.shape[1] - WINDOW) // HOP + 1, self.config.frames(waveforms.shape[1])
        with without_autocast(waveforms):
            waveforms = index_put(waveforms, ~length_mask(lengths, waveforms.shape[1]), 0.0)
            energies = self._log_mel(sliding_windows(2**15 * waveforms, WINDOW, HOP, count))
            features = _normalised(energies, windows_within(lengths, count, WINDOW, HOP))
        stacked = features[:, : frames * self.stacked].reshape(len(features), frames, -1)
        return stacked, windows_within(lengths, frames, self.config.receptive_field, self.config.hop)

    def project(
        self, features: Tensor, valid: Tensor, noise: Noise | None, micro_batches: int, temperature: Tensor | float
    ) -> Projected:
        features = self.feature_norm(features)
        x = self.feature_projection(features)
        return Projected(dropout(x, self.config.dropout_input, noise, _DROPOUT), features)

    def _log_mel(self, windows: Tensor) -> Tensor:
        """Maps windows [B, W, 400] to [B, W, bins]. The transform is a product, as XLA would run an FFT on the host."""
        windows = windows - windows.mean(2, keepdim=True)
        windows = windows - _PRE_EMPHASIS * torch.cat([windows[..., :1], windows[..., :-1]], 2)
        taps, tones = (torch.arange(n, dtype=torch.int32, device=windows.device) for n in (WINDOW, _FFT_SIZE // 2 + 1))
        povey = (taps.float() * (math.pi / (WINDOW - 1))).sin().abs() ** 1.7
        angles = ((taps[:, None] * tones) & (_FFT_SIZE - 1)).float() * (2 * math.pi / _FFT_SIZE)
        real, imaginary = _exact_product(windows * povey, torch.cat([angles.cos(), angles.sin()], 1)).chunk(2, dim=2)
        energies = _exact_product(real * real + imaginary * imaginary, self._triangles(tones))
        return energies.clamp(min=_FLOOR).log()

    def _triangles(self, tones: Tensor) -> Tensor:
        """Returns the filters [tones, bins], which are triangles on the mel scale."""
        lowest, highest = (math.log1p(hz / 700) for hz in (_LOWEST_HZ, self.sample_rate // 2))
        mels = (tones.float() * (self.sample_rate / _FFT_SIZE / 700)).log1p()
        places = (mels - lowest) * ((self.bins + 1) / (highest - lowest))
        return F.relu(1 - (places[:, None] - torch.arange(1, self.bins + 1, device=tones.device)).abs())


def _normalised(x: Tensor, inside: Tensor) -> Tensor:
    """Gives each bin of x [B, W, bins] zero mean and unit variance over the windows that are `inside` [B, W]."""
    count = inside.float().sum(1)[:, None, None]
    x = index_put(x - x[:, :1], ~inside, 0.0)  # So that a bin that never changes is exactly 0, and not its rounding.
    centred = index_put(x - x.sum(1, keepdim=True) / count.clamp(min=1), ~inside, 0.0)
    return centred * ((centred * centred).sum(1, keepdim=True) / (count - 1).clamp(min=1) + _VARIANCE_EPS).rsqrt()


def _exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """Computes x @ weight to all of fp32's bits. A TPU keeps 8 of each factor and TF32 11, which buries weak tones."""
    (x1, x2, x3), (w1, w2, w3) = _in_thirds(x), _in_thirds(weight)
    return x1 @ w1 + ((x1 @ w2 + x2 @ w1) + (x1 @ w3 + x2 @ w2 + x3 @ w1))


def _in_thirds(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits x into terms of 8 bits each, by Veltkamp's method: XLA may remove a cast to bf16 and back."""

    def rounded(y: Tensor) -> Tensor:
        scaled = y * (2**16 + 1)
        return scaled - (scaled - y)

    second = rounded(rest := x - (first := rounded(x)))
    return first, second, rest - second
