"""Round all of a model's weights in two launches: one measures, one rounds. `kernels.weights` describes the tables."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import weights as plain
from .affine import affine_quantize, gather_qparams
from .common import finite, narrow
from .gfpq import nearest, octave_on, signed_level
from .launch import Kernel, Launch, launch_cache

SOURCE, FIRST_BLOCK, COUNT, WIDTH, FIRST_CHANNEL = (
    tl.constexpr(column) for column in (plain.SOURCE, plain.FIRST_BLOCK, plain.COUNT, plain.WIDTH, plain.FIRST_CHANNEL)
)
SCALE, DEVIATION, CENTRED = (tl.constexpr(row) for row in (plain.SCALE, plain.DEVIATION, plain.CENTRED))


@triton.jit
def _folded_block(joined, scale, table, block_layers, BLOCK: tl.constexpr):
    layer = tl.load(block_layers + tl.program_id(0))
    entry = table + layer * 5
    index = (tl.program_id(0) - tl.load(entry + FIRST_BLOCK)).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    inside = index < tl.load(entry + COUNT)
    weight = tl.load(joined + tl.load(entry + SOURCE) + index, inside, other=0.0).to(tl.float32)
    row = tl.where(inside, index, 0).to(tl.uint32) // tl.load(entry + WIDTH).to(tl.uint32)
    channel = tl.load(entry + FIRST_CHANNEL) + row.to(tl.int32)
    return channel, weight * tl.load(scale + channel)


@Kernel
def _round_gfpq(out, joined, scale, table, block_layers, zs, octave, BLOCK: tl.constexpr):
    channel, folded = _folded_block(joined, scale, table, block_layers, BLOCK)
    level, _, kept = nearest(folded, tl.load(zs + channel), octave, 16, 127, False, True)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, narrow(signed_level(folded, level, kept), out.dtype.element_ty))


def _joined(weights: list[Tensor]) -> Tensor:
    """Concatenate the weights. This copies, since a table of their addresses could not be replayed."""
    return torch.cat([weight.as_strided((weight.numel(),), (1,)) for weight in weights])


@Kernel
def _measure_channels(peaks, joined, scale, table, layers, BLOCK: tl.constexpr):
    channel = tl.program_id(0)
    entry = table + tl.load(layers + channel) * 5
    width, factor = tl.load(entry + WIDTH), tl.load(scale + channel)
    row = joined + tl.load(entry + SOURCE) + (channel - tl.load(entry + FIRST_CHANNEL)) * width
    peak, start = tl.zeros((BLOCK,), tl.float32), 0
    while start < width:
        index = start + tl.arange(0, BLOCK)
        peak = tl.maximum(peak, tl.abs(finite(tl.load(row + index, index < width, other=0.0).to(tl.float32) * factor)))
        start += BLOCK
    tl.store(peaks + channel, tl.max(peak))


@Kernel
def _round_affine(out, joined, scale, table, block_layers, qparams, BLOCK: tl.constexpr):
    channel, folded = _folded_block(joined, scale, table, block_layers, BLOCK)
    level, _, _ = affine_quantize(folded, gather_qparams(qparams, channel))
    tl.store(out + tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), narrow(level, out.dtype.element_ty))


def round_weights_into(
    out: Tensor,
    weights: list[Tensor],
    scale: Tensor,
    table: Tensor,
    block_layers: Tensor,
    layers: Tensor,
    qparams_for: Callable[[Tensor], Tensor],
) -> Tensor:
    """Round into `out`, and return each channel's qparams."""
    joined, peaks = _joined(weights), torch.empty_like(scale)
    launches = _launches(scale.shape[0], block_layers.shape[0], out.device, joined.dtype, out.dtype)
    measure, round_affine, round_gfpq = launches
    measure(peaks, joined, scale, table, layers.clone())  # a row of a table may not be aligned
    qparams = qparams_for(peaks)
    if qparams.is_floating_point():
        round_affine(out, joined, scale, table, block_layers, qparams)
    else:
        round_gfpq(out, joined, scale, table, block_layers, qparams, octave_on(out.device, 16))
    return qparams


@launch_cache
def _launches(channels: int, programs: int, *variant: object) -> tuple[Launch, ...]:
    rounding = (Launch(kernel, programs, plain.BLOCK, warps=8) for kernel in (_round_affine, _round_gfpq))
    return Launch(_measure_channels, channels, 512, warps=2), *rounding


@Kernel
def _unfold(
    grad_weight,
    grad_gamma,
    grad_beta,
    grad,
    sums,
    weight,
    folds,
    first: tl.int64,
    channels: tl.int64,
    width: tl.int64,
    parts: tl.int64,
    BLOCK: tl.constexpr,
):
    """Compute the gradients of one output channel per program.

    grad_weight = grad * scale
    grad_beta = sum(sums)
    grad_gamma = (sum(grad * weight) + grad_beta * (bias - mean)) / deviation
    """
    row = tl.program_id(0)
    own = folds + first + row
    scale = tl.load(own + SCALE * channels)
    products, shifts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    start = 0
    while start < tl.maximum(width, parts):
        index = start + tl.arange(0, BLOCK)
        offsets, inside = row * width + index, index < width
        g = tl.load(grad + offsets, inside, other=0.0).to(tl.float32)
        products += g * tl.load(weight + offsets, inside, other=0.0).to(tl.float32)
        shifts += tl.load(sums + index * tl.num_programs(0) + row, index < parts, other=0.0)
        tl.store(grad_weight + offsets, narrow(g * scale, grad_weight.dtype.element_ty), inside)
        start += BLOCK
    shift = tl.sum(shifts)
    tl.store(grad_beta + row, shift)
    grad_scale = tl.sum(products) + shift * tl.load(own + CENTRED * channels)
    tl.store(grad_gamma + row, grad_scale / tl.load(own + DEVIATION * channels))


@launch_cache
def _unfold_launch(count: int, sums: torch.Size, first: int, channels: int, device: int, *types: torch.dtype) -> Launch:
    return Launch(_unfold, sums[1], first, channels, count // sums[1], sums[0], 1024)


def unfold_into(
    results: tuple[Tensor, Tensor, Tensor], grad: Tensor, sums: Tensor, weight: Tensor, folds: Tensor, first: int
) -> None:
    launch = _unfold_launch(
        grad.numel(), sums.shape, first, folds.shape[1], grad.get_device(), grad.dtype, weight.dtype
    )
    launch(*results, grad, sums, weight, folds)
