"""The convolutions that turn a waveform into frames. Tensors are channels-last throughout."""

import functools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_xla.config import Config, ModelConfig
from w2v_xla.model.encoder import FrontEnd, Projected
from w2v_xla.model.kernels import NORM_EPS, Kernels
from w2v_xla.model.layers import LayerNorm
from w2v_xla.model.noise import Noise, dropout
from w2v_xla.model.ops import index_put, length_mask, scale_gradient, sliding_windows, windows_within, without_autocast
from w2v_xla.model.quantizer import GumbelQuantizer

_DROPOUT, _GUMBEL = 0, 2  # Branches of a batch's noise.


class Convolutions(FrontEnd):
    def __init__(self, config: Config, kernels: Kernels):
        super().__init__()
        self.config = model = config.model
        channels, width = model.conv_layers[-1].channels, model.encoder_embed_dim
        self.feature_encoder = FeatureEncoder(model, kernels).requires_grad_(model.feature_grad_mult > 0)
        self.feature_norm: nn.Module = LayerNorm(channels, kernels)
        self.input_quantizer = GumbelQuantizer(channels, model.input_code_dim, model) if model.quantize_input else None
        self.input_projection = nn.Linear(model.input_code_dim, width) if model.quantize_input else nn.Identity()
        self.feature_projection = nn.Linear(channels, width) if model.projects_features else nn.Identity()

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        features, valid = self.feature_encoder(waveforms, lengths)
        return scale_gradient(features, self.config.feature_grad_mult) if features.requires_grad else features, valid

    def project(
        self, features: Tensor, valid: Tensor, noise: Noise | None, micro_batches: int, temperature: Tensor | float
    ) -> Projected:
        features = self.feature_norm(features)
        x = dropout(self.feature_projection(features), self.config.dropout_input, noise, _DROPOUT)
        if self.input_quantizer is None:
            return Projected(x, features)
        quantized = self.input_quantizer(x, valid, micro_batches, temperature, noise and noise.fork(_GUMBEL))
        return Projected(self.input_projection(quantized.vectors), features, quantized.perplexities)

    def parts_to_compile(self) -> list[nn.Module]:
        """Returns the norms, which would otherwise keep their largest tensors in fp32. Convolutions gain nothing."""
        return list(self.feature_encoder.norms) if self.feature_encoder.has_layer_norms else []


class FeatureEncoder(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels):
        super().__init__()
        self.kernels, self.hop, self.receptive_field = kernels, config.hop, config.receptive_field
        self.first_layer = config.conv_layers[0]
        self.convs = nn.ModuleList()
        inputs = 1
        for channels, kernel, stride in config.conv_layers:
            conv = nn.Conv1d(inputs, channels, kernel, stride, bias=config.conv_bias)
            nn.init.kaiming_normal_(conv.weight)
            self.convs.append(conv)
            inputs = channels
        self.has_layer_norms = config.extractor_mode == "layer_norm"
        widths = [layer.channels for layer in config.conv_layers]
        self.norms = nn.ModuleList(
            [LayerNorm(width, kernels) for width in widths]
            if self.has_layer_norms
            else [nn.GroupNorm(widths[0], widths[0])]
        )

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Maps waveforms [B, S] with lengths [B] to features [B, T, C], and which frames are not padding [B, T]."""
        first, (channels, kernel, stride) = cast(nn.Conv1d, self.convs[0]), self.first_layer
        waveforms = index_put(waveforms, ~length_mask(lengths, waveforms.shape[1]), 0.0)
        windows = sliding_windows(waveforms, kernel, stride, (waveforms.shape[1] - kernel) // stride + 1)
        weight = first.weight.flatten(1).T
        if self.has_layer_norms:
            weight, bias = weight.expand(len(waveforms), -1, -1), first.bias
        else:
            inside = windows_within(lengths, windows.shape[1], kernel, stride)
            norm = cast(nn.GroupNorm, self.norms[0])
            windows, weight = fold_group_norm(windows, inside, weight, norm.weight)
            bias = norm.bias  # The norm subtracts the convolution's own bias again.

        frames = (waveforms.shape[1] - self.receptive_field) // self.hop + 1
        passes = self.kernels.encoder_passes(windows.shape[:2].numel() * channels)
        parts = self._in_chunks(windows, frames).chunk(passes, dim=1)
        x = torch.cat([self._convolve(part, weight, bias) for part in parts], dim=1)[:, :frames]
        return x, windows_within(lengths, frames, self.receptive_field, self.hop)

    def _convolve(self, windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Maps windows [B, chunks, W, K], given the first layer's weight [B, K, C], to the chunks' frames [B, T, C]."""
        x = self.kernels.first_conv(windows, weight, bias)
        for index, conv in enumerate(cast(list[nn.Conv1d], list(self.convs))[1:]):
            convolve = functools.partial(self.kernels.conv, weight=conv.weight, bias=conv.bias, stride=conv.stride[0])
            x = self.kernels.after_activation(convolve, self._normalise(x, index))
        return F.gelu(self._normalise(x, -1)).reshape(len(windows), -1, x.shape[2])

    def _in_chunks(self, windows: Tensor, frames: int) -> Tensor:
        """Cuts [B, W, K] into [B, chunks, W', K]. Each chunk overlaps the next enough to make its frames by itself."""
        chunks, (_, kernel, stride) = self.kernels.encoder_chunks(frames), self.first_layer
        per_frame, field = self.hop // stride, (self.receptive_field - kernel) // stride + 1
        step = -(-frames // chunks) * per_frame
        return sliding_windows(windows, step - per_frame + field, step, chunks)

    def _normalise(self, x: Tensor, index: int) -> Tensor:
        return self.norms[index](x) if self.has_layer_norms else x


def fold_group_norm(windows: Tensor, inside: Tensor, weight: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """Makes centred windows [B, W, K] and weights [B, K, C] whose product is GroupNorm(windows @ weight) less bias.

    A channel's variance over time is w' cov w, with the K x K covariance of the windows. So the statistics never
    touch the first layer's output, the largest tensor of the model, and leaving padding out (`inside` [B, W]) is free.
    """
    with without_autocast(windows):
        count = inside.sum(1, dtype=torch.float32).clamp(min=1)[:, None, None]
        mean = index_put(windows, ~inside, 0.0).sum(1, keepdim=True) / count
        centred = index_put(windows - mean, ~inside, 0.0)
        covariance = centred.transpose(1, 2) @ centred / count
        # Not a matrix product, which TPUs and TF32 round: for a high-pass filter, the terms nearly cancel.
        variance = (covariance[..., None] * (weight[:, None] * weight[None])).sum((1, 2))
        return centred, weight * (gain * (variance.clamp(min=0) + NORM_EPS).rsqrt())[:, None]
