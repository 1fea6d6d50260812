"""Shares the micro-batches of an update among devices, processes and accumulation steps."""

import math
from dataclasses import dataclass

from w2v_xla.config import TrainConfig
from w2v_xla.errors import W2vError


@dataclass(frozen=True)
class Layout:
    devices: int = 1  # over all processes
    processes: int = 1
    process: int = 0

    @property
    def local_devices(self) -> int:
        return self.devices // self.processes

    def share(self, step: int) -> range:
        """Returns the micro-batches that this process runs in one step."""
        first = step * self.devices + self.process * self.local_devices
        return range(first, first + self.local_devices)

    def accumulation_steps(self, train: TrainConfig) -> int:
        device_seconds = train.device_batch_seconds or train.batch_seconds / self.devices
        step_seconds = device_seconds * self.devices
        steps = train.batch_seconds / step_seconds
        if round(steps) >= 1 and math.isclose(steps, round(steps), rel_tol=1e-6):
            return round(steps)
        counts = sorted({max(1, math.floor(steps)), math.ceil(steps)})
        totals = " or ".join(f"train.batch_seconds={count * step_seconds:.10g}" for count in counts)
        raise W2vError(
            f"train.batch_seconds={train.batch_seconds:g} cannot be shared out evenly among {self.devices} device(s) "
            f"that take {device_seconds:g} s each. The nearest values that can: {totals}, or "
            f"train.device_batch_seconds={train.batch_seconds / (self.devices * counts[-1]):.10g}."
        )
