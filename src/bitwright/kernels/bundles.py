"""Keep a tensor's codes, their bounds and its measured scales in one buffer.

A training step is often limited by the host. One buffer takes one allocation, and since its parts always lie at the
same offsets, a GPU's launches for one tensor serve the next of its kind with other addresses.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import backend_for
from .packing import RUNS, Scheme, channel_scales_into, group_count, pack_into, row_scales_into, unpack_into
from .strides import flattened

_ALIGNMENT, _PACKING = 16, "packing"


class Scales(NamedTuple):
    """How a dense tensor is standardized before it is coded: first in spans, and then by channel."""

    span: int = 0  # neighbouring elements that share a centre and a factor
    channels: int = 0  # innermost ones, whose scales are measured. With spans, each span is a row of them
    # The spans' own, contiguous and float32, which repeat along the tensor. Without them each span is measured.
    centres: Tensor | None = None
    factors: Tensor | None = None


UNSCALED = Scales()


class Layout:
    """Where the parts lie in the buffer of one kind of tensor. The codes come first."""

    def __init__(self, count: int, planes: int, is_dithered: bool, spans: int, channels: int, record: Any) -> None:
        self.count, self.nbytes, self._record = count, 0, record
        self._codes = self._reserve(planes * RUNS, torch.uint8)
        self._bounds = self._reserve(2 * group_count(count) * is_dithered, torch.bfloat16)
        self._spans = [self._reserve(spans, torch.float32) for _ in range(2)]
        self._channels = [self._reserve(channels, torch.float32) for _ in range(2)]
        self._tapes: dict[Hashable, Any] = {}

    def _reserve(self, count: int, dtype: torch.dtype) -> Callable[[Tensor], Any]:
        """Add a part. Return a function that views it in a buffer, or gives None if the part is empty."""
        start = -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT
        stop = start + count * dtype.itemsize
        self.nbytes = stop if count else self.nbytes
        return lambda data: data[start:stop].view(dtype) if count else None

    def bounds(self, data: Tensor) -> Any:
        """Return each group's min and max, if the codes are dithered."""
        found = self._bounds(data)
        return None if found is None else found.view(-1, 2)

    def pack(self, x: Tensor, scheme: Scheme, scales: Scales) -> Tensor:
        """Return the buffer for a dense tensor."""
        data = x.new_empty(self.nbytes, dtype=torch.uint8)
        tensors = (x, data, scales.centres, scales.factors, scheme.widths, scheme.starts, scheme.curve)
        tape = self._tapes.get(_PACKING)
        if tape is None or not tape.repeat(tensors, scheme.seed):
            self._run(partial(self._pack, x, data, scheme, scales), tensors, _PACKING)
        return data

    def unpack_into(
        self, out: Tensor, first: int, data: Tensor, mask: Tensor | None, scheme: Scheme, scales: Scales
    ) -> None:
        """Do as `packing.unpack_into` does. `mask` is the buffer of a mask."""
        tensors = (out, data, mask, scales.centres, scales.factors, scheme.widths, scheme.starts, scheme.levels)
        job = (out.dtype, mask is None) if out.numel() == self.count else None
        tape = self._tapes.get(job)
        if tape is None or not tape.repeat(tensors, scheme.seed):
            parts = self._codes(data), self.bounds(data), mask, self._with_tables(data, scheme, scales)
            self._run(partial(unpack_into, _numbers(out), first, *parts), tensors, job)

    def _run(self, work: Callable[[], None], tensors: tuple[Tensor | None, ...], job: Hashable) -> None:
        """Do the work. Keep its launches for the next such `job`, if the back end can make them again."""
        if self._record is None or job is None or self._tapes.get(job) is not None:
            work()
        else:
            self._tapes[job] = self._record(work, tensors)

    def _pack(self, x: Tensor, data: Tensor, scheme: Scheme, scales: Scales) -> None:
        x, scheme = _numbers(x), self._with_tables(data, scheme, scales)
        centres, factors = (part(data) for part in self._spans)
        if centres is not None:
            row_scales_into(centres, factors, x)
        centres, factors = (part(data) for part in self._channels)
        if centres is not None:
            channel_scales_into(centres, factors, x, scheme.row_centres, scheme.row_factors)
        pack_into(self._codes(data), self.bounds(data), x, scheme)

    def _with_tables(self, data: Tensor, scheme: Scheme, scales: Scales) -> Scheme:
        """Return the scheme with the scales in the places that the kernels read."""
        centres, factors = (
            part(data) if given is None else given.view(-1)
            for part, given in zip(self._spans, (scales.centres, scales.factors), strict=True)
        )
        if not scales.channels:
            return scheme._replace(centres=centres, factors=factors, inner=scales.span or 1)
        by_channel = [part(data) for part in self._channels]
        return scheme._replace(centres=by_channel[0], factors=by_channel[1], row_centres=centres, row_factors=factors)


def layout_for(x: Tensor, scheme: Scheme, scales: Scales, planes: int | None = None) -> Layout:
    """Return x's layout. `planes` is the sum of the groups' bit widths, if those vary; with 0 it has no codes."""
    given = None if scales.centres is None else scales.centres.numel()
    return _layout(
        x.numel(),
        planes,
        scheme.bits,
        scheme.levels is None,
        scales.span,
        scales.channels,
        given,
        getattr(backend_for(x), "record", None),
        x.get_device(),
        x.dtype,
        scheme.row_groups,
        scheme.widths is None,
        scheme.curve is None,
        scheme.passes,
    )


@lru_cache(maxsize=4096)
def _layout(
    count: int,
    planes: int | None,
    bits: int,
    is_dithered: bool,
    span: int,
    channels: int,
    given: int | None,
    record: Any,
    *variant: object,
) -> Layout:
    """`variant` is all else that the launches depend on."""
    planes = group_count(count) * bits if planes is None else planes
    return Layout(count, planes, is_dithered, count // span if span and given is None else 0, channels, record)


def _numbers(x: Tensor) -> Tensor:
    """View a dense tensor as the kernels take it."""
    return flattened(x).view(torch.uint8) if x.dtype == torch.bool else flattened(x)
