"""What this processor can do."""

from pathlib import Path

import torch

_CPU_INFO = Path("/proc/cpuinfo")


def has_bf16_instructions() -> bool:
    """Says whether oneDNN can multiply in bf16 here. Where it has to emulate that, fp32 is faster."""
    uses_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and _names("avx512_bf16")


def is_intel() -> bool:
    return _names("GenuineIntel")


def _names(word: str) -> bool:
    return _CPU_INFO.exists() and word in _CPU_INFO.read_text()
