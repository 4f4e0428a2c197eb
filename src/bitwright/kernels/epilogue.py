"""The fused epilogue: everything between two convolutions in one pass, for formats of up to 8 bits.

    t = source + bias
    t = round(t) + residual
    t = min(relu(t), ceiling) or leaky_relu(t)
    code = encode(t);  t = round(t), or table[code]

Each step is optional, and each result is narrowed to the tensor's dtype, as it would be between separate ops. The pass
also observes the min and max before each rounding. `observe` and `lookup` run those two steps alone.

Its backward, `gate_gradient`, masks or scales the gradient and sums it for the bias, also in one pass.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .affine import affine_encode, affine_round_with_mask
from .backends import backend_for, falls_back, opaque
from .gfpq import BLOCKED, FLUSHED, gfpq_encode, gfpq_round
from .strides import channel_sums, dense, pieces, rows

# A gate is the gradient's mask: two flag bits per element, four elements to a byte, in memory order.
STOPPED = 1  # the activation was on its flat or leaky side, or the output's rounding clipped
SUMMAND_CLIPPED = 2  # the rounding before the residual add clipped
PER_BYTE = 4


class EpilogueArgs(NamedTuple):
    """The arguments of `epilogue_into`. All the large tensors are dense and have the same strides."""

    out: Tensor  # may be `source` or `residual`
    codes: Tensor | None  # after a ReLU, GFPQ codes also hold its mask
    gate: Tensor | None  # from `empty_gate`
    observed: Tensor | None  # the observers' amax, as in `observe`
    source: Tensor
    bias: Tensor | None
    residual: Tensor | None
    qparams: Tensor  # int32 z for GFPQ, or float32 (n, 4) for affine
    tables: Tensor | None
    axis: int  # of the bias
    # Each rounding's row in `qparams` and `observed`. An `out_row` of -1 skips the output's rounding.
    sum_row: int
    out_row: int
    table_row: int
    measure_out: bool
    slope: float | None  # 0 is a ReLU
    ceiling: float | None  # of a ReLU


@opaque(fake=lambda *args: None, mutates=("out", "codes", "gate", "observed"), fields_of=EpilogueArgs)
def epilogue_into(*fields: Any) -> None:
    """Run the epilogue. Takes the fields of `EpilogueArgs`, in order."""
    args = EpilogueArgs(*fields)
    if args.source.numel():
        kernel = getattr(backend_for(args.source), "epilogue_into", None)
        if kernel is None or not kernel(args):
            _unfused(args)


def _unfused(args: EpilogueArgs) -> None:
    """Run the epilogue op by op. This is the specification."""
    t, flags = args.source.detach(), torch.zeros_like(args.source, dtype=torch.uint8)
    if args.bias is not None:
        t = (t + args.bias.detach().reshape(-1, *[1] * (t.dim() - 1 - args.axis))).to(t.dtype)
    if args.residual is not None:
        if args.observed is not None:
            observe(args.observed, args.sum_row, t)
        t = _round_and_flag(t, args.qparams[args.sum_row], flags, SUMMAND_CLIPPED) + args.residual.detach()
    if args.slope is not None:
        stopped = t <= 0 if args.ceiling is None else (t <= 0) | (t >= args.ceiling)
        flags |= stopped.to(torch.uint8) * STOPPED
        t = torch.nn.functional.leaky_relu(t, args.slope) if args.slope else t.clamp(0, args.ceiling)
    if args.out_row >= 0:
        qparams = args.qparams[args.out_row]
        if args.observed is not None and args.measure_out:
            observe(args.observed, args.out_row, t)
        if args.codes is not None or args.tables is not None:
            codes = affine_encode(t, qparams) if qparams.is_floating_point() else gfpq_encode(t, qparams, 8)
            if args.slope == 0 and not qparams.is_floating_point():
                codes = codes.masked_fill((codes == BLOCKED) & ~stopped, FLUSHED)
            if args.codes is not None:
                args.codes.copy_(codes)
        t = _round_and_flag(t, qparams, flags, STOPPED)
        if args.tables is not None:
            t = lookup(codes, args.tables, args.table_row, t.dtype).where(t.isfinite(), t)
    if args.gate is not None:
        _pack_gate(args.gate, flags)
    args.out.data.copy_(t)  # hidden from autograd, as a kernel's write is


def _round_and_flag(t: Tensor, qparams: Tensor, flags: Tensor, flag: int) -> Tensor:
    """Return t rounded, and set `flag` in `flags` where an affine rounding clipped."""
    if not qparams.is_floating_point():
        return gfpq_round(t, qparams, 8)
    levels, passes = affine_round_with_mask(t, qparams)
    flags |= (~passes).to(torch.uint8) * flag
    return levels


@opaque(fake=lambda codes, tables, row, dtype: torch.empty_like(codes, dtype=dtype))
def lookup(codes: Tensor, tables: Tensor, row: int, dtype: torch.dtype) -> Tensor:
    """Return `tables[row][codes]`, for dense byte codes and contiguous float32 tables of 256 entries."""
    out = torch.empty_like(codes, dtype=dtype)
    if codes.numel():
        getattr(backend_for(codes), "lookup_into", _lookup_into)(out, codes, tables, row)
    return out


def _lookup_into(out: Tensor, codes: Tensor, tables: Tensor, row: int) -> None:
    for target, source in pieces(1, out, codes):
        target.copy_(tables[row][source.int()])


@opaque(fake=lambda amax, row, x: None, mutates=("amax",))
def observe(amax: Tensor, row: int, x: Tensor) -> None:
    """Raise `amax[row]` to (-min, max) of x's finite values, in place. `amax` is float32 (n, 2) and never negative."""
    if x.numel():
        getattr(backend_for(x), "observe", _observe)(amax, row, dense(x))


