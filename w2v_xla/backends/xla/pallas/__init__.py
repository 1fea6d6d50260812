"""Attention as two Pallas kernels, which keep its weights in a TPU's fast memory. jax only writes them out."""

import functools
import logging
from typing import Any

from w2v_xla.backends.xla.pallas.attention import OnTpu, pallas_attention
from w2v_xla.model.kernels import Attention
from w2v_xla.versions import installed_version

log = logging.getLogger(__name__)

_JAX = "0.7.1"  # the one whose kernels libtpu has been seen to read


def attention_if_installed(mesh: Any) -> Attention | None:
    if (found := installed_version("jax")) != _JAX:
        log.info(
            f"Attention   the usual form. A kernel that may be faster needs jax {_JAX} (installed: {found or 'none'}): "
            "run `scripts/setup pallas` in a clone of w2v_xla, or install w2v_xla's `pallas` extra."
        )
        return None
    return functools.partial(pallas_attention, OnTpu(mesh))
