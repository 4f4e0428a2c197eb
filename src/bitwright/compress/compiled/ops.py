"""What a rewritten graph calls. The compiler does not look inside, so the noise is new in each step."""

import json
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.packing import GROUP, RUNS, Scheme, group_count, pack, unpack_into
from ...kernels.scales import ROWS, factors_for
from ...kernels.tracing import opaque
from ..codecs import mask_scheme
from ..running import running


def _groups(x: Tensor) -> int:
    return (x.numel() + GROUP - 1) // GROUP


def _fake_values(x: Tensor, bits: int, axis: int) -> tuple[Tensor, ...]:
    return (
        x.new_empty(_groups(x) * bits * RUNS, dtype=torch.uint8),
        x.new_empty((_groups(x), 2), dtype=torch.bfloat16),
        x.new_empty((2, x.shape[axis] if axis >= 0 else 1), dtype=torch.float32),
        torch.empty(1, dtype=torch.int64, device="cpu"),
    )


@opaque(_fake_values)
def pack_values(x: Tensor, bits: int, axis: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, bounds, the scales of the channels along `axis` unless that is -1, and the seed."""
    x, seed = x.contiguous(), running.seeds().getrandbits(31)
    scales = _scales(x, axis) if axis >= 0 else x.new_empty((2, 1), dtype=torch.float32)
    codes, bounds = pack(x.view(-1), _scheme(bits, seed, scales, x.shape, axis), group_count(x.numel()) * bits)
    assert bounds is not None
    return codes, bounds, scales, torch.tensor([seed], device="cpu")


@opaque(lambda codes, bounds, scales, seed, zeros, shape, dtype, bits, axis: codes.new_empty(shape, dtype=dtype))
def unpack_values(
    codes: Tensor,
    bounds: Tensor,
    scales: Tensor,
    seed: Tensor,
    zeros: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    bits: int,
    axis: int,
) -> Tensor:
    """The result is 0 where the packed mask `zeros` is off."""
    out = codes.new_empty(shape, dtype=dtype)
    unpack_into(out.view(-1), 0, codes, bounds, zeros, _scheme(bits, int(seed), scales, shape, axis))
    return out


@opaque(lambda x: x.new_empty(_groups(x) * RUNS, dtype=torch.uint8))
def pack_mask(x: Tensor) -> Tensor:
    """A bit for each element, which is off where `x <= 0`."""
    flat = x.contiguous().view(-1)
    flat = flat.view(torch.uint8) if x.dtype == torch.bool else flat
    return pack(flat, mask_scheme(0.0, math.nan, 1.0, 0.0, x.device), group_count(len(flat)))[0]


@opaque(lambda codes, shape: codes.new_empty(shape, dtype=torch.bool))
def unpack_mask(codes: Tensor, shape: Sequence[int]) -> Tensor:
    out = codes.new_empty(shape, dtype=torch.bool)
    unpack_into(out.view(-1).view(torch.uint8), 0, codes, None, None, mask_scheme(0.0, math.nan, 1.0, 0.0, out.device))
    return out


@opaque(lambda entries, counts: torch.empty(1, device="cpu"))
def tally(entries: str, counts: Sequence[int]) -> Tensor:
    """For the summary. Each entry is an op, a kind, a number of tensors, and bytes an element before and after."""
    if running.blocks:
        for (op, kind, tensors, before, after), count in zip(json.loads(entries), counts, strict=True):
            running.blocks[-1].shared.ledger.add(op, kind, tensors, round(before * count), round(after * count))
    return torch.empty(1, device="cpu")


def _scheme(bits: int, seed: int, scales: Tensor, shape: Sequence[int], axis: int) -> Scheme:
    if axis < 0:
        return Scheme(bits, seed)
    return Scheme(bits, seed, centres=scales[0], factors=scales[1], inner=math.prod(shape[axis + 1 :]))


def _scales(x: Tensor, axis: int) -> Tensor:
    """`kernels.scales` for channels on any axis."""
    rows = x.view(-1, x.shape[axis], math.prod(x.shape[axis + 1 :]))
    sample = rows[:: min(x.numel() // x.shape[axis] // ROWS, len(rows) // 4) | 1]
    low, high = sample.amin((0, 2)).float(), sample.amax((0, 2)).float()
    return torch.stack([low, factors_for(high - low)])
