"""The TPU slices that can be planned for."""

import math
import re
from typing import NamedTuple

from w2v_xla.chips import CHIPS, Chip
from w2v_xla.errors import W2vError

CAVEATS = {
    "tpu7x": "Our pinned compiler, libtpu 0.0.21, has not been tried for a TPU7x, and may refuse it. A run there uses "
    "TorchTPU, whose graphs are not these. Each of its chips is two devices, and the plan counts a device as a chip."
}


class Slice(NamedTuple):
    name: str
    generation: str
    chips: int
    topology: str

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]


def find_slice(name: str) -> Slice:
    """`name` is as gcloud spells it, such as v4-8 or v5litepod-16, or with v5e for v5litepod."""
    match = re.fullmatch(r"(\w+)-\d+", spelt := name.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise W2vError(f"--tpu {name} is not a known TPU. Give one of {', '.join(CHIPS)} and a size, such as v5e-8.")
    generation, chip = match[1], CHIPS[match[1]]
    slices = {}
    for topology in chip.topologies:
        chips = math.prod(map(int, topology.split("x"))) * chip.parts
        full_name = f"{generation}-{chips * chip.cores_in_name}"
        slices[full_name] = Slice(full_name, generation, chips, topology)
    if spelt not in slices:
        raise W2vError(f"--tpu {name} is not a known size. Choose from {', '.join(slices)}.")
    return slices[spelt]
