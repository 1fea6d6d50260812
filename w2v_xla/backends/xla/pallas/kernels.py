"""Attention's Pallas kernels. One call of a body takes one row, and the one or two heads that share a tile of lanes.

Tensors are [B, T, heads x width], as linear layers make them. All of a head's scores [T, T] stay in the fast memory,
so the softmax is the plain one. Where two heads share a tile, each is picked by zeroing the other's lanes, which costs
the matrix unit nothing. A value for each head and frame is repeated over that head's lanes.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas
from jax.experimental.pallas import tpu as pallas_tpu

from w2v_xla.model.noise import ODD, drop_threshold

# The compiler's default of 16 MiB has held 781 frames. A chip that lacks the larger limit refuses the kernel.
_FRAMES_BY_DEFAULT, _LARGER_LIMIT = 800, 60 * 2**20


def forward(width: int, dropout: float, *inputs: Array, interpret: bool = False) -> Sequence[Array]:
    """Maps scaled q, k, v, the keys' bias [B, 1, T] and any words of `kept` to the output and softmax's log total."""
    return _call(_forward, width, dropout, inputs, (jnp.bfloat16, jnp.float32), interpret)


def backward(width: int, dropout: float, *inputs: Array, interpret: bool = False) -> Sequence[Array]:
    """Maps the output's gradient, the results of `forward`, and its inputs to the gradients of q, k and v."""
    return _call(_backward, width, dropout, inputs, (jnp.bfloat16,) * 3, interpret)


def _call(
    body: Callable[..., None],
    width: int,
    dropout: float,
    inputs: Sequence[Array],
    dtypes: Sequence[Any],
    interpret: bool,
) -> Sequence[Array]:
    (rows, frames, channels), lanes = inputs[0].shape, max(width, 128)
    tile = pallas.BlockSpec((None, frames, lanes), lambda row, place: (row, 0, place))
    of_keys = pallas.BlockSpec((None, 1, frames), lambda row, place: (row, 0, 0))
    return pallas.pallas_call(
        functools.partial(body, width, dropout),
        [jax.ShapeDtypeStruct(inputs[0].shape, dtype) for dtype in dtypes],
        grid=(rows, channels // lanes),
        in_specs=[tile if x.shape == inputs[0].shape else of_keys for x in inputs],
        out_specs=[tile] * len(dtypes),
        compiler_params=pallas_tpu.CompilerParams(
            vmem_limit_bytes=_LARGER_LIMIT if frames > _FRAMES_BY_DEFAULT else None
        ),
        interpret=interpret,
    )(*inputs)


def _forward(width: int, dropout: float, q: Any, k: Any, v: Any, bias: Any, *rest: Any) -> None:
    *words, output, log_total = rest
    outputs = logs = jnp.zeros(q.shape, jnp.float32)
    for own, first in _heads(q.shape[1], width):
        scores = _product(_picked(own, q), k[...], 1, 1) + bias[...]
        peak = scores.max(1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(1, keepdims=True)
        mixed = _product(_after_dropout(weights, dropout, words, first), v[...], 1, 0)
        outputs = jnp.where(own, mixed * (1 / ((1 - dropout) * total)), outputs)
        logs = jnp.where(own, peak + jnp.log(total), logs)
    output[...], log_total[...] = outputs.astype(output.dtype), logs


def _backward(width: int, dropout: float, gradient: Any, output: Any, log_total: Any, *rest: Any) -> None:
    q, k, v, bias, *words = rest[:-3]
    of_q = of_k = of_v = jnp.zeros(q.shape, jnp.float32)
    for own, first in _heads(q.shape[1], width):
        queries, of_output = _picked(own, q), _picked(own, gradient)
        weights = jnp.exp(_product(queries, k[...], 1, 1) + bias[...] - log_total[:, first])
        remaining, of_mixed = _after_dropout(weights, dropout, words, first), of_output * (1 / (1 - dropout))
        # Softmax's backward pass needs the sum of weights x their gradient, which equals this smaller sum.
        mean = (of_output * output[...].astype(jnp.float32)).sum(1, keepdims=True)
        of_scores = remaining * _product(of_mixed, v[...], 1, 1) - weights * mean
        of_q = jnp.where(own, _product(of_scores, k[...], 1, 0), of_q)
        of_k += _product(of_scores, queries, 0, 0)
        of_v += _product(remaining, of_mixed, 0, 0)
    for result, value in zip(rest[-3:], (of_q, of_k, of_v)):
        result[...] = value.astype(result.dtype)


def _heads(lanes: int, width: int) -> Iterator[tuple[Array, slice]]:
    """Yields for each head in a tile which lanes are its own [1, lanes], and the first of them."""
    lane = jax.lax.broadcasted_iota(jnp.int32, (1, lanes), 1)
    return (((lane >= start) & (lane < start + width), slice(start, start + 1)) for start in range(0, lanes, width))


def _picked(own: Array, tile: Any) -> Array:
    return jnp.where(own, tile[...].astype(jnp.float32), 0.0)


def _product(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    """Contracts these axes of two factors in bf16, and sums in fp32."""
    factors, axes = (x.astype(jnp.bfloat16) for x in (left, right)), (((left_axis,), (right_axis,)), ((), ()))
    return jax.lax.dot_general(*factors, axes, preferred_element_type=jnp.float32)


def _after_dropout(weights: Array, dropout: float, words: Sequence[Any], first: slice) -> Array:
    """Applies the mask of model.noise.kept."""
    if not words:
        return weights
    of_queries, of_keys = words
    return jnp.where((of_queries[:, first] ^ of_keys[...]) * ODD >= drop_threshold(dropout), weights, 0.0)
