"""The forms of the model's kernels that the CPU and CUDA share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_xla import torch_private
from w2v_xla.model.kernels import Kernels, Layer, padding_bias
from w2v_xla.model.noise import Noise
from w2v_xla.model.ops import without_autocast


class FusedKernels(Kernels):
    """These devices have PyTorch's fused operations, and take any shape."""

    draws_attention_dropout = True

    def __init__(self, has_split_weights: bool = False):
        self.has_split_weights = has_split_weights

    def layer_drop(self, layer: Layer, x: Tensor, valid: Tensor, noise: Noise | None, kept: Tensor) -> Tensor:
        """Runs the layer on the kept rows alone. `kept` is on the host."""
        count = int(kept.sum())
        if count == len(x):
            return layer(x, valid, noise)
        if count == 0 and not self.has_split_weights:  # With them, the other processes wait for this one's part.
            return x
        if count < 2:  # torch.compile would make another graph for a single row.
            return super().layer_drop(layer, x, valid, noise, kept)
        # The rows come in stretches, so no index has to go to the device.
        sizes, chosen = kept.unique_consecutive(return_counts=True)[1].tolist(), slice(int(not kept[0]), None, 2)
        stretches = list(x.split(sizes))
        keys = noise and Noise(torch.cat(noise.keys.split(sizes)[chosen]))
        y = layer(torch.cat(stretches[chosen]), torch.cat(valid.split(sizes)[chosen]), keys)
        stretches[chosen] = y.to(x.dtype).split(sizes[chosen])
        return torch.cat(stretches)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None) -> Tensor:
        """The fused kernel never stores the weights. Its dropout draws from the device's generator."""
        # An empty row sees all its padding: some kernels give NaN gradients where every score is far below zero.
        bias = padding_bias(valid | ~valid.any(1, keepdim=True), q.dtype)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, bias, 0.0 if noise is None else dropout).transpose(1, 2)

    def causal_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        """It is computed in fp32, as oneDNN's bf16 form can hang.

        Time is the image's height: along its width, oneDNN's gradient takes five times as long.
        """
        with without_autocast(x):
            image = F.pad(x.float(), (0, 0, weight.shape[2] - 1, 0))[:, :, None].permute(0, 3, 1, 2)
            return F.conv2d(image, weight[..., None], groups=len(weight)).squeeze(3).mT.to(x.dtype)

    def weight_norm(self, direction: Tensor, magnitude: Tensor) -> Tensor:
        return torch_private.weight_norm(direction, magnitude, 2)
