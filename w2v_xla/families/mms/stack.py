"""The transformer with adapters, which with the head are all that differs between MMS's languages."""

from typing import cast

from torch import Tensor, nn

from w2v_xla.config import Config
from w2v_xla.families.mms.settings import MmsConfig
from w2v_xla.families.wav2vec2.transformer import Transformer, TransformerLayer
from w2v_xla.model.kernels import Kernels
from w2v_xla.model.layers import LayerNorm, Linear


class Adapter(nn.Module):
    def __init__(self, width: int, inner: int, kernels: Kernels):
        super().__init__()
        self.norm = LayerNorm(width, kernels)
        self.down, self.up = Linear(width, inner, kernels), Linear(inner, width, kernels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(self.down(self.norm(x)).relu())


class MmsTransformer(Transformer):
    @staticmethod
    def new_layer(config: Config, kernels: Kernels) -> TransformerLayer:
        inner = cast(MmsConfig, config.section_of("model.stack")).adapter_dim
        return TransformerLayer(config.model, kernels, adapter=Adapter(config.model.encoder_embed_dim, inner, kernels))

    def adapters(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Adapter)]
