"""Validation metrics and probes for any model."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from w2v_xla.backends import open_backend
from w2v_xla.checkpoint.models import SavedModel, lazy_initial_weights
from w2v_xla.config import Config, TrainConfig, differences
from w2v_xla.config.build import build_config, checked_copy
from w2v_xla.config.files import COMMAND_LINE, parse_data_arguments, parse_overrides
from w2v_xla.convert.source import find_model
from w2v_xla.data.held_out.contamination import describe_contamination, find_contamination
from w2v_xla.data.held_out.runs import load_model_record
from w2v_xla.data.manifests.base import Reading
from w2v_xla.data.mixture import Mixture
from w2v_xla.data.scan import RetryPolicy
from w2v_xla.data.sources import open_corpus
from w2v_xla.errors import RunFailed, W2vError
from w2v_xla.inference.labels import read_labels
from w2v_xla.inference.model import PretrainedModel
from w2v_xla.inference.precision import resolve_precision
from w2v_xla.inference.probe import probe_layers
from w2v_xla.inference.review import Review, ranked_rows
from w2v_xla.objectives.base import objective_of
from w2v_xla.objectives.ctc.settings import TEXT_RULES
from w2v_xla.training.monitoring.compilations import CompilationWatch
from w2v_xla.training.step import Scorer
from w2v_xla.training.validation import Validation

log = logging.getLogger(__name__)

_TRAINING_KEYS = ("run_dir", "init_from", "data.train", "data.valid", "optimizer.", "checkpoint.", "health.")


def evaluate(
    source: str,
    data: str | list[str],
    labels: str | None = None,
    device: str = "auto",
    ema: bool = False,
    overrides: Iterable[str] = (),
    best: bool = False,
    split: str | None = None,
    precision: str = "auto",
    lm: str | None = None,
    by_clip: bool = False,
) -> tuple[dict[str, Any], list[str]]:
    """Returns the results, and the objective's lines of them. `overrides` replace the model's own settings.

    `by_clip` adds a row for each clip of a recogniser, as `ranked`.
    """
    stated = parse_overrides(overrides)
    if unused := [key for key in stated if key.startswith(_TRAINING_KEYS)]:
        raise W2vError(f"{', '.join(unused)} has no effect on an evaluation. Remove it; --data names the clips.")
    device = checked_copy(Config(device=stated.get("device", device))).device
    asked = stated.get("train.precision", "auto") if precision == "auto" else precision
    stated["train.precision"] = resolve_precision(asked, device)
    saved = find_model(source, ema, best, stated).open()
    config = _evaluation_config(source, saved.config, stated)
    if saved.head_fault and not labels:
        raise W2vError(f"{saved.head_fault} With --labels its layers can still be probed.")
    objective = objective_of(config)
    if lm or by_clip:
        if config.objective != "ctc" or saved.head_fault:
            raise W2vError(f"{source} has no CTC head that can be used, and --lm and --out are for a recogniser.")
        objective = Review(config, lm)
    if (lacking := objective.lacking_for_loss(saved.missing)) and not labels:
        raise W2vError(
            f"{source} has no {', '.join(lacking)} (is it an encoder alone?), so it has no loss. "
            "With --labels its layers can still be probed."
        )
    paths = parse_data_arguments(data)
    reading = Reading.of(config)
    reading = reading._replace(columns=True) if labels else reading  # The probe's folds need the speakers.
    mixture = Mixture([open_corpus(path, split, config.data, RetryPolicy.of(config), reading) for path in paths], paths)
    classes = read_labels(labels, mixture) if labels else None
    backend = open_backend(device, config.train)  # An embedded one would score on only one chip of a TPU.
    model = PretrainedModel(dataclasses.replace(saved, config=config), backend)
    results: dict[str, Any] = {}
    missing: list[str] = []
    lines: list[str] = []
    if classes and not (lm or by_clip) and (cause := objective.why_not_scored(mixture)):
        log.info(cause)
    elif not lacking:
        validation = Validation(mixture, config, config.data.num_buckets, objective)
        objective.check_validation(validation.mixture)
        results = validation.run(Scorer(model.module, objective, backend), CompilationWatch(backend, "warn"), 0)
        missing += validation.missing
        has_no_loss_to_give = results.get("clips_without_loss") == results["clips"] > 0
        if results["loss"] is None and not classes and not has_no_loss_to_give:
            counted = objective.count.replace("_", " ").removesuffix("s")
            cause = "is NaN or infinite" if results[objective.count] else f"has no {counted} to count"
            raise RunFailed(f"The loss of {source} on {', '.join(paths)} {cause}.")
        results |= {"settings": config.scoring_settings(), **objective.baselines()}
        results |= {"lm": lm} if isinstance(objective, Review) and objective.lm and objective.lm.weights else {}
        results |= {"ranked": ranked_rows(validation.mixture, validation.scores, config)} if by_clip else {}
        record = load_model_record(saved.checkpoint, saved.config)
        training_audio = [*record.training_audio, *record.inherited_audio]
        results["trained_on"] = find_contamination(validation.mixture, training_audio, config)
        lines = [*objective.result_lines(results), *describe_contamination(results["trained_on"])]
    if classes:
        untrained = PretrainedModel(SavedModel(config, lazy_initial_weights(config)), backend)
        results["probe"] = probe_layers(model, untrained, mixture, classes)
        missing = list(dict.fromkeys(missing + results["probe"].pop("missing")))
    results["split"] = "+".join(dict.fromkeys(table.split for table in mixture.tables))
    backend.peers.close()
    return results | {"precision": backend.precision, "missing_clips": len(missing), "missing": missing}, lines


def _evaluation_config(source: str, saved: Config, stated: dict[str, Any]) -> Config:
    settings = saved.flat() | {"train.compile": False, "train.shard_weights": False}
    settings["train.faster_attention"] = False  # No self-check would come before a GPU's flash attention.
    settings |= {"train.max_updates": 1, "train.batch_seconds": 1}  # Nothing is trained, so no limit on these applies.
    settings["train.device_batch_seconds"] = saved.train.device_batch_seconds or TrainConfig.device_batch_seconds
    settings["data.min_samples"] = 0  # What is too short to train on can still be scored.
    if stated.keys() & {"ctc.labels", *saved.ctc.dotted_keys("start")}:
        settings["ctc.text_rules"] = TEXT_RULES
    config = build_config((source, settings), (COMMAND_LINE, stated))
    dictated = (*saved.architecture(), "objective", *saved.section_of("objective").dotted_keys("weights"))
    if changed := [key for key in differences(saved, config) if key in dictated]:
        raise W2vError(f"{', '.join(changed)} cannot be set here: the weights of {source} dictate it.")
    return config
