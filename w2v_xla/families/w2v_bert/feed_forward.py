"""The feed-forward block of w2v-BERT's layers, with its norm."""

from torch import Tensor, nn

from w2v_xla.config import ModelConfig
from w2v_xla.model.kernels import Function, Kernels
from w2v_xla.model.layers import LayerNorm, Linear
from w2v_xla.model.noise import Noise, dropout


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, kernels: Kernels, activation: Function):
        super().__init__()
        self.config, self.kernels, self.activation = config, kernels, activation
        width, inner = config.encoder_embed_dim, config.encoder_ffn_embed_dim
        self.norm = LayerNorm(width, kernels)
        self.expand, self.contract = Linear(width, inner, kernels), Linear(inner, width, kernels)

    def forward(self, x: Tensor, noise: Noise | None) -> Tensor:
        def contract(hidden: Tensor) -> Tensor:
            return self.contract(dropout(hidden, self.config.activation_dropout, noise, 0))

        added = self.kernels.after_activation(contract, self.expand(self.norm(x)), self.activation)
        return dropout(added, self.config.dropout, noise, 1)
