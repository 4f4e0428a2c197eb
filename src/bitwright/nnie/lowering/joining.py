"""Concatenation, splitting and views."""

import math
from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from ...graph.ops import Arguments
from ..limits import MAX_CONCAT_INPUTS
from .builder import Builder, Unsupported
from .shapes import as_map, axis_of


def concatenate(net: Builder, op: Arguments, *inputs: Tensor) -> Tensor:
    """Lower cat and stack."""
    shapes, (result,) = op["input_shapes"], op["output_shapes"]
    axis = axis_of(op["dim"], len(result))
    if len(result) == len(shapes[0]) <= 4:
        return join(net, [net.reshape(x, *shape[1:]) for x, shape in zip(inputs, shapes, strict=True)], axis)
    if math.prod(result[1:axis]) > 1:
        raise Unsupported("NNIE stacks only on the axis after the batch. Pass dim=1")
    net.only_if_needed = True
    return join(net, [as_map(net, x, shape) for x, shape in zip(inputs, shapes, strict=True)], 1)


def join(net: Builder, inputs: Sequence[Tensor], axis: int) -> Tensor:
    parts = list(inputs)
    while len(parts) > 1:
        parts[:MAX_CONCAT_INPUTS] = [net.add("Concat", *parts[:MAX_CONCAT_INPUTS], axis=axis)]
    return parts[0]


def split(net: Builder, op: Arguments, x: Tensor) -> list[Tensor]:
    axis = axis_of(op["dim"], x.dim())
    sizes = [shape[axis] for shape in op["output_shapes"]]
    if not all(sizes):
        raise Unsupported("a piece is empty. Leave it out")
    return net.slice(x, axis, list(accumulate(sizes))[:-1])


def view(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Write no layer. A Reshape is added later, where a reader needs one."""
    return x


def permute(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Permute by NNIE's one order. Applied twice, that goes back from channels last."""
    turns = {(0, 1, 2, 3): 0, (0, 2, 3, 1): 1, (0, 3, 1, 2): 2}.get(op["order"])
    if op["order"] == (0, 2, 1):
        return net.add("Permute", net.reshape(x, *x.shape[1:], 1), order=[0, 2, 3, 1])
    if turns is None:
        raise Unsupported(
            f"NNIE permutes by (0, 2, 3, 1) and its inverse only, not {op['order']}. Leave this to the host"
        )
    for _ in range(turns):
        x = net.add("Permute", x, order=[0, 2, 3, 1])
    return x
