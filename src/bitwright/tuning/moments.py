"""Measures how the inputs of each layer vary together, which says which errors in its weights cancel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ranks
from ..capture.ops import Call, per_axis
from ..qat.batches import Inputs, example_count
from ..qat.executors import Executor, inputs_of
from ..qat.plan import Site, Weights
from ..qat.windows import Windows
from .layers import Layer
from .teacher import Teacher

# A wider layer is cut into runs of inputs that are treated apart. The work grows with the cube of this.
MOST_WIDTH = 4608
MOST_BYTES = 1 << 30


def _runs(spec: Weights) -> list[slice]:
    """The columns of the weight, as a matrix with a row for each output, that are treated together."""
    width = math.prod(spec.shape[1:])
    length = math.ceil(width / math.ceil(width / MOST_WIDTH))
    return [slice(start, min(start + length, width)) for start in range(0, width, length)]


def _moment_bytes(spec: Weights) -> int:
    return 4 * spec.channels.groups * sum((run.stop - run.start) ** 2 for run in _runs(spec))


class Moments:
    """For each run and group, the summed outer products of the patches that one layer multiplies by its weights."""

    def __init__(self, spec: Weights, device: torch.device) -> None:
        self.runs = _runs(spec)
        sizes = [run.stop - run.start for run in self.runs]
        self.products = [torch.zeros(spec.channels.groups, size, size, device=device) for size in sizes]

    def add(self, patches: Tensor) -> None:
        for run, product in zip(self.runs, self.products, strict=True):
            product.baddbmm_(patches[..., run].mT, patches[..., run])


def measured_layers(
    teacher: Teacher, layers: Mapping[Site, Layer], batches: Sequence[Inputs]
) -> Iterator[tuple[Layer, Moments]]:
    """It takes as many passes over the batches as keep the moments within `MOST_BYTES`."""
    rng, total = torch.Generator().manual_seed(0), sum(map(example_count, batches))
    waiting = list(layers)
    while waiting:
        sizes = accumulate(_moment_bytes(layers[site].spec) for site in waiting)
        count = max(sum(size <= MOST_BYTES for size in sizes), 1)
        group = {site: Moments(layers[site].spec, layers[site].weight.device) for site in waiting[:count]}
        windows, waiting = teacher.simulation.fixed_context().windows, waiting[count:]
        for inputs in batches:
            teacher(inputs, _Sampling(group, windows, example_count(inputs) / total, rng))
        for site in list(group):
            for product in group[site].products:
                ranks.summed(product)
            yield layers[site], group.pop(site)


class _Sampling(Executor):
    """Runs the float model, and rounds only the patches that it samples."""

    def __init__(self, moments: Mapping[Site, Moments], windows: Windows, share: float, rng: torch.Generator) -> None:
        """`share` is this batch's part of all the examples."""
        super().__init__(live=False)
        self.moments, self.windows, self.share, self.rng = moments, windows, share, rng

    def run(self, site: Site, call: Call) -> Any:
        if site in self.moments:
            assert site.weights is not None
            moments, x = self.moments[site], inputs_of(site, call)[0]
            wanted = math.ceil(self.share * _rows_wanted(moments.runs[0].stop))
            patches = _sample_patches(x, site.weights, call.arguments(), wanted, self.rng)
            moments.add(self.windows.round(patches.float(), site.inputs[0][1]).nan_to_num(0.0, 0.0, 0.0))
        return call.run()


def _rows_wanted(width: int) -> int:
    """A second moment needs several times as many samples as it has columns."""
    return max(6 * width, 16384)


def _sample_patches(x: Tensor, spec: Weights, arguments: dict[str, Any], count: int, rng: torch.Generator) -> Tensor:
    """(groups, patches, inputs), with the inputs in the order of the flattened weight."""
    kernel = spec.shape[2:]
    if kernel:
        x = _windows(x if x.dim() == len(spec.shape) else x[None], kernel, arguments).movedim(1, len(kernel) + 1)
    places = x.shape[: x.dim() - len(kernel) - 1] or (1,)
    x = x if kernel else x.reshape(*places, -1)
    total = math.prod(places)
    picked = (torch.arange(total) if total <= count else torch.randint(total, (count,), generator=rng)).to(x.device)
    patches = x[torch.unravel_index(picked, places)]
    return patches.reshape(len(picked), spec.channels.groups, -1).transpose(0, 1).contiguous()


def _windows(x: Tensor, kernel: tuple[int, ...], arguments: dict[str, Any]) -> Tensor:
    """A view of shape (batch, channels, *output, *kernel)."""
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
