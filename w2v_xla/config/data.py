"""The settings of the audio and of its masks."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from w2v_xla.config.setting import Checks, StrictConfig, setting

SPAN_DISTRIBUTIONS = ("static", "uniform", "normal", "poisson")
SYNTHETIC = "synthetic"
SOURCE_KEYS = ("data.train", "data.valid")

if TYPE_CHECKING:
    Sources = str | list[str] | None
else:
    Sources = Any  # OmegaConf takes no list in a union.


def as_sources(value: Sources) -> list[str]:
    return [value] if value and isinstance(value, str) else list(value or ())


@dataclass
class DataConfig(StrictConfig):
    section = "data"

    train: Sources = setting(
        None,
        "A [manifest](manifests.md), a folder that holds one, a folder of audio, or `synthetic`. A list of them, "
        "`[a,b]`, is a [mixture](data.md#mixtures).",
        shown="`W2V_DATA`",
    )
    valid: Sources = setting(
        None, 'The same for validation. `""` turns it off.', shown="the validation split of each that has one"
    )
    sampling_alpha: float = setting(
        1.0, "The corpora's shares of the audio follow their hours to this power. XLS-R used 0.5; 0 makes them equal."
    )
    weights: list[float] | None = setting(
        None, "Sets the shares outright: a number for each entry of `data.train`, or for each corpus."
    )
    sample_rate: int = setting(16_000, "Other rates are resampled to this.")
    min_samples: int = setting(32_000, "Shorter clips are left out.")
    max_samples: int = setting(
        250_000,
        "Longer clips are cropped at random in training, and scored in pieces in validation. CTC skips them.",
    )
    normalize: bool = setting(False, "Scale each crop to zero mean and unit variance.")
    speed_perturbation: float = setting(
        0.0, "Each training clip is [played faster or slower](data.md#speed-perturbation), by up to this share."
    )
    num_buckets: int = setting(8, "How many lengths batches come in. Each compiles one graph.")
    fit: str = setting("pad", "`pad` each clip up to its bucket, or `crop` it down. Validation always pads.")
    num_workers: int | None = setting(
        None,
        "Loader processes. It does not change the result.",
        shown="a quarter of the cores, or three quarters for a GPU; 1 to 16",
        limit=512,
    )
    max_bad_fraction: float = setting(
        0.05,
        "The run stops when more than this share of the files cannot be read. See [bad files](data.md#bad-files).",
    )
    max_left_out_fraction: float = setting(
        0.25,
        "A new run stops when more than this share of a corpus's audio is too short, too long or without a transcript.",
    )
    skip_missing: bool = setting(
        False,
        "Leave out any file that is missing or forbidden, even where that looks like [failing "
        "storage](long-runs.md#when-storage-fails).",
    )

    def check(self) -> None:
        check = Checks("data.", self)
        for name in ("train", "valid"):
            sources = as_sources(getattr(self, name))
            check.that(all(sources) and len(set(sources)) == len(sources), name, "a list of different paths")
        check.within(0, 10, "sampling_alpha")
        if self.weights is not None:
            usable = bool(self.weights) and all(0 < weight < math.inf for weight in self.weights)
            check.that(usable, "weights", "a list of numbers above 0 (to leave a corpus out, take it off data.train)")
        check.within(1_000, 768_000, "sample_rate")
        check.at_least(0, "min_samples", "num_workers")
        check.within(1, 100_000_000, "max_samples")
        check.that(self.min_samples <= self.max_samples, "min_samples", f"at most data.max_samples, {self.max_samples}")
        check.within(0, 0.5, "speed_perturbation")
        check.within(1, 256, "num_buckets")
        check.one_of("fit", ("pad", "crop"))
        check.within(0, 1, "max_bad_fraction", "max_left_out_fraction")


@dataclass
class MaskingConfig(StrictConfig):
    section = "masking"

    mask_prob: float = setting(
        0.65,
        "Span starts per frame times the span's length. Spans overlap, so 0.65 masks about 49%. For data2vec it is "
        "the share that is masked.",
    )
    mask_length: int = setting(10, "Frames in a span.", limit=100_000)
    mask_selection: str = setting(
        "static",
        "Span lengths: `static`, `uniform`, `normal` or `poisson`. Random lengths need a slot for every frame, so "
        "the loss costs more.",
    )
    mask_other: float = setting(
        0.0, "The shortest span for `uniform`; the standard deviation for `normal`.", limit=100_000
    )
    no_mask_overlap: bool = setting(False, "Keep spans apart.")
    mask_min_space: int = setting(1, "Frames between spans that are kept apart.")
    require_same_masks: bool = setting(
        False,
        "In training, unmask random frames until each row of a micro-batch has as many as the row with the fewest. "
        "fairseq recipes that crop turn it on. data2vec always masks as many in clips of one length.",
    )
    mask_channel_prob: float = setting(0.0, "As `mask_prob`, for spans of channels, which are set to zero.")
    mask_channel_length: int = setting(10, "Channels in a span.", limit=100_000)
    mask_channel_selection: str = setting("static", "As `mask_selection`.")
    mask_channel_other: float = setting(0.0, "As `mask_other`.", limit=100_000)
    no_mask_channel_overlap: bool = setting(False, "As `no_mask_overlap`.")
    mask_channel_min_space: int = setting(1, "As `mask_min_space`.")

    def check(self) -> None:
        check = Checks("masking.", self)
        for prefix in ("mask", "mask_channel"):
            check.within(0, 1, f"{prefix}_prob")
            check.at_least(1, f"{prefix}_length")
            check.at_least(0, f"{prefix}_other", f"{prefix}_min_space")
            check.one_of(f"{prefix}_selection", SPAN_DISTRIBUTIONS)
            if getattr(self, f"{prefix}_selection") == "uniform":
                check.within(0, 2 * getattr(self, f"{prefix}_length"), f"{prefix}_other")
