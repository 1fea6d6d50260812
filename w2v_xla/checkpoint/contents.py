"""What a checkpoint holds, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from w2v_xla.config import Config
from w2v_xla.lazy import Source


@dataclass
class State:
    """Holds the tensors of a run, which are on the host or are read when they are wanted."""

    model: Mapping[str, Source]
    optimizer: Mapping[str, Source] = field(default_factory=dict)
    ema: Mapping[str, Source] = field(default_factory=dict)


@dataclass
class Progress:
    """Holds all that a run needs in order to go on, beside its tensors and its config."""

    update: int = 0
    corpus: str = ""  # its fingerprint
    interval: dict[str, float] = field(default_factory=dict)
    streaks: dict[str, int] = field(default_factory=dict)
    bad_files: list[str] = field(default_factory=list)
    best_update: int | None = None
    best_loss: float | None = None  # the objective's score, which may be an error rate
    start_loss: float | None = None  # the same score at update 0, of a run that began from trained weights
    validation: str | None = None  # the fingerprint of what those two were measured on
    validation_due: bool = False  # the weights were saved first, and this update's validation has yet to end
    kept: list[int] = field(default_factory=list)  # updates that earlier settings kept for good
    unreadable: list[str] | None = None  # files that were named as such at the last start
    unused: list[int] = field(default_factory=list)  # clips that were held out or of no use when the run began
    release: int = 4  # that began the run, whose rules it keeps. The first counts as the second.
    transcripts: str | None = None  # their fingerprint, if the objective reads them


@dataclass
class Checkpoint:
    path: str
    config: Config
    progress: Progress
    state: State
