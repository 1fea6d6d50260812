"""A word's confidence: the model's probability that the frames around it write just that word."""

from collections.abc import Sequence

import numpy as np
import torch

from w2v_xla.config import Config
from w2v_xla.inference.transcripts import MARGIN_SECONDS
from w2v_xla.objectives.ctc.model import BLANK
from w2v_xla.objectives.ctc.text import runs


def log_confidences(
    emissions: np.ndarray, outputs: np.ndarray, spans: Sequence[tuple[int, int]], config: Config
) -> np.ndarray:
    """Takes log-probabilities [frames, symbols], the chosen outputs [frames], and each word's first and stop frame.

    A word's frames take in the gaps beside it, where a letter or a space may be missing.
    """
    margin = round(MARGIN_SECONDS * config.data.sample_rate / config.head_hop)
    before, after = [0, *(stop for _, stop in spans)], [*(first for first, _ in spans[1:]), len(outputs)]
    found = np.zeros(len(spans))
    for n, (first, stop) in enumerate(spans):
        frames = slice(max(before[n], first - margin), min(after[n], stop + margin))
        found[n] = log_probability(emissions[frames], runs(outputs[frames])[0])
    return found


def log_probability(emissions: np.ndarray, labels: np.ndarray | Sequence[int]) -> float:
    """Sums over all the ways in which log-probabilities [frames, symbols] write the labels."""
    inputs, targets = torch.from_numpy(emissions), torch.as_tensor(labels, dtype=torch.long)
    frames, count = torch.tensor(len(inputs)), torch.tensor(len(targets))
    return min(0, -torch.nn.functional.ctc_loss(inputs, targets, frames, count, BLANK, "sum").item())
