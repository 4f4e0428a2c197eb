"""`calibrate`: measure a prepared model's ranges on data."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import distributed
from ..errors import ArgumentError, BitwrightWarning
from ..formats import Format
from ..graph.inputs import call_on_copy
from ..graph.trace import evaluating
from ..kernels.epilogue import observe
from ..kernels.strides import dense, pieces
from ..plan.plan import Quantizer, Site
from .batches import Batches, explaining_bad_batches, model_inputs
from .executors import Callbacks
from .forward import adapt_to_sharding
from .observers import has_data
from .prepared import runtime_of, unwrapped
from .smoothing import choose_smoothing

Method = Literal["minmax", "percentile", "error"]


def calibrate(
    model: nn.Module, batches: Batches, *, method: Method = "minmax", percentile: float | None = None
) -> None:
    """Set each range from what the float model reaches on `batches`.

    A batch is a tensor, an `(input, label)` pair, or a tuple of the model's arguments. Earlier ranges are replaced,
    and nothing else changes. If a batch fails, the ranges stay as they were.

    Given a DDP wrapper or a sharded model, every rank must call it, and all get the ranges of all their batches.
    Under FSDP2 each must have as many batches.

    Args:
        method: "minmax" takes the extremes. Where the target exports its ranges, "percentile" and "error" leave rare
            large values out: a fixed share of them, or as many as gives the least squared error. What follows the
            last layers keeps its extremes.
        percentile: The share of the nonzero values that lie within each end of a range; by default 99.99.
    """
    target = runtime_of(model).settings.target
    if percentile is not None and method != "percentile":
        raise ArgumentError(f'percentile= has no effect with method={method!r}. Pass method="percentile" too.')
    percentile = 99.99 if percentile is None else percentile
    if method not in get_args(Method) or not isinstance(percentile, int | float) or not 50 < percentile <= 100:
        raise ArgumentError(
            'method must be "minmax", "percentile" or "error", and percentile above 50 and at most 100. '
            f"Got {method!r} and {percentile!r}."
        )
    if method != "minmax" and not target.exports_ranges:
        raise ArgumentError(f'The tools for {target!r} measure the extremes themselves. Use method="minmax".')
    if runtime_of(model).plan.smoothed and isinstance(batches, Iterator):
        batches = list(batches)  # they are read twice
    with smoothed_for(model, batches):
        Statistics(model, batches, with_histograms=method != "minmax").set_ranges(method, percentile)


@contextmanager
def smoothed_for(model: nn.Module, batches: Batches) -> Iterator[None]:
    """Choose the smoothing, under which the block must then set the ranges. After an error it is as it was."""
    runtime, groups = runtime_of(model), _process_groups(model)
    observers, model = runtime.observers, unwrapped(model)
    if observers.smoothing is None:
        yield
        return

    def run(callbacks: Callbacks, only_first: bool) -> None:
        with explaining_bad_batches(), torch.no_grad(), evaluating(model), runtime.measuring(callbacks):
            for inputs in islice(model_inputs(batches, runtime.form), 1 if only_first else None):
                call_on_copy(model, inputs, runtime.device)

    observers.settle()
    before = observers.smoothing.clone()
    try:
        observers.smoothing.zero_()
        for quantizer, octaves in choose_smoothing(runtime.plan, run, runtime.device, groups).items():
            observers.octaves(quantizer.name).copy_(octaves)
        yield
    except BaseException:
        observers.smoothing.copy_(before)
        raise


def _process_groups(model: nn.Module) -> Sequence[Any]:
    """Return those over which a measurement is reduced."""
    if (peers := adapt_to_sharding(unwrapped(model))) is None:
        return [each.process_group for each in model.modules() if isinstance(each, DistributedDataParallel)]
    runtime_of(model).observers.follow_buffer()
    return peers.groups


class Statistics:
    """What one pass of the float model over some batches finds at each quantizer."""

    def __init__(
        self, model: nn.Module, batches: Batches, with_histograms: bool, floors: Mapping[int, Tensor] | None = None
    ) -> None:
        """`floors` has, by row, the values that a tensor counts as where it is lower."""
        self.floors = floors or {}
        runtime, groups, model = runtime_of(model), _process_groups(model), unwrapped(model)
        self.runtime, self.amax, is_real = runtime, torch.zeros_like(runtime.observers.min_max), False
        looks_for_masks = runtime.settings.target.runs_transformers
        self.is_infinite = torch.zeros_like(self.amax[:, 0], dtype=torch.bool) if looks_for_masks else None
        self.histograms = Histograms(len(self.amax), runtime.device) if with_histograms else None
        with explaining_bad_batches(), torch.no_grad(), evaluating(model):
            with runtime.measuring(Callbacks(activation=self._observe)):
                for inputs in model_inputs(batches, runtime.form):
                    is_real = is_real or bool(has_data(inputs, runtime.device))
                    call_on_copy(model, inputs, runtime.device)
            if not (is_real or self.amax[0].any()):  # biases give later tensors a range even then
                self.amax.zero_()
        distributed.all_reduce(self.amax, "MAX", groups)
        if self.histograms is not None:
            distributed.all_reduce(self.histograms.counts, "SUM", groups)
        if not self.amax.any():
            raise ArgumentError(
                "The calibration batches are empty or all zero. Pass real inputs, preprocessed as in use."
            )

    def _observe(self, site: Site | None, quantizer: Quantizer, x: Tensor, rounded: Tensor) -> None:
        x = x.maximum(self.floors[quantizer.row].to(x)) if quantizer.row in self.floors else x
        observe(self.amax, quantizer.row, x)
        if self.is_infinite is not None and x.numel():
            self.is_infinite[quantizer.row] |= x.amin() == -torch.inf
        if self.histograms is not None:
            self.histograms.add(quantizer.row, x)

    def set_ranges(self, method: Method, percentile: float) -> None:
        quantizers, amax = self.runtime.plan.quantizers, self.amax
        if method != "minmax" and self.histograms is not None:
            if method == "percentile":
                amax = self.histograms.percentile(self.amax, percentile)
            else:
                amax = self.histograms.min_error(self.amax, [each.format for each in quantizers])
            # An output's rare large values are the ones that its user looks for.
            outputs = [each.row for each in quantizers if each.is_output]
            amax[outputs] = self.amax[outputs]
        if self.is_infinite is not None:
            _warn_of_masks(self.amax, self.is_infinite, quantizers)
        self.runtime.observers.reset(amax)
        self.runtime.observers.clear_learned_scales()


def _warn_of_masks(amax: Tensor, is_infinite: Tensor, quantizers: Sequence[Quantizer]) -> None:
    """The graph shows most masks. The others show in their size."""
    sizes = amax[:, 0].masked_fill(is_infinite, torch.inf).tolist()
    for quantizer, below, above in zip(quantizers, sizes, amax[:, 1].tolist(), strict=True):
        if below >= _MIN_MASK and below > _MASK_RATIO * above:
            message = (
                f"The tensor at {quantizer.name} goes from {-below:.3g} to {above:.3g}, which one range cannot "
                "hold. If it holds a mask, keep its module in float with overrides."
            )
            warnings.warn(message, BitwrightWarning, stacklevel=4)
            return


_MIN_MASK, _MASK_RATIO = 900.0, 256.0
_SHIFT = 18
_BINS = 1 << 31 - _SHIFT  # for each sign
_FINITE = 0x7F800000 >> _SHIFT
_TRIED = 2 ** -torch.arange(0, 6, 1 / 16, dtype=torch.float64, device="cpu")  # shares of the extreme


class Histograms:
    """Counts of each quantizer's values, from one pass over the data in constant memory.

    A bin is the leading bits of a float32, so bins are at most 3% wide at any magnitude, and never have to be redrawn.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self.counts = torch.zeros(rows, 2 * _BINS, dtype=torch.int64, device=device)

    def add(self, row: int, x: Tensor) -> None:
        for (piece,) in pieces(1, dense(x)) if x.numel() else ():
            bins = (piece[0].float().view(torch.int32) >> _SHIFT) & (2 * _BINS - 1)
            self.counts[row] += torch.bincount(bins, minlength=2 * _BINS)

    def _by_sign(self) -> Tensor:
        """Return (rows, 2, bins) for magnitudes below and above zero. Zeros are left out, since they are exact."""
        counts = self.counts.view(-1, 2, _BINS).flip(1)[..., :_FINITE].cpu().double()
        counts[..., 0] = 0
        return counts

    def percentile(self, extremes: Tensor, percent: float) -> Tensor:
        """Return the amax that holds that share of the nonzero values on each side."""
        counts = self._by_sign()
        beyond = counts.sum(2, keepdim=True) - counts.cumsum(2)
        first = (beyond > counts.sum((1, 2), keepdim=True) * (1 - percent / 100)).sum(2)
        return extremes.minimum(_bin_values(1.0)[first].to(extremes))

    def min_error(self, extremes: Tensor, formats: Sequence[Format]) -> Tensor:
        """Return the amax with the least squared error of clipping and rounding together, for evenly spaced levels."""
        centres, found = _bin_values(0.5), []
        for counts, amax, fmt in zip(self._by_sign(), extremes.cpu().double(), formats, strict=True):
            ends = amax[:, None] * _TRIED
            used = counts.any(0)
            sizes, counts = centres[used], counts[:, None, used]
            outside = (sizes.minimum(amax[:, None, None]) - ends[..., None]).clamp(min=0)
            clipping, inside = (outside.square() * counts).sum(2), ((outside == 0) * counts).sum(2)
            octave = 2.0 ** int(amax.max().frexp().exponent - 1)  # keeps a format's smallest scale out of it
            low, high = torch.broadcast_tensors(-ends[0, :, None] / octave, ends[1] / octave)
            steps = fmt.scale(fmt.qparams(low, high)).double() * octave
            errors = clipping[0, :, None] + clipping[1] + (inside[0, :, None] + inside[1]) * steps.square() / 12
            below, above = divmod(int(errors.argmin()), len(_TRIED))
            found.append(torch.stack([ends[0, below], ends[1, above]]))
        return torch.stack(found).to(extremes)


def _bin_values(offset: float) -> Tensor:
    """Return the value at this share of each bin's width."""
    bits = (torch.arange(_FINITE, device="cpu") << _SHIFT) + int(offset * ((1 << _SHIFT) - 1))
    return bits.int().view(torch.float32).double()
