"""Dropout masks and Gumbel noise, hashed from one key per row.

A device's own generator would give other numbers on each kind of device, in each layout and for each amount of
padding. It is also slow on a TPU, where it writes 32 bits to memory for every element that dropout might drop.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


ODD = _int32(0x9E3779B1)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shifts as for unsigned words. The low bits are cleared first: torch_xla divides, which rounds towards zero."""
    return ((x & -(2**bits)) >> bits) & (2 ** (32 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    """Applies Chris Wellons's lowbias32 hash."""
    x = (x ^ _shift_right(x, 16)) * 0x7FEB352D
    x = (x ^ _shift_right(x, 15)) * _int32(0x846CA68B)
    return x ^ _shift_right(x, 16)


class Noise(NamedTuple):
    keys: Tensor  # [B] int32

    def fork(self, branch: int) -> "Noise":
        """Returns an unrelated stream for each `branch`. Use each stream once."""
        return Noise(self.keys * ODD + _int32((branch + 1) * 0x85EBCA6B))

    def words(self, count: int) -> Tensor:
        """Draws random int32 words [B, count]. A longer draw begins with the shorter one."""
        return _mix(self.keys[:, None] + torch.arange(count, dtype=torch.int32, device=self.keys.device))

    def gumbel(self, frames: int, groups: int, codes: int) -> Tensor:
        """Draws noise [B, frames, groups, codes] in fp32: in bf16 it would be biased and sometimes infinite."""
        uniform = ((self.words(frames * groups * codes) & 0x7FFFFF).float() + 0.5) / 2**23
        return -(-uniform.log()).log().unflatten(1, (frames, groups, codes))


def kept(row_words: Tensor, column_words: Tensor, drop_prob: float) -> Tensor:
    """Makes a dropout mask [..., rows, columns] from random words [..., rows] and [..., columns].

    It takes three integer operations an element, so a compiler can cheaply redo it wherever the mask is used.
    """
    return (row_words[..., :, None] ^ column_words[..., None, :]).mul_(ODD) >= drop_threshold(drop_prob)


def drop_threshold(drop_prob: float) -> int:
    """Returns the int32 below which that share of all lie."""
    return int(drop_prob * 2**32) - 2**31


def dropout(x: Tensor, prob: float, noise: Noise | None, branch: int) -> Tensor:
    """Drops elements of x [B, T, C]. Without noise, as in evaluation, it does nothing."""
    if noise is None or prob == 0:
        return x
    _, frames, channels = x.shape
    words = noise.fork(branch).words(channels + frames)
    return x * kept(words[:, channels:], words[:, :channels], prob) * (1 / (1 - prob))


# An autograd.Function takes them as one argument: without gradients, torch.compile misplaces those of a `*words`.
Words = tuple[Tensor, ...]


def attention_words(noise: Noise | None, heads: int, frames: int) -> Words:
    """Draws the words of `kept` for attention's weights, [B, heads, T] and [B, 1, T]. Without noise there are none."""
    if noise is None:
        return ()
    words = noise.words(frames * (heads + 1)).unflatten(1, (frames, heads + 1)).transpose(1, 2).contiguous()
    return words[:, 1:], words[:, :1]
