"""BatchNorm folding and weight rounding for many layers at once, and one layer's backward through the fold."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import affine
from .backends import backend_for, opaque
from .gfpq import gfpq_channel_z, gfpq_decode, gfpq_encode, gfpq_round
from .strides import laid_out_like, rows

BLOCK = 4096  # each layer's result starts on a multiple of this
MAX_BIAS = 2.0**31
# Columns of `layer_table`'s table.
SOURCE, FIRST_BLOCK, COUNT, WIDTH, FIRST_CHANNEL = range(5)
# Rows of `folds`, in the order that `fold_vectors` returns them.
SCALE, BIAS, DEVIATION, CENTRED = range(4)


def fold_vectors(
    gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fold BatchNorm. Return the weights' factor, the folded bias, and for backward the deviation and centred bias.

    The vectors are one layer's, or many layers' concatenated. `variance` includes eps. Nothing is divided by gamma, so
    a zero is harmless.
    """
    deviation, centred = variance.sqrt(), bias - mean
    scale = gamma / deviation
    return scale, centred * scale + beta, deviation, centred


def round_bias(bias: Tensor, step: Tensor) -> Tensor:
    """Round the bias to a multiple of `step` that 32 bits can count."""
    return (bias / step).round().clamp(-MAX_BIAS, MAX_BIAS) * step


