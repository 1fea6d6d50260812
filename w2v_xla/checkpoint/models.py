"""From weights, saved or new, to a model on its device. "Weights" here are a model's whole state, with its buffers."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from w2v_xla.backends import Backend
from w2v_xla.config import Config
from w2v_xla.config.parts import OBJECTIVES, STACKS
from w2v_xla.errors import W2vError, first_few
from w2v_xla.lazy import LazyTensor, Region, Source, cut
from w2v_xla.model.encoder import Model
from w2v_xla.model.kernels import Kernels
from w2v_xla.objectives.base import objective_of


@dataclass
class SavedModel:
    config: Config
    weights: dict[str, Source]
    missing: list[str] = field(default_factory=list)  # parts of the head, or the mask embedding, that it lacks
    head_fault: str | None = None  # why the CTC head that it has cannot be read
    checkpoint: str | None = None  # its folder, if it is from a run of ours


def part_of(name: str) -> str:
    """Returns the module, of the encoder or of the head, by which messages name a weight."""
    return name.removeprefix("encoder.").partition(".")[0]


def _new_model(config: Config) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.train.seed)
        return objective_of(config).model(Kernels())


def initial_weights(config: Config) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in _new_model(config).whole_state().items()}


def lazy_initial_weights(config: Config) -> dict[str, Source]:
    """Returns `initial_weights` lazily. Each layer is dropped as soon as it is made, and made again when it is read."""
    if not (OBJECTIVES[config.objective].inits_lazily and STACKS[config.model.stack].inits_lazily):
        return {**initial_weights(config)}

    def drop(parent: nn.Module, name: str, module: nn.Module) -> None:
        if hasattr(module, "made_by"):
            module.to("meta")

    @functools.lru_cache(maxsize=1)
    def made_again(layer: nn.Module) -> nn.Module:
        make, random_state = vars(layer)["made_by"]
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            return make()

    def load(layer: nn.Module, name: str, region: Region) -> Tensor:
        new = made_again(layer)
        return cut(dict([*new.named_parameters(), *new.named_buffers()])[name].detach(), region).clone()

    with register_module_module_registration_hook(drop):
        model = _new_model(config)
    weights: dict[str, Source] = {name: tensor.detach() for name, tensor in model.whole_state().items()}
    for prefix, layer in model.named_modules():
        for name, like in [*layer.named_parameters(), *layer.named_buffers()] if hasattr(layer, "made_by") else ():
            if like.is_meta:
                weights[f"{prefix}.{name}"] = LazyTensor(like.shape, like.dtype, functools.partial(load, layer, name))
    return weights


def meta_model(config: Config, kernels: Kernels | None = None) -> Model:
    """Returns a model whose weights have names and shapes, and no memory behind them."""
    with torch.device("meta"):
        return objective_of(config).model(kernels or Kernels())


def meta_weights(config: Config) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in meta_model(config).whole_state().items()}


def fitted_into(config: Config, weights: Mapping[str, Source]) -> SavedModel:
    """Returns the model of this config with those of the weights that it has a place for."""
    names = meta_weights(config)
    missing = list(dict.fromkeys(part_of(name) for name in names if name not in weights))
    return SavedModel(config, {name: weights[name] for name in names if name in weights}, missing)


def complete_weights(model: SavedModel) -> dict[str, Source]:
    """Returns the model's weights, with new ones for the parts that it lacks."""
    return lazy_initial_weights(model.config) | model.weights if model.missing else model.weights


def model_on_device(config: Config, weights: Mapping[str, Source], backend: Backend, shard: bool = False) -> Model:
    """Builds the model on the backend. With `shard`, its parameters are split; every device has all the buffers."""
    model = meta_model(config, backend.kernels)
    saved, wanted = ({(name, x.shape) for name, x in each.items()} for each in (weights, model.whole_state()))
    if odd := sorted({name for name, _ in saved ^ wanted}):
        raise W2vError(f"The saved weights are not this model's: the two differ in {first_few(odd)}.")
    if shard:
        backend.shard(model)
    for name, _ in list(model.named_buffers()):  # load_state_dict would pass over those that are not persistent.
        module, _dot, buffer = name.rpartition(".")
        setattr(model.get_submodule(module), buffer, backend.put_state(weights[name], False))
    parameters = {name: backend.put_state(weights[name], shard) for name, _ in model.named_parameters()}
    model.load_state_dict(parameters, strict=False, assign=True)
    return model
