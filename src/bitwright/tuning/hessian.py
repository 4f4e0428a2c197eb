"""Measure each layer's Hessian for GPTQ: how its inputs vary together, which says which weight errors cancel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import distributed
from ..graph.ops import Call, per_axis
from ..graph.trace import Inputs
from ..plan.plan import Site, Weights
from ..runtime.batches import example_count
from ..runtime.executors import Callbacks
from ..runtime.observers import StepQParams
from .layers import TunableLayer
from .teacher import Teacher

# A wider layer is cut into runs of inputs that are treated apart. The work grows with the cube of this.
MAX_WIDTH = 4608
MAX_BYTES = 1 << 30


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
