"""What to say when a run does not fit in memory."""

import os

from w2v_xla.backends import resolve_device
from w2v_xla.config import Config
from w2v_xla.config.limits import rough_parameters
from w2v_xla.data.layout import Layout
from w2v_xla.errors import W2vError
from w2v_xla.training.resume import micro_batch_arguments, new_run_arguments


def check_host_memory(config: Config, layout: Layout) -> None:
    """Linux would grant the memory, and kill the process without a word when it is used."""
    if resolve_device(config.device) not in ("cpu", "xla"):
        return
    copies = 4 + bool(config.optimizer.ema_decay)  # weights, gradients and two moments
    parameters = rough_parameters(config.model)
    needed = 4 * copies * parameters // (layout.processes if config.train.shard_weights else 1)
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise W2vError(
            f"A model of about {parameters:,} parameters needs at least {needed / 2**30:,.0f} GiB of this machine's "
            f"memory, and there are {present / 2**30:,.0f}. Choose a smaller model or a larger machine."
        )


def out_of_memory_message(config: Config, has_saved: bool, devices: int, larger_steps: bool = False) -> str:
    """Says how to use less memory. A run that has saved cannot change its batch sizes."""
    smaller = micro_batch_arguments(config, (config.train.device_batch_seconds or config.train.batch_seconds) / 2)
    if has_saved:
        smaller = f"start a new run from these weights, by replacing or adding: {new_run_arguments(config)} {smaller}"
    else:
        smaller = f"run it again, replacing or adding: {smaller}"
    savings = ["train.batches_per_step=1"] * larger_steps
    savings += ["model.checkpoint_activations=true"] * (not config.model.checkpoint_activations)
    savings += ["train.shard_weights=true"] * (devices > 1 and not config.train.shard_weights)
    if not savings:
        return f"Out of memory. Use a device with more, or {smaller}"
    return f"Out of memory. Set {' '.join(savings)} in the same command. If that is not enough, {smaller}"
