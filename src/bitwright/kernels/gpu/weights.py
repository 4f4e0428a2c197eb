"""All of a model's weights in two launches: one measures, one rounds. `kernels.weights` describes the tables."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import weights as spec
from ..rounding import window
from .launch import Kernel, octave_on
from .scalar import finite, narrow, nearest, raise_to, signed_level

SOURCE, FIRST_BLOCK, COUNT, WIDTH, FIRST_CHANNEL = (
    tl.constexpr(column) for column in (spec.SOURCE, spec.FIRST_BLOCK, spec.COUNT, spec.WIDTH, spec.FIRST_CHANNEL)
)
SCALE, DEVIATION, CENTRED = (tl.constexpr(row) for row in (spec.SCALE, spec.DEVIATION, spec.CENTRED))


@triton.jit
def _folded_block(joined, scale, table, owners, BLOCK: tl.constexpr):
    layer = tl.load(owners + tl.program_id(0))
    place = table + layer * 5
    index = (tl.program_id(0) - tl.load(place + FIRST_BLOCK)).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    inside = index < tl.load(place + COUNT)
    weight = tl.load(joined + tl.load(place + SOURCE) + index, inside, other=0.0).to(tl.float32)
    channel = index.to(tl.uint32) // tl.load(place + WIDTH).to(tl.uint32)
    return layer, weight * tl.load(scale + tl.load(place + FIRST_CHANNEL) + channel.to(tl.int32), inside, other=0.0)


@Kernel
def _measure(peaks, joined, scale, table, owners, BLOCK: tl.constexpr):
    layer, folded = _folded_block(joined, scale, table, owners, BLOCK)
    raise_to(peaks + layer, tl.max(tl.abs(finite(folded))))


@Kernel
def _round(out, joined, scale, table, owners, windows, octave, BLOCK: tl.constexpr):
    layer, folded = _folded_block(joined, scale, table, owners, BLOCK)
    level, _, kept = nearest(folded, tl.load(windows + layer), octave, 16, 127, False, True)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, narrow(signed_level(folded, level, kept), out.dtype.element_ty))


def round_weights_into(out: Tensor, weights: list[Tensor], scale: Tensor, table: Tensor, owners: Tensor) -> Tensor:
    """Returns each layer's z. The weights are copied together, since a table of addresses could not be replayed."""
    joined = torch.cat([weight.as_strided((weight.numel(),), (1,)) for weight in weights])
    peaks = scale.new_zeros(len(weights))
    _measure(len(owners), (peaks, joined, scale, table, owners), (), (spec.BLOCK,), 8)
    z = window(peaks, 8)
    _round(len(owners), (out, joined, scale, table, owners, z, octave_on(out.device, 16)), (), (spec.BLOCK,), 8)
    return z


@Kernel
def _unfold(
    grad_weight,
    grad_gamma,
    grad,
    grad_bias,
    weight,
    folds,
    first: tl.int64,
    channels: tl.int64,
    width: tl.int64,
    BLOCK: tl.constexpr,
):
    """One program an output channel.

    grad_weight = grad * scale
    grad_gamma = (sum(grad * weight) + grad_bias * (bias - mean)) / deviation
    """
    row = tl.program_id(0)
    own = folds + first + row
    scale = tl.load(own + SCALE * channels)
    total = tl.zeros((BLOCK,), tl.float32)
    start = 0
    while start < width:
        column = start + tl.arange(0, BLOCK)
        offsets, inside = row * width + column, column < width
        g = tl.load(grad + offsets, inside, other=0.0).to(tl.float32)
        total += g * tl.load(weight + offsets, inside, other=0.0).to(tl.float32)
        tl.store(grad_weight + offsets, narrow(g * scale, grad_weight.dtype.element_ty), inside)
        start += BLOCK
    grad_scale = tl.sum(total)
    if grad_bias is not None:
        grad_scale += tl.load(grad_bias + row) * tl.load(own + CENTRED * channels)
    tl.store(grad_gamma + row, grad_scale / tl.load(own + DEVIATION * channels))


def unfold_into(
    grad_weight: Tensor, grad_gamma: Tensor, grad: Tensor, grad_bias: Tensor | None, weight: Tensor, folds: Tensor, first: int
) -> None:
    count = weight.shape[0]
    tensors = (grad_weight, grad_gamma, grad, grad_bias, weight, folds)
    _unfold(count, tensors, (first, folds.shape[1], weight.numel() // count), (1024,))
