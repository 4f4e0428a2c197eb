"""The 256-entry tables through which one byte stands for an activation.

Once its input is rounded, a rewrite such as SiLU is a function of one byte. So its layers run on the 256 levels and
not on the data, for all its sites at once, and one byte in memory serves as the output and for the derivative.
"""

import torch
from torch import Tensor

from ..formats import Format
from ..kernels.affine import affine_decode
from ..kernels.gfpq import BLOCKED, FLUSHED, gfpq_decode
from ..plan.plan import Plan, Schedule, Site


def table_constants(plan: Plan, schedule: Schedule) -> dict[str, Tensor]:
    """Return the index tensors that the tables are made from."""
    count, is_affine = len(plan.quantizers), plan.formats[schedule.format_index].kernel == "affine"
    # A row of all codes for each quantizer. GFPQ keeps a ReLU's mask in a second zero, and has rows for that use too.
    codes = torch.arange(256).to(torch.uint8).repeat(count if is_affine else 2 * count, 1)
    codes[count:, FLUSHED] = BLOCKED
    constants = {"every_code": codes}
    for index, sites in enumerate(schedule.table_groups):
        # For each site, the rows of its quantizers: the input's, the inner ones, and the output's if it rounds that.
        outputs = [fusion.output if fusion else None for fusion in (schedule.fusions[site.index] for site in sites)]
        rows = [
            [quantizer.row for quantizer in (site.inputs[0][1], *site.inner, output) if quantizer is not None]
            for site, output in zip(sites, outputs, strict=True)
        ]
        constants[f"table_rows{index}"] = torch.tensor(rows).T.contiguous()
    return constants


class CodeTables:
    """The level of each of the kernel's codes, with a row for each quantizer."""

    def __init__(self, fmt: Format, constants: dict[str, Tensor], qparams: Tensor) -> None:
        self.format, self.codes, self.qparams = fmt, constants["every_code"], qparams
        self.is_affine = fmt.kernel == "affine"
        self.first_after_relu = 0 if self.is_affine else qparams.shape[0]  # where the rows for that use begin
        self.levels = self._decode(self.codes, qparams if self.is_affine else qparams.repeat(2))

    def refresh(self, row: int) -> None:
        """Follow a quantizer that has just taken its qparams from the batch."""
        self.levels[row] = self._decode(self.codes[row], self.qparams[row])

    def _decode(self, codes: Tensor, qparams: Tensor) -> Tensor:
        # The kernel's codes, and not the format's: it counts from the lowest level, also for a symmetric format.
        if self.is_affine:
            return affine_decode(codes, qparams, torch.float32)
        return gfpq_decode(codes, qparams, 8, torch.float32)


class RewriteTables:
    """The `values` and `slopes` of one pointwise rewrite over its input's codes, with a row for each of its sites."""

    def __init__(self, site: Site, rows: Tensor, codes: CodeTables, dtype: torch.dtype) -> None:
        rewrite, derivative = site.rewrite, site.op.derivative
        assert rewrite is not None
        assert derivative is not None
        self.format, self.rows, self.qparams, self.dtype = codes.format, rows, codes.qparams[rows].unbind(), dtype
        levels = codes.levels[codes.first_after_relu :] if rewrite.relu_first else codes.levels
        self.inputs = levels[rows[0]].to(dtype).float()
        self.unrounded: list[Tensor] = []
        arguments = {**site.arguments, "input_scale": self.format.scale(self.qparams[0]).reshape(-1, 1)}
        values = rewrite.run(self._round, arguments, self.inputs).to(dtype)
        self.slopes = derivative(site.arguments, self.inputs).to(dtype).float()
        if rows.shape[0] > 1 + len(site.inner):  # it rounds its output too
            self.unrounded.append(values.float())
            values, passes = self.format.round_with_mask(values, self.qparams[-1])
            self.slopes = self.slopes if passes is None else self.slopes * passes
        self.values = values.float()
        if rewrite.relu_first and not codes.is_affine:
            self.slopes = self.slopes * (torch.arange(256, device=rows.device) != BLOCKED)

    def _round(self, step: int, x: Tensor) -> Tensor:
        self.unrounded.append(x.float())
        return self.format.round(x, self.qparams[step + 1])

    def observe(self, observed: Tensor) -> None:
        """Raise the later quantizers' rows of `observed` to what the codes between the input's extremes give."""
        if not self.unrounded:
            return
        amax = observed[self.rows[0]]
        extremes = torch.stack([-amax[:, 0], amax[:, 1]], 1).to(self.dtype)
        low, high = self.format.round(extremes, self.qparams[0]).float().split(1, 1)
        occurs = (self.inputs >= low) & (self.inputs <= high) & amax.any(1, keepdim=True)
        values = torch.stack(self.unrounded).where(occurs, 0.0)
        found = torch.stack([-values.amin(2), values.amax(2)], 2)
        observed[self.rows[1:]] = observed[self.rows[1:]].maximum(found)
