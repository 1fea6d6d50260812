"""How closely the audio that is drawn follows the shares that were asked for."""

from pathlib import Path
from typing import Any

import numpy as np

from w2v_xla import Config, load_config
from w2v_xla.data.buckets import make_buckets
from w2v_xla.data.layout import Layout
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.schedule import TrainingSchedule
from w2v_xla.data.table import TableBuilder

_LANGUAGES_AND_UPDATES = ((2, 1_000), (128, 1_000), (128, 10_000))


def made_up_languages(languages: int, most_clips: int, seconds: tuple[float, float]) -> Mixture:
    """The largest has a thousand times the clips of the smallest, and each has a typical length of its own."""
    rng, builder = np.random.default_rng(0), TableBuilder("made up", "/")
    for language, clips in enumerate(np.geomspace(most_clips, most_clips / 1_000, languages).astype(int).tolist()):
        for length in (rng.uniform(*seconds) * 16_000 * rng.lognormal(0, 0.4, clips)).astype(int).tolist():
            builder.add("", length, language=f"l{language}")
    return Mixture([builder.build()])


def drawn(mixture: Mixture, config: Config, updates: int) -> tuple[np.ndarray, int]:
    """Each corpus's share of the audio in these updates, without padding, and the number of shapes that they have."""
    buckets = make_buckets(mixture, config, config.data.num_buckets)
    schedule = TrainingSchedule(buckets, config.train.seed, Layout().accumulation_steps(config.train))
    samples, shapes = np.zeros(len(mixture.names)), set()
    for step in schedule.steps(0, updates, Layout(schedule.micro_batches)):
        clips = np.array([batch.clips for batch in step.micro_batches])
        np.add.at(samples, mixture.corpus_ids[clips], np.minimum(mixture.lengths[clips], step.samples))
        shapes.add((clips.shape, step.samples))
    return samples / samples.sum(), len(shapes)


def shares_drawn(folder: Path) -> dict[str, Any]:
    """By languages x updates."""
    results = {}
    for languages, updates in _LANGUAGES_AND_UPDATES:
        mixture = made_up_languages(languages, 100_000, (3, 25))
        config = load_config("tpu_base", ["data.sampling_alpha=0.5"])
        asked = np.sqrt(mixture.usable_samples(config.shortest_clip))
        shares, shapes = drawn(mixture, config, updates)
        error = float(np.abs(shares * asked.sum() / asked - 1).max())
        results[f"{languages} x {updates:,}"] = {"worst_share_error": error, "shapes": shapes}
    return results
