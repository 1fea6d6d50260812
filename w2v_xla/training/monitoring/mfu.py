"""Model FLOPs utilisation: how much of its chips' arithmetic a run puts to use. Its metric is `peak_share`."""

import functools

from w2v_xla.backends import Backend
from w2v_xla.config import Config
from w2v_xla.model.kernels import Kernels
from w2v_xla.training.costs import step_flops


class Mfu:
    def __init__(self, config: Config, backend: Backend):
        self.peak = (backend.peak_flops or 0) * backend.layout.local_devices
        skips = type(backend.kernels).layer_drop is not Kernels.layer_drop
        self.flops_of_a_row = functools.cache(functools.partial(step_flops, config, 1, skips_dropped_layers=skips))
        self.flops = 0.0

    def add(self, rows: int, samples: int, frozen: bool) -> None:
        """Counts this process's part of an update."""
        if self.peak:
            self.flops += rows * self.flops_of_a_row(samples, frozen)

    def lap(self, seconds: float) -> dict[str, float]:
        """Returns the MFU since the last lap, or nothing for a device whose peak is unknown."""
        flops, self.flops = self.flops, 0
        return {"peak_share": flops / (seconds * self.peak)} if self.peak else {}