def layer_table(shapes: Sequence[Sequence[int]]) -> tuple[list[list[int]], list[int]]:
    """Return each layer's offsets into the concatenated weights, results and channels, and each block's layer."""
    counts = [torch.Size(shape).numel() for shape in shapes]
    blocks = [-(-count // BLOCK) for count in counts]
    starts = [list(accumulate(sizes, initial=0)) for sizes in (counts, blocks, [shape[0] for shape in shapes])]
    table = [
        [starts[0][i], starts[1][i], counts[i], counts[i] // shape[0], starts[2][i]] for i, shape in enumerate(shapes)
    ]
    return table, [layer for layer, count in enumerate(blocks) for _ in range(count)]


def _fake(weights: list[Tensor], vectors: list[Tensor], vector_index: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _eps, _table, block_layers, _scale_groups, _min_shares, _bits, affine_widths, _input_scales, dtype = rest
    new, channels = vector_index.new_empty, vector_index.shape[1]
    qparams = new((channels, 4), dtype=torch.float32) if affine_widths else new(channels, dtype=torch.int32)
    return new(block_layers.shape[0] * BLOCK, dtype=dtype), new((4, channels), dtype=torch.float32), qparams


@opaque(fake=_fake)
def fold_and_round(
    weights: list[Tensor],
    vectors: list[Tensor],
    vector_index: Tensor,
    eps: Tensor,
    table: Tensor,
    block_layers: Tensor,
    scale_groups: Tensor,
    min_shares: Tensor,
    bits: Tensor,
    affine_widths: list[int],
    input_scales: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fold and round every layer. Return the concatenated weights, each in its own memory order, `folds` and qparams.

    Each weight is dense with its output channel outermost. `folds` is (4, channels). `table` and `block_layers` come
    from `layer_table`. `vector_index` is (6, channels): the index of each channel's gamma, beta, mean, variance and
    bias in [0, 1, *vectors], then its layer. `scale_groups` holds, for each channel, the first channel that shares its
    qparams. The format is symmetric affine, with each channel's `bits` among `affine_widths`; or GFPQ-8 if there are
    none. In that, a channel has a range of its own down to its entry in `min_shares`, as a share of its group's.
    """
    joined = torch.cat([torch.arange(2.0, dtype=torch.float32, device=eps.device), *vectors]).float()
    gamma, beta, mean, variance, bias = joined[vector_index[:5]]
    scale, bias, deviation, centred = fold_vectors(gamma, beta, mean, variance + eps, bias)
    out = torch.empty(block_layers.shape[0] * BLOCK, dtype=dtype, device=eps.device)
    input_scale = input_scales[vector_index[5]]

    def qparams_for(peaks: Tensor) -> Tensor:
        if not affine_widths:
            widest = peaks.scatter_reduce(0, scale_groups, peaks, "amax")[scale_groups]
            return gfpq_channel_z(peaks, widest, min_shares, 8)
        needs = torch.stack([peaks, bias.abs() / input_scale])
        shared = needs.scatter_reduce(1, scale_groups.expand(2, -1), needs, "amax")[:, scale_groups]
        found: Any = None
        for width in affine_widths:
            amax = affine.weight_amax(shared[0], shared[1], width)
            own = affine.affine_qparams(amax, amax, width, True)
            found = own if found is None else own.where(bits[:, None] == width, found)
        return found

    kernel = getattr(backend_for(eps), "round_weights_into", _round_into)
    qparams = kernel(out, weights, scale, table, block_layers, vector_index[5], qparams_for)
    if affine_widths:
        weight_scale = qparams[:, affine.SCALE]
    else:
        weight_scale = gfpq_decode(torch.zeros_like(qparams, dtype=torch.uint8), qparams, 8, torch.float32)
    return out, torch.stack([scale, round_bias(bias, weight_scale * input_scale), deviation, centred]), qparams


def _folded(weights: list[Tensor], scale: Tensor) -> Iterator[tuple[Tensor, slice, slice]]:
    """Yield each layer's folded rows, its slice of the channels and its slice of the results."""
    for weight, entry in zip(weights, layer_table([each.shape for each in weights])[0], strict=True):
        channels, start = slice(entry[FIRST_CHANNEL], entry[FIRST_CHANNEL] + len(weight)), entry[FIRST_BLOCK] * BLOCK
        yield rows(weight, len(weight)).float() * scale[channels, None], channels, slice(start, start + entry[COUNT])


def _round_into(
    out: Tensor,
    weights: list[Tensor],
    scale: Tensor,
    table: Tensor,
    block_layers: Tensor,
    layers: Tensor,
    qparams_for: Any,
) -> Tensor:
    """Round into `out`, and return the qparams that `qparams_for` computes from each channel's largest magnitude."""
    folded = list(_folded(weights, scale))
    qparams = qparams_for(torch.cat([each.abs().nan_to_num_(0.0, 0.0).amax(1) for each, _, _ in folded]))
    for each, channels, results in folded:
        own = qparams[channels]
        rounded = affine.affine_round(each, own) if own.is_floating_point() else gfpq_round(each, _shared(own), 8)
        out[results] = rounded.flatten()
    return qparams


def _shared(z: Tensor) -> Tensor:
    """Return one z in place of equal ones. The CPU's kernels have some work to do for each."""
    return z[:1] if z.is_cpu and not np.ptp(z.numpy()) else z


def encode_weight(rounded: Tensor, qparams: Tensor) -> Tensor:
    """Return a byte for each of a layer's rounded weights, given its channels' qparams."""
    if qparams.is_floating_point():
        return affine.affine_encode(rounded, qparams)
    return gfpq_encode(rounded, _shared(qparams), 8)


def decode_weight(codes: Tensor, qparams: Tensor, dtype: torch.dtype) -> Tensor:
    if qparams.is_floating_point():
        return affine.affine_decode(codes, qparams, dtype)
    return gfpq_decode(codes, _shared(qparams), 8, dtype)


def _empty_gradients(grad: Tensor, sums: Tensor, weight: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    grad_gamma = sums.new_empty(sums.shape[1])
    return torch.empty_like(weight), grad_gamma, torch.empty_like(grad_gamma)


@opaque(fake=_empty_gradients)
def unfold(grad: Tensor, sums: Tensor, weight: Tensor, folds: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the weight, gamma and beta, given the folded weight's and the bias's partial `sums`.

    `first` is the layer's first column in `folds`.
    """
    grad = laid_out_like(grad, weight)
    results = grad_weight, grad_gamma, grad_beta = _empty_gradients(grad, sums, weight)
    if kernel := getattr(backend_for(weight), "unfold_into", None):
        kernel(results, grad, sums, weight, folds, first)
        return results
    count = weight.shape[0]
    own, wide = folds[:, first : first + count], rows(grad, count).float()
    torch.mul(wide, own[SCALE, :, None], out=rows(grad_weight, count))
    grad_scale = (
        torch.linalg.vecdot(wide, rows(weight, count).float()) + torch.sum(sums, 0, out=grad_beta) * own[CENTRED]
    )
    torch.div(grad_scale, own[DEVIATION], out=grad_gamma)
    return results
