"""Concatenation, splitting and views."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from ...graph.ops import Arguments
from ..limits import MAX_CONCAT_INPUTS
from .builder import Builder, Unsupported


def _axis(op: Arguments, x: Tensor) -> int:
    if op["dim"] % x.dim() == 0:
        raise Unsupported("nothing on NNIE may touch the batch axis. Use another axis")
    return int(op["dim"] % x.dim())


def concatenate(net: Builder, op: Arguments, *inputs: Tensor) -> Tensor:
    if len(inputs) != len(op["tensors"]):
        raise Unsupported("NNIE has no constant tensors. Give this one as an input")
    return join(net, inputs, _axis(op, inputs[0]))


def join(net: Builder, inputs: Sequence[Tensor], axis: int) -> Tensor:
    parts = list(inputs)
    while len(parts) > 1:
        parts[:MAX_CONCAT_INPUTS] = [net.add("Concat", *parts[:MAX_CONCAT_INPUTS], axis=axis)]
    return parts[0]


def split(net: Builder, op: Arguments, x: Tensor) -> list[Tensor]:
    axis = _axis(op, x)
    sizes = [shape[axis] for shape in op["output_shapes"]]
    if not all(sizes):
        raise Unsupported("a piece is empty. Leave it out")
    return net.slice(x, axis, list(accumulate(sizes))[:-1])


def view(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Write no layer. A Reshape is added later, where a reader needs one."""
    (shape,) = op["output_shapes"]
    if len(shape) > 4:
        raise Unsupported(f"NNIE's tensors have at most 4 dimensions, not {len(shape)}. Reshape to fewer")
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
