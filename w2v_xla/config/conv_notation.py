"""fairseq's notation for the layers of the feature encoder."""

import ast
import functools
from typing import NamedTuple

from w2v_xla.config.setting import BadSetting

MAX_CONV_LAYERS = 64


class ConvLayer(NamedTuple):
    channels: int
    kernel: int
    stride: int


@functools.cache
def parse_conv_layers(text: str) -> tuple[ConvLayer, ...]:
    """Reads fairseq's notation, such as "[(512,10,5)] + [(512,3,2)] * 4", without evaluating it."""

    def layers(node: ast.expr) -> list[ConvLayer]:
        match node:
            case ast.List(elts=items):
                return [ConvLayer(*ast.literal_eval(item)) for item in items]
            case ast.BinOp(left, ast.Add(), right):
                return layers(left) + layers(right)
            case ast.BinOp(part, ast.Mult(), ast.Constant(int(n))) | ast.BinOp(ast.Constant(int(n)), ast.Mult(), part):
                repeated = layers(part)
                if n * len(repeated) <= MAX_CONV_LAYERS:
                    return repeated * n
        raise ValueError

    try:
        parsed = layers(ast.parse(text.strip(), mode="eval").body)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
        parsed = []
    if not 0 < len(parsed) <= MAX_CONV_LAYERS or any(type(n) is not int or n < 1 for layer in parsed for n in layer):
        raise BadSetting(
            "model.conv_feature_layers",
            f"must be lists of up to {MAX_CONV_LAYERS} (channels, kernel, stride) joined by + and *, "
            f"such as '[(512,10,5)] + [(512,3,2)] * 4'; got {text[:200]!r}",
        )
    return tuple(parsed)
