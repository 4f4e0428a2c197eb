"""Pointwise rewrites as tables.

Once its input is rounded, a rewrite such as SiLU is a function of one byte. So its layers run on the 256 levels and
not on the data, for all its sites at once, and one byte in memory serves as the output and for the derivative.
"""

import torch
from torch import Tensor

from ...formats import Format
from ...kernels.ladder import BLOCKED
from ..plan import Site


def group_rows(sites: list[Site]) -> Tensor:
    """For each site, the rows of its quantizers: the input's, the inner ones, and the output's if it rounds that."""
    quantizers = [[site.inputs[0][1], *site.inner, *([site.output] if site.output else [])] for site in sites]
    return torch.tensor([[quantizer.row for quantizer in each] for each in quantizers]).T.contiguous()


class Tables:
    def __init__(self, site: Site, fmt: Format, rows: Tensor, levels: Tensor, z: Tensor, dtype: torch.dtype) -> None:
        """For the group of `site`. `levels` has the value of each code, for each quantizer."""
        rewrite = site.rule.rewrite
        assert rewrite is not None
        assert rewrite.slope is not None
        self.format, self.rows, self.z = fmt, rows, z[rows].unbind()
        self.inputs = levels[rows[0]].to(dtype).float()
        self.unrounded: list[Tensor] = []
        values = rewrite.run(self._round, site.arguments, self.inputs).to(dtype)
        self.slopes = rewrite.slope(site.arguments, self.inputs).to(dtype).float()
        if site.output is not None:
            self.unrounded.append(values.float())
            values, passes = fmt.round_masked(values, self.z[-1])
            self.slopes = self.slopes if passes is None else self.slopes * passes
        self.values = values.float()
        if site.rule.rectifies:
            self.slopes = self.slopes * (torch.arange(256, device=z.device) != BLOCKED)
        self.dtype = dtype

    def _round(self, step: int, x: Tensor) -> Tensor:
        self.unrounded.append(x.float())
        return self.format.round(x, self.z[step + 1])

    def measure(self, seen: Tensor) -> None:
        """Raise the later quantizers' rows of `seen` to what the codes between the input's extremes give."""
        if not self.unrounded:
            return
        reach = seen[self.rows[0]]
        below, above = (
            self.format.round(torch.stack([-reach[:, 0], reach[:, 1]], 1).to(self.dtype), self.z[0]).float().split(1, 1)
        )
        met = (self.inputs >= below) & (self.inputs <= above) & reach.any(1, keepdim=True)
        values = torch.stack(self.unrounded).where(met, 0.0)
        found = torch.stack([-values.amin(2), values.amax(2)], 2)
        seen[self.rows[1:]] = seen[self.rows[1:]].maximum(found)
