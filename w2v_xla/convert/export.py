"""Decides what an export holds, as the model's objective says, or refuses one that would not be the same model."""

from w2v_xla.checkpoint.models import SavedModel, complete_weights, fitted_into
from w2v_xla.config.build import DEFAULTS, build_config
from w2v_xla.convert.families import family_of
from w2v_xla.errors import W2vError, first_few
from w2v_xla.objectives.base import encoder_of, objective_of


def exported(saved: SavedModel) -> SavedModel:
    """Returns the model as one of the two that other tools have, with new weights for its `missing` parts."""
    config = saved.config
    if saved.head_fault:
        raise W2vError(f"{saved.head_fault} An export would lose it.")
    family = family_of(config)
    objective, weights = objective_of(config).export(saved.weights)
    if objective == "pretrain" and not family.has_pretraining_head:
        weights = encoder_of(weights)
    settings = {key: value for key, value in config.flat().items() if key in DEFAULTS}
    settings |= config.architecture() | config.get_inherited_settings() | {"objective": objective}
    model = fitted_into(build_config(("the export", settings), stored=True), weights)
    if lost := sorted(weights.keys() - model.weights.keys()):
        raise W2vError(f"Other tools have no place for {first_few(lost)}. An export would lose that.")
    return SavedModel(model.config, complete_weights(model), model.missing)