def _observe(amax: Tensor, row: int, x: Tensor) -> None:
    for (piece,) in pieces(1, x):
        low, high = piece.nan_to_num(0.0, 0.0, 0.0).aminmax()
        found = torch.stack([-low, high]).to(amax.dtype).clamp(0, torch.finfo(amax.dtype).max)
        amax[row] = torch.maximum(amax[row], found)


def empty_gate(x: Tensor) -> Tensor:
    """Allocate the gate for a tensor of x's size."""
    return x.new_empty((x.numel() + PER_BYTE - 1) // PER_BYTE, dtype=torch.uint8)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 2 * PER_BYTE, 2, dtype=torch.uint8, device=device)


def _pack_gate(gate: Tensor, flags: Tensor) -> None:
    """Pack dense uint8 `flags` into `gate`."""
    padded = torch.nn.functional.pad(rows(flags)[0], (0, -flags.numel() % PER_BYTE))
    gate.copy_((padded.view(-1, PER_BYTE) << _shifts(gate.device)).sum(1, dtype=torch.uint8))


def unpack_gate(gate: Tensor, like: Tensor) -> Tensor:
    """Return a byte for each element of `like`, with its flags in the low two bits. The other bits are arbitrary."""
    return (gate[:, None] >> _shifts(gate.device)).as_strided(like.shape, like.stride())


class BackwardPass(NamedTuple):
    """The arguments of `gate_gradient`. At least one of `codes` and `gate` is set."""

    grad: Tensor
    twin: Tensor | None  # a second gradient, to add first
    codes: Tensor | None
    gate: Tensor | None
    slopes: Tensor | None  # the gradient is multiplied by `slopes[row][code]`; if None, BLOCKED codes flag it
    order: list[int]  # the forward's axes in memory order
    row: int
    slope: float  # the factor where the gradient is flagged
    axis: int  # the bias's axis, or -1 for no sums
    splits: bool  # whether the residual's gradient differs from the source's

    def empty(self) -> Tensor:
        """Allocate a gradient with the forward's strides."""
        if self.codes is not None:
            return torch.empty_like(self.codes, dtype=self.grad.dtype)
        return torch.empty_permuted(self.grad.shape, self.order, dtype=self.grad.dtype, device=self.grad.device)


@falls_back
def gate_gradient(back: BackwardPass) -> list[Tensor]:
    """Return the bias gradient's partial sums, the source's gradient and, if `splits`, the residual's.

    The partial sums are (parts, channels), and add up over the parts.
    """
    if torch.compiler.is_compiling():
        return summed_gate_gradient(*back)
    kernel = getattr(backend_for(back.grad), "gate_gradient", None)
    if kernel is not None and back.grad.numel() and (results := kernel(back)):
        return results
    grad, out = back.grad if back.twin is None else back.grad + back.twin, back.empty()
    flags = None if back.gate is None else unpack_gate(back.gate, out)
    stopped = None if flags is None else flags & STOPPED != 0
    if back.codes is not None and back.slopes is not None:
        grad = grad * lookup(back.codes, back.slopes, back.row, grad.dtype)
    elif back.codes is not None:
        stopped = back.codes == BLOCKED
    if stopped is not None:
        grad = torch.where(stopped, grad * back.slope if back.slope else grad.new_zeros(()), grad)
    out.copy_(grad)
    if flags is None or not back.splits:
        return [channel_sums(out, back.axis), out]
    own = out.clone().masked_fill_(flags & SUMMAND_CLIPPED != 0, 0)
    return [channel_sums(own, back.axis), own, out]


def _fake(*fields: Any) -> list[Tensor]:
    back = BackwardPass(*fields)
    return [channel_sums(back.grad, back.axis), *(back.empty() for _ in range(1 + back.splits))]


@opaque(fake=_fake, fields_of=BackwardPass)
def summed_gate_gradient(*fields: Any) -> list[Tensor]:
    """Run `gate_gradient` with the sums in one part, since the compiler must know the results' shapes."""
    sums, *grads = gate_gradient(BackwardPass(*fields))
    return [sums.sum(0, keepdim=True), *grads]


@falls_back
def partial_sums(grad: Tensor, axis: int) -> Tensor:
    """Return the partial sums of `gate_gradient` for a gradient that needs no mask."""
    if torch.compiler.is_compiling() or not grad.numel():
        return channel_sums(grad, axis)
    return getattr(backend_for(grad), "partial_sums", channel_sums)(grad, axis)


@falls_back
def sum_parts(sums: Tensor) -> Tensor:
    """Add up contiguous float32 (parts, channels) over the parts."""
    kernel = (
        None if torch.compiler.is_compiling() or not sums.numel() else getattr(backend_for(sums), "sum_parts", None)
    )
    return sums.sum(0) if kernel is None else kernel(sums)


@falls_back
def join_into(pieces: Sequence[Tensor], args: EpilogueArgs) -> None:
    """Concatenate the pieces' channels into `args.out`, and run an epilogue in place on that, which only rounds.

    Each piece is dense, with its axes in the same order.
    """
    out = args.out
    kernel, inner = getattr(backend_for(out), "paired_epilogue_into", None), out.stride(1)
    widths = [x.shape[1] * inner for x in pieces]
    if kernel is not None and not any(width % 8 for width in widths):
        places = zip(pieces, widths, accumulate(widths, initial=0), strict=False)
        if all(kernel(args._replace(source=x), (width, sum(widths), start)) for x, width, start in places):
            return
    torch.cat([x.detach() for x in pieces], 1, out=out)
    epilogue_into(*args)
