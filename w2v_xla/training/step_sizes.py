"""How many micro-batches a device takes in one step. Under SPMD, each step sums its gradients over all devices."""

from collections.abc import Sequence

from w2v_xla.backends import Backend
from w2v_xla.config import Config
from w2v_xla.config.schema import with_settings
from w2v_xla.data.buckets import Bucket
from w2v_xla.training.costs import gathered_bytes, kept_on_a_tpu, state_bytes

# The rest is for every graph's code and the batches that are on their way. The compiler counts neither, nor the
# optimizer's state, so its refusal can only be the second line of defence.
_MEMORY_TO_USE = 0.85


class StepSizes:
    """Each size divides an update evenly, so that a bucket needs one graph."""

    def __init__(self, config: Config, backend: Backend, buckets: Sequence[Bucket]):
        self.total = backend.layout.accumulation_steps(config.train)  # a device's batches in an update
        most = config.train.batches_per_step
        if most is None and self.total > 1 and backend.compiler.compiles_ahead and (memory := backend.hbm_bytes):
            fullest = max(buckets, key=lambda bucket: bucket.rows * bucket.samples)
            if not backend.can_shard:
                config = with_settings(config, {"optimizer.shard_state": False})
            most = batches_that_fit(
                config, fullest.rows, fullest.samples, memory, backend.layout.devices, backend.precision
            )
        self.first = even_share(self.total, most or 1)
        self.limited: dict[int, int] = {}

    def of(self, samples: int) -> int:
        """Returns the micro-batches in a step of the bucket of this length."""
        return self.limited.get(samples, self.first)

    def limit(self, samples: int, most: int) -> None:
        self.limited[samples] = even_share(self.total, most)

    def notes(self) -> list[str]:
        note = f"a device takes {self.first} micro-batches at once: {self.total // self.first} step(s) an update"
        return [f"Steps       {note}"] * (self.first > 1)


def even_share(total: int, most: int) -> int:
    return max(size for size in range(1, max(1, min(total, most)) + 1) if total % size == 0)


def batches_that_fit(config: Config, rows: int, samples: int, memory: int, devices: int, precision: str) -> int:
    """Estimates how many micro-batches fit in a step. The result is 0 or less if not even one seems to."""
    held = sum(state_bytes(config, devices).values()) + gathered_bytes(config, devices, precision)
    return int(_MEMORY_TO_USE * memory - held) // kept_on_a_tpu(config, rows, samples, precision)
