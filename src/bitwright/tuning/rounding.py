"""Puts weights on the chip's levels so that their errors cancel in the layer's output.

The method is GPTQ (Frantar et al., 2022): round one input's weights, and move the error onto the inputs that are still
to be rounded, as far as they predict it.
"""

import warnings

import torch
from torch import Tensor

from ..errors import BitwrightWarning
from ..formats import Format
from .layers import Layer
from .moments import Moments

DAMPING = 0.01
_BLOCK = 128
# A window may move down, clipping the largest weights to keep the smallest: by these sixteenths of an octave.
_SLIDES = (-1, 0, *range(2, 64, 4))


def round_layer(layer: Layer, moments: Moments) -> None:
    fmt, folded = layer.spec.format, layer.folded().float()
    rows = folded.reshape(layer.spec.channels.groups, -1, folded[0].numel())
    matrices, own = moments.products, fmt.weight_window(folded, layer.spec.channels.groups, None)
    z = _best_window(rows, torch.cat([each.diagonal(dim1=1, dim2=2) for each in matrices], 1), fmt, own)
    levels = torch.cat(
        [compensated(rows[..., run], each, fmt, z) for run, each in zip(moments.runs, matrices, strict=True)], 2
    )
    layer.set_folded(fmt.anchored(levels, z)[0].reshape(folded.shape))


def _best_window(rows: Tensor, variances: Tensor, fmt: Format, own: Tensor) -> Tensor:
    count = fmt.unit(own).numel()
    windows = [fmt.rescaled(own, -slide) for slide in _SLIDES]
    changes = (fmt.anchored(fmt.round(rows, z), z)[0] - rows for z in windows)
    errors = [(each.square() * variances[:, None]).reshape(count, -1).sum(1) for each in changes]
    choices = torch.stack(windows).reshape(len(windows), count, -1)
    return choices[torch.stack(errors).argmin(0), torch.arange(count, device=own.device)].reshape(own.shape)


def compensated(rows: Tensor, moments: Tensor, fmt: Format, z: Tensor) -> Tensor:
    """`rows` is (groups, outputs, inputs), and `moments` (groups, inputs, inputs)."""
    variances = moments.diagonal(dim1=1, dim2=2).clamp(min=0)
    # A weight's error grows with its size, so the large ones go first, while many others can still make up for them.
    order = (variances * rows.square().sum(1)).argsort(dim=1, descending=True)
    columns = rows.take_along_dim(order[:, None], 2).permute(2, 0, 1).contiguous()
    spread = _spread(moments.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2))
    for start in range(0, len(columns), _BLOCK):
        stop = start + _BLOCK
        block, within = columns[start:stop], spread[:, start:stop, start:stop].permute(1, 2, 0)[..., None]
        errors = torch.empty_like(block)
        for index, column in enumerate(block):
            levels = fmt.round(column, z)
            torch.sub(column, levels, out=errors[index])
            block[index + 1 :].addcmul_(within[index, index + 1 :], errors[index], value=-1)
            column.copy_(levels)
        columns[stop:] -= torch.einsum("gij,igo->jgo", spread[:, start:stop, stop:], errors)
    return columns.permute(1, 2, 0).take_along_dim(order.argsort(1)[:, None], 2)


def _spread(moments: Tensor) -> Tensor:
    """Row i says how much of the error in input i each later input takes over."""
    variances = moments.diagonal(dim1=1, dim2=2).clamp(min=0)
    deviations = (variances + variances.mean(1, keepdim=True) * 1e-2).sqrt().clamp(min=1e-15)
    correlation = moments / deviations[:, :, None] / deviations[:, None]
    identity = torch.eye(moments.shape[-1], device=moments.device).expand_as(moments)
    correlation.diagonal(dim1=1, dim2=2).fill_(1 + DAMPING)
    # The upper Cholesky factor of the inverse, found by factoring the reversed matrix.
    lower, failed = torch.linalg.cholesky_ex(correlation.flip(1, 2))
    if failed.any():
        message = (
            "The moments of a layer's inputs cannot be factored, so its weights are rounded to their nearest levels."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=1)
    upper = lower.where(failed[:, None, None] == 0, identity).flip(1, 2)
    factor = torch.linalg.solve_triangular(upper, identity, upper=True) / deviations[:, None]
    return factor / factor.diagonal(dim1=1, dim2=2)[:, :, None]
