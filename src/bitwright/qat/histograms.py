"""Ranges that leave the rarest large values out, from one pass over the data in constant memory.

A bin is the leading bits of a float32, so bins are at most 3% wide at any magnitude, and never have to be redrawn.
"""

import torch
from torch import Tensor

from ..formats import Format
from ..kernels.layout import dense, pieces

_SHIFT = 18
_BINS = 1 << 31 - _SHIFT  # for each sign
_FINITE = 0x7F800000 >> _SHIFT
_TRIED = 2 ** -torch.arange(0, 6, 1 / 16, dtype=torch.float64, device="cpu")  # shares of the extreme


def _values(offset: float) -> Tensor:
    """A place in each bin."""
    bits = (torch.arange(_FINITE, device="cpu") << _SHIFT) + int(offset * ((1 << _SHIFT) - 1))
    return bits.int().view(torch.float32).double()


class Histograms:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.counts = torch.zeros(rows, 2 * _BINS, dtype=torch.int64, device=device)

    def add(self, row: int, x: Tensor) -> None:
        for (piece,) in pieces(1, dense(x)) if x.numel() else ():
            bins = (piece[0].float().view(torch.int32) >> _SHIFT) & (2 * _BINS - 1)
            self.counts[row] += torch.bincount(bins, minlength=2 * _BINS)

    def _sides(self) -> Tensor:
        """(rows, 2, bins) for magnitudes below and above zero. Zeros are left out, since they are always exact."""
        counts = self.counts.view(-1, 2, _BINS).flip(1)[..., :_FINITE].cpu().double()
        counts[..., 0] = 0
        return counts

    def percentile(self, extremes: Tensor, percent: float) -> Tensor:
        """How far each range must reach on each side to hold that share of the nonzero values."""
        counts = self._sides()
        beyond = counts.sum(2, keepdim=True) - counts.cumsum(2)
        first = (beyond > counts.sum((1, 2), keepdim=True) * (1 - percent / 100)).sum(2)
        return extremes.minimum(_values(1.0)[first].to(extremes))

    def least_error(self, extremes: Tensor, formats: list[Format]) -> Tensor:
        """The ranges with the least squared error of clipping and rounding together."""
        centres, found = _values(0.5), []
        for counts, reach, fmt in zip(self._sides(), extremes.cpu().double(), formats, strict=True):
            ends = reach[:, None] * _TRIED
            used = counts.any(0)
            sizes, counts = centres[used], counts[:, None, used]
            outside = (sizes.minimum(reach[:, None, None]) - ends[..., None]).clamp(min=0)
            clipping, inside = (outside.square() * counts).sum(2), ((outside == 0) * counts).sum(2)
            steps = (ends[0, :, None] + ends[1]) / 2**fmt.octaves
            errors = clipping[0, :, None] + clipping[1] + (inside[0, :, None] + inside[1]) * steps.square() / 12
            below, above = divmod(int(errors.argmin()), len(_TRIED))
            found.append(torch.stack([ends[0, below], ends[1, above]]))
        return torch.stack(found).to(extremes)
