"""From a kernel to the text that a TPU's compiler takes. jax stays on the CPU, as torch_xla has the chips."""

import functools
import warnings

import jax
import torch
from jax._src import tpu_custom_call

from w2v_xla.backends.xla.pallas import kernels

# Mosaic's newest version that libtpu 0.0.21 reads. Without a TPU of its own to ask, jax writes 8, or on a TPU VM 4,
# and it has no setting for that.
tpu_custom_call.get_ir_version = lambda context: 7


@functools.cache
def lowered(
    name: str, width: int, dropout: float, *inputs: tuple[tuple[int, ...], torch.dtype]
) -> tuple[str, list[torch.dtype]]:
    """Returns a kernel's text for the compiler, and the types of its results."""
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # The loader's workers never use jax.
    shapes = [jax.ShapeDtypeStruct(shape, str(dtype).removeprefix("torch.")) for shape, dtype in inputs]
    traced = jax.jit(functools.partial(getattr(kernels, name), width, dropout)).trace(*shapes)
    module = traced.lower(lowering_platforms=("tpu",)).compiler_ir()
    operations = (op for function in module.body.operations for op in function.body.blocks[0].operations)
    (payload,) = (op.backend_config.value for op in operations if op.name == "stablehlo.custom_call")
    return payload, [getattr(torch, str(result.dtype)) for result in traced.out_info]
