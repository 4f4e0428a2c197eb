"""Folds and rounds the weights of many layers at once, and takes one layer's gradient back through the fold."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from . import affine, rounding
from .backends import backend_for
from .folding import fold_vectors, round_bias
from .layout import laid_out_like, rows
from .tracing import opaque

BLOCK = 4096  # each layer's result starts on a multiple of this
# Columns of the table of layers.
SOURCE, FIRST_BLOCK, COUNT, WIDTH, FIRST_CHANNEL = range(5)
# Rows of `folds`.
SCALE, BIAS, DEVIATION, CENTRED = range(4)


def layer_table(shapes: Sequence[Sequence[int]]) -> tuple[list[list[int]], list[int]]:
    """Where each layer lies among the joined weights, results and channels; and the layer of each block of results."""
    counts = [torch.Size(shape).numel() for shape in shapes]
    blocks = [-(-count // BLOCK) for count in counts]
    starts = [list(accumulate(sizes, initial=0)) for sizes in (counts, blocks, [shape[0] for shape in shapes])]
    table = [
        [starts[0][i], starts[1][i], counts[i], counts[i] // shape[0], starts[2][i]] for i, shape in enumerate(shapes)
    ]
    return table, [layer for layer, count in enumerate(blocks) for _ in range(count)]


def _fake(weights: list[Tensor], vectors: list[Tensor], picks: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    *_, owners, _, _, dtype = rest
    assert isinstance(owners, Tensor)
    assert isinstance(dtype, torch.dtype)
    return picks.new_empty(owners.shape[0] * BLOCK, dtype=dtype), picks.new_empty(
        (4, picks.shape[1]), dtype=torch.float32
    )


@opaque(fake=_fake)
def fold_and_round(
    weights: list[Tensor],
    vectors: list[Tensor],
    picks: Tensor,
    eps: Tensor,
    table: Tensor,
    owners: Tensor,
    sharers: Tensor | None,
    input_units: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The rounded weights, joined, each in its own layout; and `folds`, which has a column for each output channel.

    Each weight is dense with its output channel outermost. `picks` has six rows for each channel: where its gamma,
    beta, mean, variance and bias are in [0, 1, *vectors], and its layer. Without `sharers` the format is GFPQ.
    With them it is symmetric int8, and they name, for each channel, the first one with the same scale.
    """
    joined = torch.cat([torch.arange(2.0, dtype=torch.float32, device=eps.device), *vectors]).float()
    gamma, beta, mean, variance, bias = joined[picks[:5]]
    scale, bias, deviation, centred = fold_vectors(gamma, beta, mean, variance + eps, bias)
    out = torch.empty(owners.shape[0] * BLOCK, dtype=dtype, device=eps.device)
    backend, units = backend_for(eps), input_units[picks[5]]
    if sharers is None:
        z = getattr(backend, "round_weights_into", _round_each_on_ladder)(out, weights, scale, table, owners)
        steps = rounding.decode(torch.zeros_like(z, dtype=torch.uint8), z, 8, torch.float32)[picks[5]]
    else:

        def grids_for(peaks: Tensor) -> Tensor:
            needs = torch.stack([peaks, bias.abs() / units])
            shared = needs.scatter_reduce(1, sharers.expand(2, -1), needs, "amax")[:, sharers]
            return affine.weight_grid(shared[0], shared[1], 8)

        kernel = getattr(backend, "round_on_grids_into", _round_each_on_grids)
        steps = kernel(out, weights, scale, table, owners, picks[5], grids_for)[:, affine.SCALE]
    return out, torch.stack([scale, round_bias(bias, steps * units), deviation, centred])


def _folded(weights: list[Tensor], scale: Tensor) -> Iterator[tuple[Tensor, slice, slice]]:
    """Each layer's folded rows, and where its channels and its results lie."""
    for weight, place in zip(weights, layer_table([each.shape for each in weights])[0], strict=True):
        channels, start = slice(place[FIRST_CHANNEL], place[FIRST_CHANNEL] + len(weight)), place[FIRST_BLOCK] * BLOCK
        yield rows(weight, len(weight)).float() * scale[channels, None], channels, slice(start, start + place[COUNT])


def _round_each_on_grids(
    out: Tensor, weights: list[Tensor], scale: Tensor, table: Tensor, owners: Tensor, layers: Tensor, grids_for: Any
) -> Tensor:
    """`grids_for` turns each channel's largest magnitude into its grid. Returns those."""
    folded = list(_folded(weights, scale))
    grids = grids_for(torch.cat([each.abs().nan_to_num_(0.0, 0.0).amax(1) for each, _, _ in folded]))
    for each, channels, results in folded:
        out[results] = affine.round_to_grid(each, grids[channels]).flatten()
    return grids


def _round_each_on_ladder(out: Tensor, weights: list[Tensor], scale: Tensor, table: Tensor, owners: Tensor) -> Tensor:
    reach, windows = scale.new_zeros(len(weights), 2), []
    for layer, (folded, _, results) in enumerate(_folded(weights, scale)):
        rounding.observe(reach, layer, folded)
        windows.append(rounding.window(reach[layer].max(), 8))
        out[results] = rounding.round_to_ladder(folded, windows[-1], 8).flatten()
    return torch.stack(windows)


def _unfolded(grad: Tensor, sums: Tensor, weight: Tensor, *rest: object) -> tuple[Tensor, Tensor, Tensor]:
    grad_gamma = sums.new_empty(sums.shape[1])
    return torch.empty_like(weight), grad_gamma, torch.empty_like(grad_gamma)


@opaque(fake=_unfolded)
def unfold(grad: Tensor, sums: Tensor, weight: Tensor, folds: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the weight, gamma and beta, from that of the folded weight and partial `sums` of the bias's.

    `first` is the layer's first column in `folds`.
    """
    grad = laid_out_like(grad, weight)
    results = grad_weight, grad_gamma, grad_beta = _unfolded(grad, sums, weight)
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
