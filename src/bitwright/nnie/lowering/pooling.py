"""Pooling. NNIE's always rounds its output size up, and its kernel has a size limit."""

import math
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ...graph.ops import Arguments, pooled_length
from ..layers import Pair, pooled_size
from ..limits import MAX_KERNEL, max_pooling_rows
from .builder import Builder, Unsupported
from .convolution import pair, require_image
from .moving import crop
from .resizing import separable

# These are better known than `global_pooling`.
_SEEN_KERNELS = {"AVE": [(7, 7), (14, 14)], "MAX": [(side, side) for side in (2, 3, 5, 9, 13)]}


def window(op: Arguments) -> tuple[Pair, Pair, Pair]:
    kernel = pair(op["kernel_size"])
    return kernel, pair(op["stride"] or kernel), pair(op.get("padding", 0))


def has_gaps(op: Arguments) -> bool:
    """Return whether the stride leaves pixels between the windows."""
    kernel, stride, _ = window(op)
    return any(s > k for k, s in zip(kernel, stride, strict=True))


def _pool(net: Builder, x: Tensor, method: str, op: Arguments) -> Tensor:
    """Pool, and where torch stops a window earlier, cut the last row or column off.

    Dropping the padding instead, as the vendor's tutorial advises, would shift every window.
    """
    kernel, stride, pad = window(op)
    if (kernel, stride, pad) == ((1, 1), (1, 1), (0, 0)):
        return x
    wanted = [
        pooled_length(*each, ceil_mode=op["ceil_mode"]) for each in zip(x.shape[2:], kernel, stride, pad, strict=True)
    ]
    # Without padding, Caffe would add a window that lies wholly outside the map, and has no value. If only the other
    # axis is padded, Caffe drops that window and OpenCV keeps it, so the file must not depend on either.
    axes = list(zip(x.shape[2:], wanted, kernel, stride, pad, strict=True))
    if any(not p and -((k - n) // s) * s >= n for n, _, k, s, p in axes):
        net.explain("a convolution that drops what no window covers, and pooling")
        x = crop(net, x, *(range(n if p else min(n, (c - 1) * s + k)) for n, c, k, s, p in axes))
    # In ceil mode torch takes a kernel that is larger than the map. OpenCV does not, and the mapper may not.
    kernel = pair([min(k, n + 2 * p) for n, _, k, _, p in axes])
    y = net.add("Pooling", x, pool=method, kernel=kernel, stride=stride, pad=pad)
    if tuple(wanted) != pooled_size(x.shape[2:], kernel, stride, pad):
        net.explain("pooling that rounds up, and a convolution that drops the extra row and column")
    return crop(net, y, range(wanted[0]), range(wanted[1]))


def max_pool(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    if pair(op["dilation"]) != (1, 1):
        raise Unsupported("NNIE's pooling has no dilation. Use dilation=1")
    return _padded_max_pool(net, op, x) if "padded_by" in op else _pool(net, x, "MAX", op)


def _padded_max_pool(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Pad both ends alike, by whole strides more than the near one needs, and drop the windows that this adds."""
    net.only_if_needed = True
    (kernel, stride, pad), wanted = window(op), op["output_shapes"][0][2:]
    sides, kept = [], []
    for n, k, s, p, (before, _), count in zip(x.shape[2:], kernel, stride, pad, op["padded_by"], wanted, strict=True):
        fitting = [
            side
            for side in range(p + before, k, s)
            if pooled_length(n, k, s, side, True) >= count + (side - p - before) // s
        ]
        if not fitting:
            raise Unsupported("its padding is too uneven for NNIE's pooling. Pad both ends alike")
        sides.append(fitting[0])
        kept.append(range(first := (fitting[0] - p - before) // s, first + count))
    return crop(net, _pool(net, x, "MAX", {**op, "padding": sides, "ceil_mode": True}), *kept)


def avg_pool(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    if op["divisor_override"]:
        raise Unsupported("NNIE's pooling has no divisor_override. Multiply the plain average instead")
    kernel, stride, pad = window(op)
    if any(pad) and not op["count_include_pad"]:
        return separable(net, x, lambda image: F.avg_pool2d(image, kernel, stride, pad, op["ceil_mode"], False))
    return _pool(net, x, "AVE", op)


def lp_pool(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    if op["norm_type"] == 1:
        return net.affine(_pool(net, x, "AVE", op), float(math.prod(pair(op["kernel_size"]))))
    return pool_of_powers(net, op, x)


def pool_of_powers(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    power, (height, width) = float(op["norm_type"]), pair(op["kernel_size"])
    mean = _pool(net, net.add("Power", x, power=power), "AVE", op)
    net.explain("Power, average pooling and Power; the powers span more octaves than the format holds")
    return net.add("Power", mean, scale=float(height * width), power=1 / power)


def _global(net: Builder, x: Tensor, method: str) -> Tensor:
    height, width = x.shape[2:]
    limits = (max_pooling_rows(width), MAX_KERNEL)
    if height > limits[0] or width > limits[1]:
        # An average of averages needs windows of one size.
        kernel = pair(
            [_largest_part(size, limit, method == "AVE") for size, limit in zip(x.shape[2:], limits, strict=True)]
        )
        if height > kernel[0] * MAX_KERNEL or width > kernel[1] * MAX_KERNEL:
            return separable(net, x, partial(F.adaptive_avg_pool2d, output_size=1))
        net.explain("two poolings, since one would exceed the kernel limit")
        x = net.add("Pooling", x, pool=method, kernel=kernel, stride=kernel, pad=(0, 0))
    if x.shape[2:] in _SEEN_KERNELS[method]:
        return net.add("Pooling", x, pool=method, kernel=pair(x.shape[2:]), stride=(1, 1), pad=(0, 0))
    return x if x.shape[2:] == (1, 1) else net.add("Pooling", x, pool=method, global_pooling=True)


def _largest_part(size: int, limit: int, divides: bool) -> int:
    return max(part for part in range(1, min(size, limit) + 1) if not divides or size % part == 0)


def adaptive(method: str, net: Builder, op: Arguments, x: Tensor) -> Tensor:
    require_image(x)
    asked = op["output_size"] if isinstance(op["output_size"], tuple | list) else [op["output_size"]] * 2
    size = pair([want or have for want, have in zip(asked, x.shape[2:], strict=True)])
    if size == (1, 1):
        return _global(net, x, method)
    if x.shape[2] % size[0] == x.shape[3] % size[1] == 0:
        kernel = (x.shape[2] // size[0], x.shape[3] // size[1])
        return _pool(net, x, method, {"kernel_size": kernel, "stride": kernel, "ceil_mode": False})
    if method == "MAX":
        raise Unsupported(
            f"windows of unequal size cannot take a maximum on NNIE. Make {size} divide {tuple(x.shape[2:])}"
        )
    return separable(net, x, partial(F.adaptive_avg_pool2d, output_size=size))


def reduction(method: str, net: Builder, op: Arguments, x: Tensor) -> Tensor:
    """Pool over the height, the width or both, which `op["dim"]` has."""
    axes = {axis % 4 for axis in (op["dim"] if isinstance(op["dim"], tuple | list) else [op["dim"]])}
    return adaptive(method, net, {"output_size": [1 if axis in axes else None for axis in (2, 3)]}, x)
