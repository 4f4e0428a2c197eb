"""The ops that a rewritten graph calls. They are opaque to the compiler, so each step gets new noise."""

import json
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.backends import opaque
from ...kernels.packing import (
    GROUP,
    RUNS,
    SAMPLE_ROWS,
    Scheme,
    channel_factors,
    channel_scales,
    group_count,
    pack,
    row_scales,
    unpack_into,
)
from ..block import active
from ..codecs import boolean_scheme

OPS = torch.ops.bitwright
INPUT = "input"  # in place of an op's name
_HELD = "it is an input of a compiled graph, which its caller holds or which noise would bias"
_BIASED = "its compiled graph reads it in a way that noise would bias"


def _groups(x: Tensor) -> int:
    return (x.numel() + GROUP - 1) // GROUP


def _fake_values(x: Tensor, bits: int, axis: int, by_row: bool) -> tuple[Tensor, ...]:
    return (
        x.new_empty(_groups(x) * bits * RUNS, dtype=torch.uint8),
        x.new_empty((_groups(x), 2), dtype=torch.bfloat16),
        x.new_empty((2, x.shape[axis] if axis >= 0 else 1), dtype=torch.float32),
        x.new_empty((2, x.numel() // x.shape[-1] if by_row else 0), dtype=torch.float32),
        torch.empty(1, dtype=torch.int64, device="cpu"),
    )


@opaque(_fake_values)
def pack_values(x: Tensor, bits: int, axis: int, by_row: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the codes, the bounds, the scales along `axis` (unset if that is -1) and by row, and the seed."""
    x, seed = x.contiguous(), active.seeds().getrandbits(31)
    if by_row:
        found = row_scales(x, x.shape[-1])
        scales, rows = torch.stack(channel_scales(x, x.shape[-1], found)), torch.stack(found)
    else:
        scales = _scales(x, axis) if axis >= 0 else x.new_empty((2, 1), dtype=torch.float32)
        rows = scales.new_empty((2, 0))
    codes, bounds = pack(x.view(-1), _scheme(bits, seed, scales, rows, x.shape, axis), group_count(x.numel()) * bits)
    assert bounds is not None
    return codes, bounds, scales, rows, torch.tensor([seed], device="cpu")


@opaque(lambda codes, bounds, scales, rows, seed, zeros, shape, dtype, bits, axis: codes.new_empty(shape, dtype=dtype))
def unpack_values(
    codes: Tensor,
    bounds: Tensor,
    scales: Tensor,
    rows: Tensor,
    seed: Tensor,
    zeros: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    bits: int,
    axis: int,
) -> Tensor:
    """Restore what `pack_values` packed. The result is 0 where the packed mask `zeros` is off."""
    out = codes.new_empty(shape, dtype=dtype)
    unpack_into(out.view(-1), 0, codes, bounds, zeros, _scheme(bits, int(seed), scales, rows, shape, axis))
    return out


@opaque(lambda x: x.new_empty(_groups(x) * RUNS, dtype=torch.uint8))
def pack_mask(x: Tensor) -> Tensor:
    """Return one bit per element, which is off where `x <= 0`."""
    flat = x.contiguous().view(-1)
    flat = flat.view(torch.uint8) if x.dtype == torch.bool else flat
    return pack(flat, boolean_scheme(x.device), group_count(len(flat)))[0]


@opaque(lambda codes, shape: codes.new_empty(shape, dtype=torch.bool))
def unpack_mask(codes: Tensor, shape: Sequence[int]) -> Tensor:
    out = codes.new_empty(shape, dtype=torch.bool)
    unpack_into(out.view(-1).view(torch.uint8), 0, codes, None, None, boolean_scheme(out.device))
    return out


@opaque(lambda entries, counts: torch.empty(1, device="cpu"))
def count_bytes(entries: str, counts: Sequence[int]) -> Tensor:
    """Add to the summary. Each JSON entry is an op, a kind, a tensor count, and bytes per element before and after."""
    if active.blocks:
        for (op, kind, tensors, before, after), count in zip(json.loads(entries), counts, strict=True):
            active.blocks[-1].counter.add(op, kind, tensors, round(before * count), round(after * count))
            if kind == "exact":
                active.blocks[-1].counter.explain(op, _HELD if op == INPUT else _BIASED)
    return torch.empty(1, device="cpu")


def _scheme(bits: int, seed: int, scales: Tensor, rows: Tensor, shape: Sequence[int], axis: int) -> Scheme:
    if axis < 0:
        return Scheme(bits, seed)
    scheme = Scheme(bits, seed, centres=scales[0], factors=scales[1], inner=math.prod(shape[axis + 1 :]))
    return scheme._replace(row_centres=rows[0], row_factors=rows[1]) if rows.numel() else scheme


def _scales(x: Tensor, axis: int) -> Tensor:
    """Return what `kernels.packing.channel_scales` does, stacked, for channels on any axis."""
    rows = x.view(-1, x.shape[axis], math.prod(x.shape[axis + 1 :]))
    sample = rows[:: min(x.numel() // x.shape[axis] // SAMPLE_ROWS, len(rows) // 4) | 1]
    low, high = sample.amin((0, 2)).float(), sample.amax((0, 2)).float()
    return torch.stack([low, channel_factors(high - low)])
