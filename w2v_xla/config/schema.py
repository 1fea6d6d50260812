"""All the settings of a run, by section. Defaults are the paper's Base recipe."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from w2v_xla.config.data import DataConfig, MaskingConfig
from w2v_xla.config.groups import ARCHITECTURE_KEYS
from w2v_xla.config.model import ModelConfig
from w2v_xla.config.parts import OBJECTIVES, PARTS
from w2v_xla.config.setting import Checks, Section, StrictConfig, declarations, setting
from w2v_xla.config.training import CheckpointConfig, HealthConfig, OptimizerConfig, TrainConfig
from w2v_xla.errors import W2vError
from w2v_xla.objectives.ctc.settings import CtcConfig
from w2v_xla.objectives.pretraining.settings import LossConfig

DEVICES = ("auto", "tpu", "xla", "cuda", "cpu")


@dataclass(frozen=True)
class RecipeNotes:
    """Holds what a recipe says that can be checked only once it is known whether the run is a new one."""

    unmet_start: str | None = None  # why a new run needs --init-from
    init_from: str | None = None  # the recipe's own, which does not meet that need
    unfilled: tuple[str, ...] = ()  # keys left as ???
    data_folder: str | None = None  # data.train, before dataset.train_subset chose a manifest in it
    derives_micro_batch: bool = False  # train.device_batch_seconds was null before the run resolved it
    takes_architecture: bool = False  # from the model to start from, so that not even a plan can do without that
    yielding: tuple[str, ...] = ()  # keys whose values hold only where there is no such model
    for_large: tuple[tuple[str, Any, Any], ...] = ()  # keys, each with its usual value and that for a Large model
    # Why a new run would not be the one that was asked for, each with the least number of devices on which that is so.
    refusals: tuple[tuple[str, int], ...] = ()


@dataclass
class Config(StrictConfig):
    device: str = setting(
        "auto",
        "`tpu` insists on a TPU. `xla` takes any XLA device, the CPU included. Both use torch_xla or TorchTPU, "
        "whichever is installed. `cuda`, `cpu`. `auto` tries TPU, CUDA, CPU. Also `--device`.",
    )
    run_dir: str = setting(
        "runs/default",
        "A folder, or a `gs://` or `s3://` URL. The default ends in `-synthetic` on the built-in corpus.",
        shown="`runs/` and the config's name",
    )
    init_from: str | None = setting(
        None, "A [model](models.md) to start from. Also `--init-from`. In a file, `???` means that one must be given."
    )
    data: DataConfig = field(default_factory=DataConfig)
    masking: MaskingConfig = field(default_factory=MaskingConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    health: HealthConfig = field(default_factory=HealthConfig)
    objective: str = setting(
        "pretrain",
        "`pretrain` is wav2vec 2.0's and `data2vec` is [the other](objectives.md). `ctc` [fine-tunes](fine-tuning.md).",
    )
    ctc: CtcConfig = field(default_factory=CtcConfig)

    def __post_init__(self) -> None:
        # Not settings. The first tells a stated value, which init_from must not contradict, from a default.
        vars(self).update(stated_keys=None, recipe_notes=None)  # Declares them to StrictConfig.
        self.stated_keys: frozenset[str] = frozenset()
        self.recipe_notes = RecipeNotes()

    def check(self) -> None:
        Checks("", self).one_of("device", DEVICES)
        Checks("", self).one_of("objective", tuple(OBJECTIVES))
        Checks("", self).that(bool(self.run_dir), "run_dir", "a folder or a URL")
        for section in vars(self).values():
            if hasattr(section, "check"):
                section.check()
        shortest = self.model.shortest_clip
        Checks("data.", self.data).that(self.data.max_samples >= shortest, "max_samples", f"at least {shortest}")
        if self.needs_transcripts:
            Checks("data.", self.data).that(self.data.fit == "pad", "fit", "pad, as a crop would not match its text")

    @property
    def shortest_clip(self) -> int:
        return max(self.data.min_samples, self.model.shortest_clip)

    @property
    def needs_transcripts(self) -> bool:
        return self.section_of("objective").needs_transcripts

    @property
    def shards_optimizer(self) -> bool:
        return self.optimizer.shard_state or self.train.shard_weights

    @property
    def head_hop(self) -> int:
        """Returns the samples from one of a recogniser's frames to the next."""
        return self.model.hop * self.section_of("model.stack").head_stride

    def head_frames(self, samples: int) -> int:
        return -(-self.model.frames(samples) // self.section_of("model.stack").head_stride)

    def flat(self) -> dict[str, Any]:
        """Returns every setting by its dotted key."""
        return flatten(dataclasses.asdict(self))

    def section_of(self, key: str) -> Section:
        """Returns the settings of the part that a key of PARTS has chosen."""
        kind = PARTS[key][operator.attrgetter(key)(self)].settings
        return getattr(self, kind.section, None) or kind()

    def architecture(self) -> dict[str, Any]:
        """Returns the settings that the encoder's weights dictate."""
        own = (
            key for part in ("model.front_end", "model.stack") for key in self.section_of(part).dotted_keys("weights")
        )
        return self._chosen(*ARCHITECTURE_KEYS, *own)

    def get_inherited_settings(self) -> dict[str, Any]:
        """Return the settings that a run takes from this model unless its own config sets them."""
        return self._chosen(*(key for key, each in declarations(self).items() if each.metadata.get("is_inherited")))

    def scoring_settings(self) -> dict[str, Any]:
        return self._chosen(*self.section_of("objective").scoring_keys())

    def _chosen(self, *keys: str) -> dict[str, Any]:
        flat = self.flat()
        return {key: flat[key] for key in keys}


@functools.cache
def schema_with(*sections: Any) -> type[Config]:
    """Returns Config, or a subclass with a field for each of these Section classes that it lacks."""
    known = {name: each.type for name, each in Config.__dataclass_fields__.items()}
    added = [kind for kind in dict.fromkeys(sections) if kind.section and known.get(kind.section) is not kind]
    if taken := [kind.section for kind in added if kind.section in known]:
        raise W2vError(f"A config has a {taken[0]} already. Give your Section another name.")
    fields = [(kind.section, kind, field(default_factory=kind)) for kind in added]
    pickling = {"__reduce__": lambda self: (_default_config, sections, vars(self))}  # The class has no global name.
    return dataclasses.make_dataclass("Config", fields, bases=(Config,), namespace=pickling) if added else Config


def _default_config(*sections: Any) -> Config:
    return schema_with(*sections)()


def flatten(nested: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    return dict(iterate_leaves(nested, prefix))


def iterate_leaves(nested: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each value of `nested` that is not a dict."""
    for key, value in nested.items():
        yield from iterate_leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def differences(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the settings that mean something else in the two, whatever their spelling."""

    def meaning(config: Config) -> dict[str, Any]:
        model = config.model
        return config.flat() | {
            "model.conv_feature_layers": model.conv_layers,
            "model.final_dim": model.target_dim,
            "model.latent_dim": (model.code_dim, model.quantize_input and model.input_code_dim),
        }

    ours, theirs, other_meaning = first.flat(), second.flat(), meaning(second)
    return {
        key: (ours[key], theirs[key])
        for key, value in meaning(first).items()
        if key in theirs and value != other_meaning[key] and ours[key] != theirs[key]
    }


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Returns a copy with these values, by dotted key. Nothing is checked."""
    changed = copy.deepcopy(config)
    for key, value in settings.items():
        *sections, name = key.split(".")
        setattr(functools.reduce(getattr, sections, changed), name, value)
    return changed
