"""Recordings whose samples spell out a text, and a stand-in for the network that reads them."""

import numpy as np
import soundfile
import torch

from tests.helpers import run_config

SYMBOLS = list(" 'abcdefghijklmnopqrstuvwxyzéжю<>&;\"-{\\}日本語น้ำ")
FRAMES = ("model.conv_feature_layers=[(8,20,20), (8,4,4), (12,4,4)]", "data.normalize=false", "data.min_samples=2000")
HOP, UNSURE = 320, "~"


def frames_of(text, pause=0.0):
    """Returns an output for each frame. After ~ a word's letters are doubtful, which adds a half to them."""
    frames, doubt = [], 0
    for letter in f"{text} ":
        doubt = 0.5 if letter == UNSURE else doubt * (letter != " ")
        frames += [SYMBOLS.index(letter) + 1 + doubt, 0, 0] if letter != UNSURE else []
    return frames + [0] * round(50 * pause)


def record(path, *lines, pause=1.0):
    """Writes the lines with a pause before and after each, and returns each one's first and last second."""
    frames, spans = [0] * round(50 * pause), []
    for line in lines:
        own = frames_of(line)
        spans.append((len(frames) / 50, (len(frames) + len(own) - 5) / 50))
        frames += frames_of(line, pause)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.repeat(frames, HOP) / 128, 16_000, "PCM_16")
    return spans


def read_off_the_samples(_, layers, waveforms, lengths):
    heard = waveforms[:, ::HOP] * 128
    sureness = torch.where(heard % 1 > 0.25, 3.5, 14.0)[..., None]
    return (sureness * torch.eye(1 + len(SYMBOLS))[(heard + 0.25).long()]).log_softmax(2)


def fine_tuning_config(data, run_dir, model):
    """Return the config of one update from `model`, on recordings of up to 12 s that `record` wrote."""
    sizes = ("data.max_samples=192000", "train.batch_seconds=12", "train.device_batch_seconds=12", "data.num_buckets=1")
    settings = (f"init_from={model}", "objective=ctc", "train.max_updates=1", "data.max_left_out_fraction=0.99")
    return run_config(data, run_dir, *FRAMES, *sizes, *settings)


def sentences(count, seed=0, words=(6, 14)):
    rng, letters = np.random.default_rng(seed), list("aaeeiioouttnnssrrhldcmfpgwybvk")
    vocabulary = ["".join(np.random.default_rng(n).choice(letters, 2 + n % 6)) for n in range(400)]
    return [" ".join(rng.choice(vocabulary, rng.integers(*words))) for _ in range(count)]
