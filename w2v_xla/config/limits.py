"""The largest settings that are taken. Beyond them lie slips of the keyboard, which would hang or fill the memory."""

from w2v_xla.config.model import ModelConfig
from w2v_xla.config.schema import Config
from w2v_xla.config.setting import BadSetting, declarations

MAX_PARAMETERS = 20 * 10**9
MAX_MICRO_BATCHES = 2**16
MAX_CLIPS_IN_AN_UPDATE = 2**22
MAX_CONV_SIZE = 2**16
# For each whole number that has no limit of its own.
MAX_COUNT = 10**12


def check_limits(config: Config) -> None:
    """Refuses a setting over its limit. Stored settings are spared: they must open whatever the limits have become."""
    fields = declarations(config)
    for key, value in config.flat().items():
        limit = fields[key].metadata["limit"] or (MAX_COUNT if isinstance(value, int) else None)
        if limit is not None and value is not None and value > limit:
            raise BadSetting(key, f"must be at most {limit:,}, the limit; got {value:,}")
    model, train = config.model, config.train
    if max(map(max, model.conv_layers)) > MAX_CONV_SIZE:
        raise BadSetting("model.conv_feature_layers", f"must hold no number over {MAX_CONV_SIZE:,}, the limit")
    if (parameters := rough_parameters(model)) > MAX_PARAMETERS:
        raise BadSetting(
            "model.encoder_layers",
            f"and the widths make about {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}",
        )
    if train.batch_seconds > MAX_MICRO_BATCHES * (train.device_batch_seconds or train.batch_seconds):
        raise BadSetting(
            "train.batch_seconds",
            f"must be at most {MAX_MICRO_BATCHES:,} times train.device_batch_seconds, the limit; "
            f"got {train.batch_seconds:g} and {train.device_batch_seconds:g}",
        )


def rough_parameters(model: ModelConfig) -> int:
    """Counts the parameters of the large matrices alone, and so a little too few."""
    width, channels = model.encoder_embed_dim, [1, *(layer.channels for layer in model.conv_layers)]
    convs = sum(inputs * layer.channels * layer.kernel for inputs, layer in zip(channels, model.conv_layers))
    layers = model.encoder_layers * width * (4 * width + 2 * model.encoder_ffn_embed_dim)
    codebook = model.quantize_targets * model.latent_vars * (model.latent_groups * channels[-1] + model.code_dim)
    return convs + model.conv_pos * width * width // model.conv_pos_groups + layers + codebook
