"""The forms of the model's kernels that a CPU runs fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_xla.backends.cpu.attention import attention_in_pieces
from w2v_xla.backends.cpu.capability import has_bf16_instructions, is_intel
from w2v_xla.backends.cpu.conv import conv_as_products
from w2v_xla.backends.fused_kernels import FusedKernels
from w2v_xla.model.kernels import Function, positional_conv_by_group
from w2v_xla.model.noise import Noise
from w2v_xla.model.ops import compute_dtype, without_autocast

_FRAMES_PER_CHUNK = 10
_VALUES_PER_PASS = 2**22
_WIDE = 256
_LARGE_WEIGHT = 2**23  # Large's positional convolution


class CpuKernels(FusedKernels):
    draws_attention_dropout = False
    # oneDNN's products then beat MKL's, which uses none on AMD's processors. With AVX2 they can take twice as long.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    has_bf16, is_intel = has_bf16_instructions(), is_intel()

    def encoder_chunks(self, frames: int) -> int:
        """oneDNN's backward pass is several times faster on many short rows than on a few long ones."""
        return -(-frames // _FRAMES_PER_CHUNK)

    def encoder_passes(self, values: int) -> int:
        """Small tensors stay in the cache, and fit into the holes that the transformer leaves in the heap."""
        return -(-values // _VALUES_PER_PASS)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None) -> Tensor:
        if noise is None or dropout == 0:
            return super().attention(q, k, v, valid, dropout, noise)
        return attention_in_pieces(q, k, v, valid, dropout, noise)

    def biased_attention(
        self, q: Tensor, k: Tensor, v: Tensor, valid: Tensor, dropout: float, noise: Noise | None, bias: Tensor
    ) -> Tensor:
        return attention_in_pieces(q, k, v, valid, dropout, noise, bias.to(q.dtype))

    def after_activation(self, layer: Function, x: Tensor, activation: Function = F.gelu) -> Tensor:
        """Keeps x and not its activation. Only that runs twice: a recomputation ends once `layer` has its input."""
        return self.recompute(lambda x: layer(activation(x)), x) if x.requires_grad else layer(activation(x))

    def conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        """With few channels, the products' copies cost more than they save."""
        is_trained = torch.is_grad_enabled() and weight.requires_grad
        pays = min(weight.shape[:2]) >= _WIDE and (is_trained or self.has_avx512)
        return (conv_as_products if pays and self._has_products(x) else super().conv)(x, weight, bias, stride)

    def positional_conv(self, x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
        """With one channel in each group it is computed in fp32, as oneDNN's bf16 form can hang.

        For the gradient of a large weight, oneDNN would make several copies of all of it.
        """
        if weight.shape[1] > 1:
            by_group = weight.requires_grad and weight.numel() >= _LARGE_WEIGHT
            return (positional_conv_by_group if by_group else super().positional_conv)(x, weight, bias, groups)
        dtype = compute_dtype(x)
        with without_autocast(x):
            return super().positional_conv(x.float(), weight.float(), bias.float(), groups).to(dtype)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A convolution goes to oneDNN, and F.linear goes to MKL, which is the faster on Intel's processors."""
        if self.has_avx512 and not self.is_intel and self._has_products(x):
            return self.conv(x, weight[:, :, None], bias, 1)
        return F.linear(x, weight, bias)

    def _has_products(self, x: Tensor) -> bool:
        """Where oneDNN emulates bf16, its one-tap convolution gives wrong numbers for rows of five frames."""
        return self.has_bf16 or compute_dtype(x) != torch.bfloat16
