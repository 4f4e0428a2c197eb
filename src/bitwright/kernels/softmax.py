"""The two passes of a cross-entropy over contiguous (rows, classes) logits. Neither makes a temporary of their size."""

import torch
from torch import Tensor

from .backends import backend_for, falls_back

_PIECE = 1 << 20  # elements


@falls_back
def row_logsumexp(x: Tensor) -> Tensor:
    """Return log(sum(exp(x))) of each row, as float32."""
    totals = x.new_empty(len(x), dtype=torch.float32)
    getattr(backend_for(x), "logsumexp_into", _logsumexp_into)(totals, x)
    return totals


@falls_back
def softmax_gradient_into(out: Tensor, x: Tensor, totals: Tensor, labels: Tensor, grad: Tensor) -> None:
    """Write (exp(x - totals) - one_hot(labels)) * grad, with one total, label and grad for each row. `out` may be x."""
    getattr(backend_for(x), "softmax_gradient_into", _softmax_gradient_into)(out, x, totals, labels, grad)


def _rows(x: Tensor) -> int:
    return max(_PIECE // x.shape[1], 1)


def _logsumexp_into(totals: Tensor, x: Tensor) -> None:
    for part, piece in zip(totals.split(_rows(x)), x.split(_rows(x)), strict=True):
        torch.logsumexp(piece.float(), 1, out=part)


def _softmax_gradient_into(out: Tensor, x: Tensor, totals: Tensor, labels: Tensor, grad: Tensor) -> None:
    columns = [each[:, None] for each in (totals, labels.clamp(0, x.shape[1] - 1), grad)]  # an ignored row's grad is 0
    for part, piece, total, label, factor in zip(*(each.split(_rows(x)) for each in (out, x, *columns)), strict=True):
        softmax = (piece.float() - total).exp_()
        part.copy_(softmax.scatter_add_(1, label, torch.full_like(total, -1)).mul_(factor))
