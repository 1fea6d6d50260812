"""Silero's voice activity model at 16 kHz in plain PyTorch, with the weights that the silero-vad package ships.

The package's own loader needs torch.jit, which torch 2.16 removed.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

FRAME_SAMPLES = 512
# A frame's window starts this many samples early, and is extended by reflection at its end by as many.
_CONTEXT_SAMPLES = 64
_STFT_SIZE, _STFT_HOP = 256, 128
_CONV_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
_KERNEL_SIZE, _HIDDEN_SIZE = 3, 128


class SileroVad:
    def __init__(self, weights_path: Path) -> None:
        self.weights = load_file(weights_path)
        self.lstm = nn.LSTM(_HIDDEN_SIZE, _HIDDEN_SIZE)
        self.lstm.load_state_dict(
            {name: self.weights[f"lstm_cell.{name.removesuffix('_l0')}"] for name in self.lstm.state_dict()}
        )

    @torch.inference_mode()
    def compute_probabilities(self, waveforms: Tensor) -> Tensor:
        """Map `waveforms` [batch, frames * FRAME_SAMPLES] to probabilities of speech [batch, frames]."""
        windows = F.pad(waveforms, (_CONTEXT_SAMPLES, 0)).unfold(1, _CONTEXT_SAMPLES + FRAME_SAMPLES, FRAME_SAMPLES)
        # One row at a time, so that its activations stay in the CPU's cache.
        hidden_states, _ = self.lstm(torch.stack([self._encode_windows(row) for row in windows], dim=1))
        logits = hidden_states.relu() @ self.weights["final_conv.weight"].flatten() + self.weights["final_conv.bias"]
        return logits.sigmoid().T

    def _encode_windows(self, windows: Tensor) -> Tensor:
        """Map `windows` [frames, samples] to the LSTM's inputs [frames, _HIDDEN_SIZE]."""
        segments = F.pad(windows, (0, _CONTEXT_SAMPLES), mode="reflect").unfold(1, _STFT_SIZE, _STFT_HOP)
        # stft_conv is a windowed DFT, so its filter for frequency 0 is the window.
        spectrum = torch.fft.rfft(segments * self.weights["stft_conv.weight"][0, 0])
        features = (spectrum.real.square() + spectrum.imag.square()).sqrt()  # [frames, steps, channels]
        for name, stride in _CONV_STRIDES.items():
            # im2col and a matmul: conv1d is slow on inputs of at most 4 steps.
            columns = F.pad(features, (0, 0, 1, 1)).unfold(1, _KERNEL_SIZE, stride).flatten(2)
            features = F.linear(columns, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"]).relu()
        return features.squeeze(1)
