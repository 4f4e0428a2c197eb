"""Affine quantization on any device. Nothing here is differentiable, and nothing synchronizes with the GPU.

One set of qparams is four float32 numbers: the scale, its inverse, and qmin and qmax with the zero point subtracted.

    n = clamp(round_half_even(x * inverse), qmin, qmax)      level = n * scale      code = n - qmin

With several sets, x is read as (rows, -1). The plain-torch code in this file is the specification.
"""

import torch
from torch import Tensor

from .backends import as_double, backend_for, opaque
from .strides import by_rows, pieces

SCALE, INVERSE, QMIN, QMAX = range(4)
MIN_SCALE, ZERO_RANGE_SCALE = 6.1e-5, 0.1  # FBGEMM's
MIN_SYMMETRIC_SCALE = 2.0**-23  # PyTorch's; FBGEMM's would leave few levels to small weights, and waste 16 bits
MAX_BIAS = 2.0**30  # leaves the other half of an int32 to the products


@opaque(fake=lambda low, high, bits, symmetric: low.new_empty((*low.shape, 4), dtype=torch.float32))
def affine_qparams(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> Tensor:
    """Return qparams, (..., 4), for each min and max. The two match in shape and dtype; non-finite counts as 0."""
    out, top = low.new_empty((*low.shape, 4), dtype=torch.float32), 2 ** (bits - symmetric) - 1
    if low.numel():
        getattr(backend_for(low), "affine_qparams_into", _qparams_into)(
            out, low.contiguous(), high.contiguous(), top, symmetric
        )
    return out


def _qparams_into(out: Tensor, low: Tensor, high: Tensor, top: int, symmetric: bool) -> None:
    below, above = (as_double(each).nan_to_num(0.0, 0.0, 0.0).clamp(min=0) for each in (-low, high))
    steps = torch.full_like(below, top)  # a tensor, since CUDA divides by a number through its reciprocal
    scale = ((below.maximum(above) if symmetric else below + above) / steps).float()
    qmin = -(steps if symmetric else (below / scale).where(scale > 0, 0.0).round().clamp(0, top)).float()
    floor = MIN_SYMMETRIC_SCALE if symmetric or top > 255 else MIN_SCALE
    scale = scale.clamp(min=floor).where(scale > 0, ZERO_RANGE_SCALE)
    out.copy_(torch.stack([scale, scale.reciprocal(), qmin, -qmin if symmetric else qmin + top], -1))


def weight_amax(peaks: Tensor, biases: Tensor | None, bits: int) -> Tensor:
    """Return the magnitudes that symmetric weight qparams must cover, so that the biases fit an int32 too.

    `peaks` are the weights' largest magnitudes, and `biases` the biases' divided by the input's scale. All-zero weights
    get a tiny magnitude and so the finest scale, since their bias is quantized with it.
    """
    top = 2 ** (bits - 1) - 1
    peaks = peaks.float().clamp(min=MIN_SYMMETRIC_SCALE)
    if biases is not None:
        peaks = peaks.maximum(biases.float().nan_to_num(0.0, 0.0) * (top / MAX_BIAS))
    return peaks


def _empty_result(x: Tensor, qparams: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(by_rows(x, qparams.numel() // 4), dtype=dtype)


def _run(x: Tensor, qparams: Tensor, dtype: torch.dtype, masks: bool = False) -> tuple[Tensor, Tensor | None]:
    x = by_rows(x, qparams.numel() // 4)
    out, passes = torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=torch.bool) if masks else None
    if x.numel():
        backend = None if torch.float64 in (x.dtype, dtype) else backend_for(x)
        getattr(backend, "affine_into", _affine_into)(out, passes, x, qparams.contiguous())
    return out, passes


@opaque(fake=lambda x, qparams: _empty_result(x, qparams, x.dtype))
def affine_round(x: Tensor, qparams: Tensor) -> Tensor:
    """Round each value to its nearest level. NaN and infinity pass through."""
    return _run(x, qparams, x.dtype)[0]


@opaque(fake=lambda x, qparams: (_empty_result(x, qparams, x.dtype), _empty_result(x, qparams, torch.bool)))
def affine_round_with_mask(x: Tensor, qparams: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rounded values, and a mask that is True where they were not clipped."""
    levels, passes = _run(x, qparams, x.dtype, masks=True)
    assert passes is not None
    return levels, passes


@opaque(fake=lambda x, qparams: _empty_result(x, qparams, torch.uint8))
def affine_encode(x: Tensor, qparams: Tensor) -> Tensor:
    """Return each value's uint8 code. NaN takes zero's code."""
    return _run(x, qparams, torch.uint8)[0]


@opaque(fake=_empty_result)
def affine_decode(codes: Tensor, qparams: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each code's level."""
    return _run(codes, qparams, dtype)[0]


def _affine_into(out: Tensor, passes: Tensor | None, x: Tensor, qparams: Tensor) -> None:
    """Round, encode or decode, as the dtypes say: a uint8 tensor holds codes, and a floating one values."""
    scale, inverse, qmin, qmax = qparams.view(-1, 4).split(1, 1)
    for source, target, *mask in pieces(len(scale), x, out, *([] if passes is None else [passes])):
        if not x.is_floating_point():
            target.copy_((source + qmin) * scale)
            continue
        nearest = (source * inverse).round().nan_to_num(0.0)
        steps = nearest.clamp(qmin, qmax)
        levels = (steps.float() * scale).to(x.dtype).where(source.isfinite(), source)
        target.copy_(levels if out.is_floating_point() else steps - qmin)
        if mask:
            mask[0].copy_((steps == nearest) | ~source.isfinite())
