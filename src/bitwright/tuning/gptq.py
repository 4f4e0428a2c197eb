"""The GPTQ stage: put weights on the chip's levels so that their errors cancel in the layer's output.

A layer's Hessian says how its inputs vary together. GPTQ rounds one input's weights, and moves the error onto the
inputs that are still to be rounded, as far as they predict it (Frantar et al., 2022).
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import distributed
from ..console import bar, remark
from ..errors import BitwrightWarning
from ..formats import Format
from ..graph.inputs import Inputs
from ..graph.ops import Call, per_axis
from ..plan.plan import Site, Weights
from ..runtime.batches import example_count
from ..runtime.executors import Callbacks
from ..runtime.observers import StepQParams
from .layers import TunableLayer, tunable_layers
from .run import TuningRun
from .teacher import Teacher

# A wider layer is cut into runs of inputs that are treated apart. The work grows with the cube of this.
MAX_WIDTH = 4608
MAX_BYTES = 1 << 30

DAMPING = 0.01
_BLOCK = 128
# A weight's range may shrink, clipping the largest weights to keep the smallest: by these sixteenths of an octave.
_SHRINKS = (-1, 0, *range(2, 64, 4))


def _runs(spec: Weights) -> list[slice]:
    """Return the runs of columns that are treated together, for the weight as a matrix with a row for each output."""
    width = math.prod(spec.shape[1:])
    length = math.ceil(width / math.ceil(width / MAX_WIDTH))
    return [slice(start, min(start + length, width)) for start in range(0, width, length)]


def _hessian_bytes(spec: Weights) -> int:
    return 4 * spec.channels.groups * sum((run.stop - run.start) ** 2 for run in _runs(spec))


class Hessian:
    """For each run and group, the summed outer products of the patches that one layer multiplies by its weights."""

    def __init__(self, spec: Weights, device: torch.device) -> None:
        self.runs = _runs(spec)
        sizes = [run.stop - run.start for run in self.runs]
        self.products = [torch.zeros(spec.channels.groups, size, size, device=device) for size in sizes]

    def add(self, patches: Tensor) -> None:
        for run, product in zip(self.runs, self.products, strict=True):
            product.baddbmm_(patches[..., run].mT, patches[..., run])


def layer_hessians(
    teacher: Teacher, layers: Mapping[Site, TunableLayer], batches: Sequence[Inputs]
) -> Iterator[tuple[TunableLayer, Hessian]]:
    """Yield each layer with its Hessian, in as many passes over the batches as keep those within `MAX_BYTES`."""
    rng, total = torch.Generator().manual_seed(0), sum(map(example_count, batches))
    waiting = list(layers)
    while waiting:
        sizes = accumulate(_hessian_bytes(layers[site].spec) for site in waiting)
        count = max(sum(size <= MAX_BYTES for size in sizes), 1)
        hessians = {site: Hessian(layers[site].spec, layers[site].weight.device) for site in waiting[:count]}
        qparams, waiting = teacher.runtime.eval_qparams(), waiting[count:]
        for inputs in batches:
            teacher(inputs, Callbacks(before=partial(_sample, hessians, qparams, example_count(inputs) / total, rng)))
        for site in list(hessians):
            for product in hessians[site].products:
                distributed.all_sum(product)
            yield layers[site], hessians.pop(site)


def _sample(
    hessians: Mapping[Site, Hessian],
    qparams: StepQParams,
    share: float,
    rng: torch.Generator,
    site: Site,
    call: Call,
    operands: list[Any],
) -> None:
    """Add some patches of a float input, rounded, to its layer's Hessian. The batch is this `share` of the data."""
    if site in hessians and site.weights is not None:
        hessian = hessians[site]
        # A second moment needs several times as many samples as it has columns.
        count = math.ceil(share * max(6 * hessian.runs[0].stop, 16384))
        patches = _sample_patches(operands[0], site.weights, call.arguments(), count, rng)
        hessian.add(qparams.round(patches.float(), site.inputs[0][1]).nan_to_num(0.0, 0.0, 0.0))


def _sample_patches(x: Tensor, spec: Weights, arguments: dict[str, Any], count: int, rng: torch.Generator) -> Tensor:
    """Return (groups, patches, inputs), with the inputs in the order of the flattened weight."""
    kernel = spec.shape[2:]
    if kernel:
        x = _unfolded(x if x.dim() == len(spec.shape) else x[None], kernel, arguments).movedim(1, len(kernel) + 1)
    places = x.shape[: x.dim() - len(kernel) - 1] or (1,)
    x = x if kernel else x.reshape(*places, -1)
    total = math.prod(places)
    picked = (torch.arange(total) if total <= count else torch.randint(total, (count,), generator=rng)).to(x.device)
    patches = x[torch.unravel_index(picked, places)]
    return patches.reshape(len(picked), spec.channels.groups, -1).transpose(0, 1).contiguous()


def _unfolded(x: Tensor, kernel: tuple[int, ...], arguments: dict[str, Any]) -> Tensor:
    """Return a view of shape (batch, channels, *output, *kernel)."""
    stride, dilation = (per_axis(arguments[name], len(kernel)) for name in ("stride", "dilation"))
    spans = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
    padding = arguments["padding"]
    if padding == "same":
        sides = [(span // 2, span - span // 2) for span in spans]
    else:
        sides = [(each, each) for each in per_axis(0 if padding == "valid" else padding, len(kernel))]
    if any(map(any, sides)):
        x = F.pad(x, [side for pair in reversed(sides) for side in pair])
    for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True)):
        x = x.unfold(2 + axis, span + 1, step)[..., ::gap]
    return x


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
