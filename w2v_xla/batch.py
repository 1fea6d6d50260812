"""What the data layer hands to the model."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

EMPTY_SLOT = -1


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Holds G micro-batches of one bucket, their rows one after another: B rows in all.

    A row has S samples, which make T frames. Its masked frames are packed into M slots. A row of length 0 stands for
    no clip and adds nothing to the loss. This is what the encoder takes; a head's batch adds tensors of its own.
    """

    waveforms: Tensor  # [B, S] float32
    lengths: Tensor  # [B] int32, in samples
    noise_keys: Tensor  # [B] int32: seeds each row's dropout and other noise
    masked_frames: Tensor  # [B, M] int32: the frame in each slot, or EMPTY_SLOT
    channel_mask: Tensor | None = None  # [B, encoder_embed_dim] bool
    kept_layers: Tensor  # [G, layers] bool: LayerDrop

    @property
    def micro_batches(self) -> int:
        return self.kept_layers.shape[0]

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return dataclasses.replace(self, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def pin_memory(self) -> Self:
        """DataLoader looks for a method of this name."""
        return self.map(lambda tensor: tensor.pin_memory())


def concatenate(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    joined = {name: torch.cat([getattr(batch, name) for batch in batches]) for name in first.tensors()}
    return dataclasses.replace(first, **joined)
