"""The GPTQ stage: put weights on the chip's levels so that their errors cancel in the layer's output.

It rounds one input's weights, and moves the error onto the inputs that are still to be rounded, as far as they predict
it (Frantar et al., 2022).
"""

import warnings

import torch
from torch import Tensor

from .. import distributed
from ..console import bar, remark
from ..errors import BitwrightWarning
from ..formats import Format
from .hessian import Hessian, layer_hessians
from .layers import TunableLayer, tunable_layers
from .run import TuningRun

DAMPING = 0.01
_BLOCK = 128
# A weight's range may shrink, clipping the largest weights to keep the smallest: by these sixteenths of an octave.
_SHRINKS = (-1, 0, *range(2, 64, 4))


def gptq(run: TuningRun) -> None:
    if run.progress.rounded:  # before it was interrupted
        return
    layers = tunable_layers(run.model)
    with bar("GPTQ") as show:
        for count, (layer, hessian) in enumerate(layer_hessians(run.teacher, layers, run.calibration_batches())):
            if run.is_out_of_time():
                remark(
                    f"Time limit reached: GPTQ ran on {count} of {len(layers)} layers, and the rest were rounded to "
                    "nearest. Pass --steps to lift the limit."
                )
                break
            round_layer(layer, hessian)
            show((count + 1) / len(layers))
        show(1.0)
    distributed.broadcast(run.model.parameters())
    run.validate()
    run.progress.rounded = True


def round_layer(layer: TunableLayer, hessian: Hessian) -> None:
    fmt, folded = layer.spec.format, layer.folded().float()
    rows = folded.reshape(layer.spec.channels.groups, -1, folded[0].numel())
    variances = torch.cat([each.diagonal(dim1=1, dim2=2) for each in hessian.products], 1)
    qparams = _best_qparams(rows, variances, fmt, fmt.weight_qparams(folded, layer.spec.channels.groups))
    runs = zip(hessian.runs, hessian.products, strict=True)
    levels = torch.cat([compensated(rows[..., run], each, fmt, qparams) for run, each in runs], 2)
    layer.set_folded(fmt.anchored(levels, qparams)[0].reshape(folded.shape))


def _best_qparams(rows: Tensor, variances: Tensor, fmt: Format, own: Tensor) -> Tensor:
    """Return the range, among narrower ones, whose nearest levels change the output least."""
    count = fmt.scale(own).numel()
    candidates = [fmt.rescaled(own, -sixteenths / 16) for sixteenths in _SHRINKS]
    changes = (fmt.anchored(fmt.round(rows, each), each)[0] - rows for each in candidates)
    errors = [(each.square() * variances[:, None]).reshape(count, -1).sum(1) for each in changes]
    choices = torch.stack(candidates).reshape(len(candidates), count, -1)
    return choices[torch.stack(errors).argmin(0), torch.arange(count, device=own.device)].reshape(own.shape)


def compensated(rows: Tensor, hessian: Tensor, fmt: Format, qparams: Tensor) -> Tensor:
    """Round with error compensation. `rows` is (groups, outputs, inputs), and `hessian` (groups, inputs, inputs)."""
    variances = hessian.diagonal(dim1=1, dim2=2).clamp(min=0)
    # A weight's error grows with its size, so the large ones go first, while many others can still make up for them.
    order = (variances * rows.square().sum(1)).argsort(dim=1, descending=True)
    columns = rows.take_along_dim(order[:, None], 2).permute(2, 0, 1).contiguous()
    spread = _spread(hessian.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2))
    for start in range(0, len(columns), _BLOCK):
        stop = start + _BLOCK
        block, within = columns[start:stop], spread[:, start:stop, start:stop].permute(1, 2, 0)[..., None]
        errors = torch.empty_like(block)
        for index, column in enumerate(block):
            levels = fmt.round(column, qparams)
            torch.sub(column, levels, out=errors[index])
            block[index + 1 :].addcmul_(within[index, index + 1 :], errors[index], value=-1)
            column.copy_(levels)
        columns[stop:] -= torch.einsum("gij,igo->jgo", spread[:, start:stop, stop:], errors)
    return columns.permute(1, 2, 0).take_along_dim(order.argsort(1)[:, None], 2)


def _spread(hessian: Tensor) -> Tensor:
    """Return a matrix whose row i says how much of the error in input i each later input takes over."""
    variances = hessian.diagonal(dim1=1, dim2=2).clamp(min=0)
    deviations = (variances + variances.mean(1, keepdim=True) * 1e-2).sqrt().clamp(min=1e-15)
    correlation = hessian / deviations[:, :, None] / deviations[:, None]
    identity = torch.eye(hessian.shape[-1], device=hessian.device).expand_as(hessian)
    correlation.diagonal(dim1=1, dim2=2).fill_(1 + DAMPING)
    # The upper Cholesky factor of the inverse, found by factoring the reversed matrix.
    lower, failed = torch.linalg.cholesky_ex(correlation.flip(1, 2))
    if failed.any():
        message = "A layer's Hessian cannot be factored, so its weights are rounded to nearest, without GPTQ."
        warnings.warn(message, BitwrightWarning, stacklevel=1)
    upper = lower.where(failed[:, None, None] == 0, identity).flip(1, 2)
    factor = torch.linalg.solve_triangular(upper, identity, upper=True) / deviations[:, None]
    return factor / factor.diagonal(dim1=1, dim2=2)[:, :, None]
