"""All that the trainer, the planner, the report and the commands know of an objective."""

import logging
import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from w2v_xla.batch import Batch
from w2v_xla.config import Config
from w2v_xla.config.parts import OBJECTIVES
from w2v_xla.data.buckets import Windows
from w2v_xla.data.collater import Collater
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.table import Clip
from w2v_xla.errors import W2vError, printable
from w2v_xla.lazy import Source
from w2v_xla.model.encoder import Model
from w2v_xla.model.kernels import Kernels

log = logging.getLogger(__name__)

# None stands for a value that is unknown or not finite, which JSON cannot hold.
Metrics = dict[str, Any]
Settings = dict[str, Any]  # by dotted key
Weights = Mapping[str, Source]


class Figure(NamedTuple):
    """Says how a metric is shown."""

    key: str
    title: str  # of its chart in the report
    label: str | None = None  # in the log's lines, if it is there
    form: str = ".3f"
    level: tuple[str, float] | None = None  # a line across the chart, and its name
    from_zero: bool = False  # the chart's axis


class Alarm(NamedTuple):
    """An alarm warns that a run has gone wrong, once a condition on its metrics has lasted."""

    name: str  # under which checkpoints hold its streak
    patience: int  # in updates
    condition: Callable[[Metrics], bool]
    warning: Callable[[Metrics, int], str]  # given the updates that it has lasted
    is_final: bool = False  # A run does not recover from it, and so stops unless health.stop=false.


class Prediction(NamedTuple):
    """Holds what the model gave for a validation clip, or for a window of it."""

    start: int  # in samples
    samples: int
    outputs: list[np.ndarray]


class ClipScore(NamedTuple):
    """Holds the host's score of one validation clip."""

    sums: dict[str, int]  # `metrics` gets them beside the totals
    example: dict[str, Any]  # for the report, if this clip is one of the few


