"""The figures that their makers publish for TPUs and GPUs."""

import re
from typing import NamedTuple

GIB = 2**30


class Chip(NamedTuple):
    hbm_bytes: int
    flops: float  # per second, in bf16
    bandwidth: float  # of the HBM, in bytes per second
    hertz: float  # follows from `flops` and the size of the matrix units
    cores_in_name: int  # v4-8 and v5p-8 count cores, two to a chip
    topologies: tuple[str, ...]
    parts: int = 1  # Devices in a chip. The figures are then for one of them, and a slice counts each as a chip.


_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
CHIPS = {
    "v4": Chip(32 * GIB, 275e12, 1200e9, 1.05e9, 2, _CUBIC),
    "v5e": Chip(16 * GIB, 197e12, 819e9, 1.5e9, 1, _FLAT),
    "v5p": Chip(95 * GIB, 459e12, 2765e9, 1.75e9, 2, _CUBIC),
    "v6e": Chip(32 * GIB, 918e12, 1640e9, 1.75e9, 1, _FLAT),
    "tpu7x": Chip(96 * GIB, 2307e12 / 2, 7380e9 / 2, 2.2e9, 1, _CUBIC, parts=2),
}
# Dense TFLOP/s in 16 bits, by a part of the name that CUDA gives. The first that matches counts.
_GPU_TERAFLOPS = {
    **{"B200": 2250, "H200 NVL": 835, "H200": 989, "GH200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989},
    **{"A100": 312, "A40": 150, "A10": 125, "RTX A6000": 155, "L40S": 362, "L4": 121, "V100": 125, "T4": 65},
    **{"RTX 4090": 165, "RTX 3090": 71},
}


def gpu_flops(name: str) -> float | None:
    """Returns a GPU's peak FLOP/s, if known. A MIG slice or a laptop's part has an unknown share of its namesake's."""
    matches = (1e12 * peak for part, peak in _GPU_TERAFLOPS.items() if re.search(rf"\b{part}\b", name))
    return None if re.search("MIG|Laptop", name) else next(matches, None)
