"""Tells the architecture from the weights' shapes, for a file that has no config."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from w2v_xla.convert.names import ask_for
from w2v_xla.errors import W2vError
from w2v_xla.lazy import Source

_CONV = "encoder_frontend.feature_extractor.layers.{}"
_USUAL_KERNELS = [10, 3, 3, 3, 3, 2, 2]
# No shape shows the number of heads. These are of Base, Large and the released big models, by layers and width.
_HEADS = {(12, 768): 12} | dict.fromkeys([(24, 1024), (48, 1280), (48, 1920), (60, 2048), (96, 2048), (128, 2048)], 16)


def settings_from_shapes(
    path: str, weights: Mapping[str, Any], stated: Mapping[str, Any], shows_the_order: bool = True
) -> dict[str, Any]:
    """The `weights` have fairseq2's names. fairseq's own do not show whether the norms come first in a layer."""
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items() if isinstance(tensor, Source)}
    try:
        settings, unknown = _architecture(shapes)
    except KeyError as error:
        raise W2vError(f"{path} has no config, and is not a plain wav2vec 2.0: it has no {error}.") from None
    except (ValueError, ZeroDivisionError):
        raise W2vError(f"{path} has no config, and its shapes are not those of a wav2vec 2.0.") from None
    if not shows_the_order:  # In every released model, it goes with the feature encoder's norms.
        settings["model.layer_norm_first"] = settings["model.extractor_mode"] == "layer_norm"
        unknown += ("model.layer_norm_first", "data.normalize") if unknown else ()
    return settings | ask_for(f"{path} is of no released size", {key: settings[key] for key in unknown}, stated)


def _architecture(shapes: Mapping[str, tuple[int, ...]]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns the settings, and which of them are only the usual ones."""

    def count(pattern: str) -> int:
        return next(index for index in itertools.count(1) if pattern.format(index) not in shapes)

    convs = [shapes[f"{_CONV.format(index)}.conv.weight"] for index in range(count(f"{_CONV}.conv.weight"))]
    layers = count("encoder.layers.{}.ffn.inner_proj.weight")
    ffn, width = shapes["encoder.layers.0.ffn.inner_proj.weight"]
    _, group_width, taps = shapes["encoder_frontend.pos_encoder.conv.weight_v"]
    has_layer_norms = f"{_CONV.format(0)}.layer_norm.weight" in shapes
    strided = [(channels, kernel, 2 if index else 5) for index, (channels, _, kernel) in enumerate(convs)]
    settings = {
        "data.normalize": has_layer_norms,
        "model.extractor_mode": "layer_norm" if has_layer_norms else "default",
        "model.conv_feature_layers": str(strided),
        "model.conv_bias": f"{_CONV.format(0)}.conv.bias" in shapes,
        "model.conv_pos": taps,
        "model.conv_pos_groups": width // group_width,
        "model.encoder_layers": layers,
        "model.encoder_embed_dim": width,
        "model.encoder_ffn_embed_dim": ffn,
        "model.encoder_attention_heads": _HEADS.get((layers, width), 12 if width == 768 else math.gcd(16, width)),
        "model.layer_norm_first": "encoder.layer_norm.weight" in shapes,
        "loss.feature_penalty_weight": 0.0 if has_layer_norms else 10.0,
    }
    if settings["model.layer_norm_first"] and "encoder_frontend.layer_norm.weight" in shapes:
        raise ValueError("it has the norms of both orders")
    if "quantizer.entries" in shapes:
        (_, codes, code_width), (final, joint_width) = shapes["quantizer.entries"], shapes["final_target_proj.weight"]
        groups = joint_width // code_width
        settings |= {"model.final_dim": final, "model.latent_dim": joint_width}
        settings |= {"model.latent_groups": groups, "model.latent_vars": codes // groups}
    unknown = {
        "model.encoder_attention_heads": (layers, width) not in _HEADS,
        "model.conv_feature_layers": [kernel for _, kernel, _ in strided] != _USUAL_KERNELS,  # for its strides
    }
    return settings, tuple(key for key, is_unknown in unknown.items() if is_unknown)