class Objective(ABC):
    """A subclass needs `totals`, `count`, `model` and `loss`. The other members have defaults."""

    # The names of what `loss` returns. The first is "loss", which is what training lowers.
    totals: ClassVar[tuple[str, ...]]
    # The one of them that counts what the others are sums over. Gradients and metrics are divided by it.
    count: ClassVar[str]
    # Whether torch.compile can take `loss` into the model's graph.
    compiles_loss: ClassVar[bool] = True

    def __init__(self, config: Config):
        self.config = config

    # The step.

    @abstractmethod
    def model(self, kernels: Kernels) -> Model:
        """Returns a new model. It is called as `model(batch, **schedules)`, and in validation as `model(batch)`.

        Its parameters train unless their `requires_grad` is false. Its forward pass must not change its state.
        """

    def collater(self, training: bool = True) -> Collater:
        return Collater(self.config, training)

    @abstractmethod
    def loss(self, outputs: Any, batch: Batch, kernels: Kernels) -> tuple[Tensor, ...]:
        """Returns the `totals` of the model's outputs: scalars that add up over devices and steps."""

    def schedules(self, updates_done: int) -> dict[str, float]:
        """Returns the values that change with each update. The model gets each as a tensor, and the metrics show it."""
        return {}

    def is_frozen(self, updates_done: int) -> bool:
        """Says whether the next update is one of the first, frozen ones. The model then gets `frozen=True` too."""
        return False

    def can_freeze(self, name: str) -> bool:
        """Says whether the parameter of this name rests in frozen updates."""
        return False

    def after_update(self, state: Mapping[str, Tensor], applied: Tensor, **schedules: Tensor) -> None:
        """Changes buffers and untrained parameters in place, such as a teacher's, inside the optimizer's graph.

        `state` has the model's tensors by name, or this process's shard of each parameter, so work element by element.
        `applied` is 1, or 0 for a skipped update, which must change nothing.
        """
        return None

    # The start of a run.

    def unusable_clips(self, mixture: Mixture) -> dict[int, str]:
        """Returns the clips that it cannot train on, each with its cause."""
        return {}

    def settings_from_data(self, mixture: Mixture, source: Config | None) -> Settings:
        """Returns what the training data decides. `source` is the config of the model to start from."""
        return {}

    def settings_from_run(self, stored: Config, updates_done: int) -> Settings:
        """Returns what a resumed run has settled already, and its command need not say."""
        return {}

    def taken_over(self, trained: Weights, source: Config, new: Callable[[], Weights]) -> Weights:
        """Returns what a run keeps of the weights of the model to start from. `new` gives untrained ones."""
        return trained if source.objective == self.config.objective else encoder_of(trained)

    def check_start(self, missing: list[str], head_fault: str | None) -> None:
        """Remarks on, or refuses, a start from a model that lacks some parts or whose CTC head cannot be read."""
        if missing:
            log.warning(f"{self.config.init_from} has no {', '.join(missing)}. These parts start from random weights.")

    def warm_start_warnings(self, trained_with: Config | None) -> list[str]:
        """Returns warnings of settings that do not suit trained weights. Another tool's have no `trained_with`."""
        return []

    def warnings(self, data: Mapping[str, Any]) -> list[str]:
        """Returns what is amiss before the first update. `data` is that of run.json, or empty in a plan without any."""
        return []

    def start_notes(self) -> list[str]:
        """Returns lines for the summary at the start of the log."""
        return []

    # Metrics and validation.

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        """Returns the metrics of `totals` that have been added up over some updates or over a validation."""
        count = sums[self.count]
        means = {name: sums[name] / count if count and math.isfinite(sums[name]) else None for name in self.totals}
        return means | {self.count: round(count)}

    def figures(self) -> list[Figure]:
        return [Figure("loss", "Loss", "loss")]

    def alarms(self) -> list[Alarm]:
        return []

    def score(self, validation: Metrics) -> float | None:
        """Returns the number that is lowest for the best model, or None for a model that cannot be the best."""
        return validation["loss"]

    def unscorable_clips(self, mixture: Mixture) -> dict[int, str]:
        """Returns the clips that it cannot validate on, each with its cause."""
        return {}

    def check_validation(self, mixture: Mixture) -> None:
        """Refuses or remarks on clips whose scores would mislead, before a new run or w2v-eval scores them."""
        return None

    def validation_buckets(self, mixture: Mixture) -> tuple[Settings, Windows | None]:
        """Returns the settings by which validation's buckets differ from training's, and how long clips are cut."""
        return {}, None

    def predictions(self, outputs: Any) -> tuple[Tensor, ...]:
        """Returns what validation brings to the host for `score_clip`, each [B, ...]."""
        return ()

    def score_clip(self, clip: Clip, predictions: Sequence[Prediction]) -> ClipScore:
        """Scores a clip by the predictions of its windows, which are in order."""
        return ClipScore({}, {})

    # w2v-eval and w2v-convert.

    def why_not_scored(self, mixture: Mixture) -> str | None:
        """Says why no clip of a corpus can be scored, if that is so. A probe of the layers then goes on alone."""
        if mixture.lengths.max() < (shortest := self.config.shortest_clip):
            return f"No clip has the {shortest:,} samples that the loss needs (data.min_samples)."
        return None

    def lacking_for_loss(self, missing: list[str]) -> list[str]:
        """Returns those of a model's missing parts that validation needs."""
        return missing

    def baselines(self) -> Metrics:
        """Returns what w2v-eval gives beside the metrics to compare them with, such as the loss at chance."""
        return {}

    def result_lines(self, results: Metrics) -> list[str]:
        """Returns w2v-eval's text."""
        lines = [f"{results['clips']:,} clips, {results[self.count]:,} {self.count.replace('_', ' ')}"]
        shown = [figure for figure in self.figures() if figure.key in results]
        chance = {figure.key: figure.level[1] for figure in shown if figure.level and figure.level[0] == "chance"}
        for key in (key for key in self.totals if key != self.count and key in results):
            value = "undefined" if results[key] is None else f"{results[key]:.4f}"
            lines.append(f"{key:<18}{value:>9}" + (f"   (chance {chance[key]:.4f})" if key in chance else ""))
        for name, of_one in results["corpora"].items() if len(results["corpora"]) > 1 else ():
            cells = [f"{figure.key} {of_one[figure.key]:.4f}" for figure in shown if of_one[figure.key] is not None]
            lines.append(f"  {printable(name)}: " + ", ".join([f"{of_one['clips']:,} clips", *cells]))
        settings = " ".join(f"{key}={str(value).lower()}" for key, value in results["settings"].items())
        return [*lines, textwrap.fill(f"Compare only under the same settings: {settings}", 120, subsequent_indent="  ")]

    def export(self, weights: Weights) -> tuple[str, Weights]:
        """Returns "pretrain" or "ctc", the models that other tools have, and the weights to export as that one's.

        An objective whose result is its encoder returns `"pretrain", encoder_of(weights)`.
        """
        raise W2vError(f"The objective {self.config.objective} has no export. Its class can add one, as `export`.")


def objective_of(config: Config) -> Objective:
    return OBJECTIVES[config.objective].load()(config)


def encoder_of(weights: Weights) -> Weights:
    return {name: weight for name, weight in weights.items() if name.startswith("encoder.")}
